"""Data sets with a file for each sample are fingerprinted and evicted without a list of their paths."""

import hashlib
import os
from types import SimpleNamespace

import pytest

from mlperf_train.data.verify import known_fingerprint, verify
from mlperf_train.engine.run import TimedRun
from mlperf_train.host import page_cache
from mlperf_train.parallel.world import World
from tests.support.allocation import assert_allocates_less
from tests.support.coco import write_json
from tests.support.helpers import make_benchmark

COUNTS = {"train": 1500, "val": 4}
FOR_EACH_FILE = 100  # A path takes more than three times as many bytes.
TABLE_OF_NAMES = 150  # A table's names are held as strings, since several rows may have the same.
BUFFERS = 5 << 18  # Verifying reads 1 MiB at once, and an open file has a buffer of its own.


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Write class folders of tiny images, which COCO files and tables of captions also list."""
    root = tmp_path_factory.mktemp("many")
    for split, count in COUNTS.items():
        names = [f"{split}/{'ab'[2 * number >= count]}/{number:04}.pgm" for number in range(count)]
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"P5 {len(name)} 1 255 {name}")
        images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
        boxes = [{"image_id": 0, "category_id": 1, "bbox": [2, 0, 2, 1]}]
        write_json(root / f"{split}.json", {"images": images, "annotations": boxes, "categories": [{"id": 1}]})
        rows = (f"{name},{'a ' * (1 + number % 4)}\n" for number, name in enumerate(names))
        (root / f"{split}.csv").write_text("image,text\n" + "".join(rows))
    return root


@pytest.fixture(scope="module", params=["resnet", "retinanet", "bridgetower"])
def benchmark(tiny, root, request):
    return make_benchmark(request.param, tiny[request.param] | {"DATADIR": root, "CLEAR_CACHES": 1})


@pytest.fixture
def limit(benchmark):
    return COUNTS["train"] * (FOR_EACH_FILE + TABLE_OF_NAMES * (benchmark.settings.family == "bridgetower"))


def test_the_fingerprint_covers_every_name_and_size(benchmark, root, limit):
    inputs, files = benchmark.inputs, []
    for split, shards in ("train", inputs.train.shards), ("val", inputs.evaluation.shards):
        lister = {"retinanet": [root / f"{split}.json"], "bridgetower": [root / f"{split}.csv"]}
        images = iter(sorted(root.glob(f"{split}/*/*")))
        for shard in shards:
            files += lister.get(benchmark.settings.family, []) + [next(images) for _ in range(shard.count)]
    expected = hashlib.sha256("\n".join(f"{file.name} {file.stat().st_size}" for file in files).encode()).hexdigest()
    found = []
    assert_allocates_less(limit, lambda: found.append(known_fingerprint(inputs.train, inputs.evaluation, "")))
    assert found[0].digest == expected[:16]


@pytest.mark.parametrize("benchmark", ["resnet"], indirect=True)
def test_verifying(benchmark, limit):
    splits = benchmark.inputs.train, benchmark.inputs.evaluation
    assert_allocates_less(BUFFERS + limit, lambda: verify(*splits, lambda *_: {}, "unchecked"))


@pytest.mark.parametrize("benchmark", ["retinanet"], indirect=True)
def test_clearing_caches_evicts_every_image(benchmark, root, limit, monkeypatch):
    remaining = set(map(str, root.glob("*/*/*")))
    monkeypatch.setattr(os, "sync", lambda: None)
    monkeypatch.setattr(page_cache, "DROP_CACHES", root / "proc/drop_caches")
    monkeypatch.setattr(page_cache, "_THREADS", 2)
    monkeypatch.setattr(page_cache, "_FILES_AT_ONCE", 50)
    monkeypatch.setattr(page_cache, "_evict", lambda files: [remaining.discard(str(file)) for file in files])
    run = SimpleNamespace(_job=SimpleNamespace(benchmark=benchmark, world=World()))
    assert_allocates_less(limit, lambda: TimedRun._clear_caches(run))
    assert not remaining
