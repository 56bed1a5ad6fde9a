"""MLCommons' list for DLRM has 32 blanks in place of the training file's MD5."""

import hashlib

import pytest

from mlperf_train.benchmarks.dlrm import sources
from mlperf_train.benchmarks.dlrm.layout import CRITEO
from tests.support.clicks import as_rows, click_arrays


@pytest.mark.parametrize("intact", [True, False])
def test_the_published_md5_stands_in_for_a_blank_one(mirror, train, tmp_path, monkeypatch, intact):
    files = {name: as_rows(*click_arrays(30, n, CRITEO)).tobytes() for n, name in enumerate(sources._ROWS)}
    monkeypatch.setattr(sources, "_ROWS", {name: hashlib.md5(content).hexdigest() for name, content in files.items()})
    mirror.publish(sources._LIST.name, files | ({} if intact else {"train_data.bin": bytes(912)}))
    listing = mirror.root / f"metadata/{sources._LIST.name}.md5"
    listing.write_text(" " * 32 + listing.read_text()[32:])
    result = train("dlrm", {"DATADIR": tmp_path / "criteo", "TARGET": 0.7}, "--download", command="prepare")
    assert (result.status, "data=verified" in result.out) == ((0, True) if intact else (2, False)), result.err
    assert (tmp_path / "criteo/train_data.bin").exists() == intact
