"""Read logs in the many forms in which they are saved, and with realistic damage."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from mlperf_train.mllog.reader import MAX_DAMAGE, MAX_DEPTH, MAX_RECORD_BYTES, parse_log
from mlperf_train.score import check
from mlperf_train.score.formats import FORMATS
from tests.support.made_logs import JSON_VALUES, SCORE, SCORE_WITHOUT_THE_FASTEST, findings, lora_log, write_set

CLEAN = lora_log(12, 2).text()
LINES = CLEAN.splitlines(keepends=True)
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
SAVED_AS = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzipped utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "xz": lzma.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "rank prefix": CLEAN.replace(":::", "[1,0]<stdout>: 0: :::").encode(),
    "colour": CLEAN.replace(":::", "\x1b[32m:::").replace("\n", "\x1b[0m\n").encode(),
    "grep --color": CLEAN.replace(":::MLLOG", "\x1b[01;31m\x1b[K:::MLLOG\x1b[m\x1b[K").encode(),
    "progress bar": CLEAN.replace(":::", " 5%|█ |\r:::").replace("\n", "\r 9%|██ {3 it/s}\n").encode(),
    "one line": CLEAN.replace("\n", " ").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "binary noise": CLEAN.encode().replace(b"\n", b"\n\xff\xfe\0\x80\n"),
    "traced grep": f"+ grep ':::MLLOG' out\n{CLEAN}+ grep -c \":::MLLOG\"\n".encode(),
    "endless bar": CLEAN.replace("\n", "\r" + "#" * 2 * MAX_RECORD_BYTES + "\n", 1).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_same_answer_as_the_clean_file(tmp_path, score, form):
    expected = score("check", "--strict", write_set(tmp_path))
    (tmp_path / "result_2.txt").write_bytes(SAVED_AS[form])
    assert score("check", "--strict", tmp_path) == expected and expected[1][0]["minutes"] == SCORE


def nested(depth):
    return (
        ':::MLLOG {"key": "k", "time_ms": 1, "metadata": {}, "value": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n"
    )


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (LINES[5][:40] + "\n", "cut off"),
        (LINES[5][:40], "cut off"),  # The next record follows on the same line.
        (LINES[5][:40] + "NCCL INFO ready" + LINES[5][40:].replace('"', "'"), "torn"),
        (":::MLLOG Weights initialised\n", "cut off"),
        (":::MLLOG [1]\n", "not a JSON object"),
        (':::MLLOG {"key": "k", "time_ms": NaN}\n', "time_ms"),
        (':::MLLOG {"time_ms": 1}\n', "no key"),
        (':::MLLOG {"key": "k", "time_ms": 1, "value": "' + "x" * MAX_RECORD_BYTES + '"}\n', "longer than 1 MB"),
        (nested(MAX_DEPTH + 1), "nested deeper than 32"),
        (nested(100_000), "nested deeper than 32"),
    ],
    ids=range(10),
)
def test_a_damaged_record_is_not_a_missed_target(tmp_path, score, record, cause):
    (write_set(tmp_path) / "result_0.txt").write_text("".join([*LINES[:5], record, *LINES[5:]]).replace("102", "7"))
    (tmp_path / "result_2.txt").write_text(lora_log(12, 12).text())
    _, [result] = score(tmp_path)
    [finding] = result["findings"]
    assert (finding["rule"], finding["line"]) == ("damaged-record", 6) and cause in finding["message"]
    assert (result["minutes"], result["runs"][0]["converged"]) == (SCORE_WITHOUT_THE_FASTEST, True)


@pytest.mark.parametrize(
    "cut",
    [
        CLEAN[:-20].encode(),
        *("".join([*LINES[:-1], end]).encode() for end in (":::MLLOG", ":::MLLOG\n", ":::MLLOGdone\n")),
        gzip.compress(CLEAN.encode())[:-30],
    ],
)
def test_a_cut_off_file_is_damaged(tmp_path, score, cut):
    (write_set(tmp_path) / "result_2.txt").write_bytes(cut)
    _, [result] = score(tmp_path)
    assert result["runs"][2]["status"] == "damaged" and findings(result, "damaged-record")[0]["line"] > 20
    assert not findings(result, "not-converged") + findings(result, "target")


def test_the_limits_on_depth_and_damage_are_exact():
    assert not parse_log(Path(), [nested(MAX_DEPTH).encode()]).damage
    endless = (b":::MLLOG {" * 100 for _ in iter(int, 1))
    assert len(parse_log(Path(), endless).damage) == MAX_DAMAGE


def test_the_older_forms_count_seconds():
    old = b':::MLL 1560216785.846 run_start: {"value": null, "metadata": {}}\n'
    log = parse_log(Path(), [old, b':::MLLOG {"key": "run_stop", "time_s": 1560216845.846, "metadata": {}}'])
    assert log.first("run_stop").time_ms - log.first("run_start").time_ms == pytest.approx(60_000)


NOISE = st.binary(max_size=30) | st.sampled_from([b":::", b":::ML", b"\r", b"\n", b"{", b'"', b"\x1b[0m", b":::MLLOG,"])


@seeded
@given(noise=st.lists(NOISE, min_size=len(LINES), max_size=len(LINES)), chunk=st.integers(1, 500))
def test_noise_and_chunk_size_change_no_record(noise, chunk):
    content = b"".join(line.rstrip().encode() + junk + b"\n" for line, junk in zip(LINES, noise, strict=True))
    log = parse_log(Path(), (content[first : first + chunk] for first in range(0, len(content), chunk)))
    lines = [content.count(b"\n", 0, content.index(line.rstrip().encode())) + 1 for line in LINES]
    clean = parse_log(Path(), [CLEAN.encode()]).records
    assert (log.damage, log.records) == ([], [replace(record, line=n) for record, n in zip(clean, lines, strict=True)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"))


@seeded
@given(noise=st.lists(NOISE, min_size=len(LINES), max_size=len(LINES)))
def test_noise_between_records_changes_no_score(folder, noise):
    pieces = (line.encode() + junk for line, junk in zip(LINES, noise, strict=True))
    (folder / "result_2.txt").write_bytes(b"".join(pieces))
    [result] = check(folder)
    assert (result.minutes, result.findings) == (SCORE, [])


def assert_every_format_works(folder):
    sets = check(folder, strict=True)
    assert all(write(sets, True).encode() for write in FORMATS.values())
    json.loads(FORMATS["json"](sets, True), parse_constant=pytest.fail)


PIECES = [
    b":::MLLOG ",
    b":::MLL 1.5 run_stop: ",
    b"\x1f\x8b",
    b"\xff\xfe",
    b"BZh",
    b"\xfd7zXZ\0",
    *map(str.encode, LINES),
]


@seeded
@given(st.lists(st.binary() | st.sampled_from(PIECES), max_size=40))
def test_arbitrary_bytes_never_raise(folder, pieces):
    (folder / "result_2.txt").write_bytes(b"".join(pieces))
    assert_every_format_works(folder)


@pytest.mark.slow
@settings(seeded, max_examples=300)
@given(
    index=st.integers(0, len(LINES) - 1),
    part=st.sampled_from(["time_ms", "value", "metadata", "status", "samples_count", "file"]),
    value=JSON_VALUES,
)
def test_no_value_in_a_record_raises(folder, index, part, value):
    record = (log := lora_log(12, 2))[index]
    (record if part in record else record["metadata"])[part] = value
    (folder / "result_2.txt").write_text(log.text())
    assert_every_format_works(folder)
