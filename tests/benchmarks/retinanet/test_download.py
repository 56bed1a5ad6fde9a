"""`prepare --download`, from a mirror with a few files in the form of Open Images' hosts."""

import json
from dataclasses import replace

import pytest

from mlperf_train.benchmarks.retinanet import sources
from mlperf_train.benchmarks.retinanet.open_images import CLASSES, LABELS, SPLITS
from tests.download.conftest import mirror  # noqa: F401
from tests.support.coco import write_backbone, write_pictures

# ruff: noqa: F811
HEADER = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsTruncated,IsGroupOf,IsDepiction,IsInside"
ROWS = """
00,xclick,/m/263,1,0.25,0.75,0.5,1,0,0,0,0,0
00,xclick,/m/other,1,0,1,0,1,0,0,0,0,0
01,xclick,/m/other,1,0,1,0,1,0,0,0,0,0
02,xclick,/m/0,1,0,0.5,0,0.25,0,0,1,0,0
"""


@pytest.fixture
def job(mirror, tiny, tmp_path, monkeypatch):
    tables = mirror.root / "storage.googleapis.com/openimages"
    for seed, (split, table) in enumerate(SPLITS.items()):
        write_pictures(mirror.root / "open-images-dataset.s3.amazonaws.com" / split, 3, seed)
        (tables / table).parent.mkdir(parents=True)
        (tables / table).write_text(HEADER + ROWS)
    names = [f"/m/{label},{name}\n" for label, name in enumerate(CLASSES)]
    (tables / "v5/class-descriptions-boxable.csv").write_text("".join(["/m/other,Person\n", *reversed(names)]))
    write_backbone(mirror.root / "download.pytorch.org/models" / sources.BACKBONE)
    small = [replace(each, public=replace(each.public, size=10**6)) for each in sources.sources(None)]
    monkeypatch.setattr(sources, "SOURCES", lambda _: small)
    monkeypatch.setattr("mlperf_train.download.ranges._PIECE_BYTES", 1 << 20)
    return tiny["retinanet"] | {"DATADIR": tmp_path / "data", "MODEL": tmp_path / "model", "RESNEXT_STEM": 64}


def test_a_download_resumes_and_writes_the_references_files(job, mirror, train, tmp_path):
    listing = json.loads(train("retinanet", job, "--download", "--dry-run", "--json", command="prepare").out)
    assert [each["setting"] for each in listing["downloads"]] == ["DATADIR", "MODEL"]
    assert not mirror.requests and not job["DATADIR"].exists()

    mirror.intercept = lambda handler: handler.path.endswith("validation/02.jpg") and handler.reply(404)
    train("retinanet", job, "--download", command="prepare").assert_refused("validation/02.jpg", 404)
    assert not (job["DATADIR"] / "validation" / LABELS).exists()
    mirror.requests.clear()
    mirror.intercept = lambda handler: len(mirror.requests) == 1 and handler.send_file(drop_after=100)
    result = train("retinanet", job, "--download", "--json", command="prepare")
    assert result.status == 0 and json.loads(result.out)["train_samples"] == 2, result.err
    assert not any("train" in path or "csv" in path for path, _ in mirror.requests)

    published = mirror.root / "open-images-dataset.s3.amazonaws.com/validation"
    assert {path.name: path.read_bytes() for path in (job["DATADIR"] / "validation/data").iterdir()} == {
        name: (published / name).read_bytes() for name in ("00.jpg", "02.jpg")
    }
    coco = json.loads((job["DATADIR"] / "validation" / LABELS).read_text())
    boxes = [(box["image_id"], box["category_id"], box["bbox"], box["iscrowd"]) for box in coco["annotations"]]
    assert boxes == [(1, 263, [14, 20, 28, 20], 0), (2, 0, [0, 0, 28, 10], 1)]
    assert coco["categories"][263] == {"id": 263, "name": "Zucchini"}
    mirror.requests.clear()
    assert train("retinanet", job, "--download", command="prepare").status == 0 and not mirror.requests


def test_a_disk_that_is_too_small_is_refused_before_any_request(mirror, train, tmp_path, monkeypatch):
    monkeypatch.setattr("mlperf_train.download.public.PublicOrder.free_bytes", lambda _: 10**11)
    places = {"DATADIR": tmp_path / "data", "MODEL": tmp_path / "model"}
    train("retinanet", places, "--download", command="prepare").assert_refused("374.0 GB", "100.0 GB")
    assert not mirror.requests
