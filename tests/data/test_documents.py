import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from mlperf_train.data.formats import documents
from mlperf_train.data.formats.documents import is_json, is_text, read_documents
from mlperf_train.errors import InputError

TEXTS = ["Café one.\nSecond line\u2028still.\n", "Two.\n"]
CONTENTS = {
    "a.txt": "\n" + " \n\n".join(TEXTS).removesuffix("\n"),
    "a.jsonl": "".join(json.dumps({"id": "7", "Text": text}, ensure_ascii=False) + "\n\n" for text in TEXTS),
    "a.json": json.dumps([{"story": text} for text in TEXTS], indent=2),
}


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("ending", "suffix"), [("\n", ""), ("\r\n", ""), ("\r", ".GZ")])
def test_a_file_gives_the_same_documents_however_it_was_saved(tmp_path, name, encoding, ending, suffix):
    content = CONTENTS[name].replace("\n", ending).encode(encoding)
    (path := tmp_path / f"{name}{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    assert list(read_documents(path)) == TEXTS


def test_names_tell_the_format():
    names = ["a.TXT", "a.md.gz", "c4-train.00768-of-01024.json.gz", "a.jsonl", "LIST.md5", "a.gz"]
    assert [is_text(Path(name)) for name in names] == [True, True, False, False, False, False]
    assert [is_json(Path(name)) for name in names] == [False, False, True, True, False, False]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\n\ncaf\xe9\n", "a.txt, line 3 is not UTF-8 text, after 'caf'"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt, line 1 has a zero byte"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3 is not a whole JSON object"),
        ("a.json", b'\n[\n{"text": "a"},\n{"text" "b"}]', "a.json, line 4 is not a whole JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "a.jsonl, line 2 has no field 'text'"),
        ("a.jsonl", b'{"text": "a"}\n["b"]', "a.jsonl, line 2 must be a JSON object"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl, line 1 is not UTF-8 text"),
        ("a.json", b'[{"text": 3}]', "a.json, item 1 needs text in its field 'text', and has 3"),
        ("a.jsonl", b'{"title": "a", "url": "b"}', "line 1 has no field `text`, only title, url"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n')[:-9], "cannot read .*a.jsonl.gz"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    ],
)
def test_an_error_names_the_file_and_the_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_documents(tmp_path / name))


def test_json_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_LONGEST_JSON", 20)
    (tmp_path / "a.json").write_text(CONTENTS["a.json"])
    with pytest.raises(InputError, match="over 20 characters of JSON"):
        list(read_documents(tmp_path / "a.json"))


@pytest.mark.parametrize("unit", ["word " * 200, "word " * 200 + "\n"])
def test_text_without_blank_lines_is_read_in_pieces(tmp_path, unit):
    size = (tmp_path / "a.txt").write_text(unit * 4000 + "end\n")
    tracemalloc.start()
    try:
        assert sum(map(len, read_documents(tmp_path / "a.txt"))) == size
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
