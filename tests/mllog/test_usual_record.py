"""The quick parser gives the full reader's record, or leaves the text to it."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlperf_train.mllog import reader
from mlperf_train.mllog.streams import BrokenStreamError
from mlperf_train.mllog.usual_record import decode_usual
from tests.support.made_logs import JSON_VALUES, lora_log

TEMPLATE = b'OG {"namespace": "", "time_ms": %b, "key": "k", "value": %b, "metadata": {"a": %b}}'
ODD = [
    *(b"NaN", b"-Infinity", b"1e999", b"-0", b"-0.0", b"1.0", b"1E2", b"01", b"1.", b"4.9e-324", b"true", b"[1,]"),
    *(str(number).encode() for number in (2**63, 2**64, -(2**63) - 1, 10**40)),
    *(b"1" * 5000, b"0." + b"1" * 900, b"[" * 40 + b"]" * 40, b'{"b": 1, "c": 2, "b": 3}', b'1, "key": 5'),
    *(b'"\\ud800"', b'"\\ud83d\\ude00"', b'"\\u0000"', b'"\\x"', b'"\t"', b'"\x7f"', b'"\xff"', b'"\xed\xa0\x80"'),
]


def assert_parsed_alike(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "decode_usual", lambda _: None)
        expected = reader.parse_log(Path(), [reader.MARKER + text])
    assert repr(reader.parse_log(Path(), [reader.MARKER + text])) == repr(expected)


def test_a_loggers_records_are_usual():
    assert all(decode_usual(line.removeprefix(":::MLLOG ")) for line in lora_log(12, 2).text().splitlines())


def test_only_the_whole_marker_starts_a_record():
    assert_parsed_alike((TEMPLATE % (b"1", b"1", b"1")).removeprefix(b"OG"))


def test_a_broken_stream_names_the_line_of_its_last_record():
    def chunks():
        yield lora_log(12, 2).text().encode()
        raise BrokenStreamError

    log = reader.parse_log(Path(), chunks())
    assert [damage.line for damage in log.damage] == [len(log.records)]


@pytest.mark.parametrize("place", range(3))
def test_values_on_which_json_parsers_differ(place):
    for value in ODD:
        assert_parsed_alike(TEMPLATE % tuple(value if at == place else b"1" for at in range(3)))


@pytest.mark.parametrize(
    "value", [b"1593144236363.215088", b"-1.5", b"4.7e18", b'""', b'"text"', b"null", b"[]", b"{}"]
)
def test_times_and_metadata_of_other_types(value):
    assert_parsed_alike(TEMPLATE % (value, b"1", b"1"))
    assert_parsed_alike(b'OG {"time_ms": 1, "key": "k", "metadata": %b}' % value)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(JSON_VALUES | st.floats() | st.integers(), st.booleans())
def test_any_value(value, escaped):
    text = json.dumps(value, ensure_ascii=escaped).encode(errors="surrogatepass")
    assert_parsed_alike(TEMPLATE % (b"1", text, text))
