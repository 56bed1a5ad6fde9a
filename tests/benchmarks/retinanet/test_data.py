"""COCO files as tools write them, and what is wrong with some."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mlperf_train.benchmarks.retinanet import annotations, json_lists
from mlperf_train.benchmarks.retinanet.data import find_splits
from mlperf_train.benchmarks.retinanet.open_images import CLASSES
from mlperf_train.benchmarks.retinanet.shard import truth_of
from mlperf_train.errors import InputError
from mlperf_train.ops.kernels import Kernels
from tests.support.allocation import peak_allocation
from tests.support.coco import write_coco, write_json, write_pictures
from tests.support.helpers import make_benchmark, read_all

TRAIN, VAL = "annotations/instances_train2017.json", "annotations/instances_val2017.json"


@pytest.fixture
def root(tmp_path):
    return write_coco(tmp_path / "data", (6, 3))


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    write_json(path, content)


def contents(root):
    train, evaluation, classes, _ = find_splits(root)
    samples = [*read_all(train), *read_all(evaluation)]
    return classes, len(train), [(s["image"], s["size"], s["boxes"].tolist(), s["labels"].tolist()) for s in samples]


def test_samples_hold_the_files_boxes_under_sorted_category_ids(root):
    coco, (classes, count, samples) = json.loads((root / TRAIN).read_text()), contents(root)
    assert (classes, count) == (["cat", "dog", "eel"], 6)
    for image, (encoded, size, boxes, labels) in zip(coco["images"], samples, strict=False):
        own = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        assert (encoded, size) == ((root / "train2017" / image["file_name"]).read_bytes(), (56, 40))
        assert boxes == [box["bbox"] for box in own] and labels == [[3, 10, 44].index(b["category_id"]) for b in own]


@pytest.mark.parametrize(
    ("file", "folder", "prefix"),
    [
        ("{}/_annotations.coco.json", "{}", ""),
        ("{}/labels.json", "{}/data", ""),
        ("{}/labels/openimages-mlperf.json", "{}/data", ""),
        ("annotations/instances_{}.JSON", "images/{}", ""),
        ("{}.json", "images", "{}/"),
        ("{}/result.json", "{}/images", "images\\"),
        ("{}.json", "{}_images", "C:\\Users\\me\\photos\\"),
        ("{}.json", "{}", "/home/me/photos/"),
    ],
)
def test_the_usual_layouts(root, tmp_path, file, folder, prefix):
    for old, new in (("train", "train"), ("val", "validation")):
        coco = json.loads((root / f"annotations/instances_{old}2017.json").read_text())
        for image in coco["images"]:
            image["file_name"] = prefix.format(new) + image["file_name"]
        shutil.copytree(root / f"{old}2017", tmp_path / "other" / folder.format(new) / (new * ("{}" in prefix)))
        write_json(tmp_path / "other" / file.format(new), coco)
    write_json(tmp_path / "other/train_config.json", {"epochs": 3})
    assert contents(tmp_path / "other") == contents(root)


def as_strings(coco):
    for box in coco["annotations"]:
        box.update(image_id=str(box["image_id"]), category_id=float(box["category_id"]), iscrowd=bool(box["iscrowd"]))
        box["bbox"] = list(map(str, box["bbox"]))


def bare(coco):
    for item in coco["annotations"] + coco["images"]:
        for key in ("area", "iscrowd", "width", "height", *["id"] * ("bbox" in item)):
            item.pop(key, None)


def reordered(coco):
    coco["annotations"].sort(key=lambda box: box["category_id"])
    coco.update(categories=coco.pop("categories")[::-1], images=coco.pop("images")[::-1], info={"year": 1.5e3})


@pytest.mark.parametrize("change", [as_strings, bare, reordered])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_spellings_give_the_same_samples(root, monkeypatch, change, encoding):
    expected, coco = contents(root), json.loads((root / TRAIN).read_text())
    change(coco)
    (root / TRAIN).write_text(json.dumps(coco, indent=1), encoding, newline="\r\n")
    write_json(root / "annotations/captions_train2017.json", {"images": []})
    monkeypatch.setattr(json_lists, "_BLOCK", 7)
    monkeypatch.setattr(annotations, "_AT_ONCE", 2)
    assert contents(root) == expected


def test_an_evaluation_file_with_other_ids_is_matched_by_name(root):
    expected, swapped = contents(root), {3: 44, 10: 3, 44: 10}

    def renumber(coco):
        for item, key in [(c, "id") for c in coco["categories"]] + [(a, "category_id") for a in coco["annotations"]]:
            item[key] = swapped[item[key]]

    edit(root / VAL, renumber)
    assert contents(root) == expected


def test_a_single_file_is_divided_and_scored_against_its_own_boxes(tiny, tmp_path):
    write_json(tmp_path / "result.json", write_pictures(tmp_path / "images", 12))
    benchmark = make_benchmark("retinanet", tiny["retinanet"] | {"DATADIR": tmp_path})
    trained, held_out = read_all(benchmark.inputs.train), read_all(benchmark.inputs.evaluation)
    assert (len(trained), len({sample["origin"] for sample in trained + held_out})) == (9, 12)
    truth = truth_of(benchmark.inputs.evaluation)
    for position, sample in zip(benchmark.collate(held_out, None)["positions"].tolist(), held_out, strict=True):
        assert truth["bbox"][truth["image"] == position].tolist() == sample["boxes"].tolist()


@pytest.mark.parametrize("mark", ["folder", "field"])
def test_a_single_file_may_mark_its_splits(tmp_path, mark):
    coco, splits = write_pictures(tmp_path, 6), ["train", "Test", "val", "train", "train", "val"]
    for image, split in zip(coco["images"], splits, strict=True):
        if mark == "field":
            image["split"] = split
        else:
            (tmp_path / split).mkdir(exist_ok=True)
            (tmp_path / image["file_name"]).rename(tmp_path / split / image["file_name"])
            image["file_name"] = f"{split}/{image['file_name']}"
    write_json(tmp_path / "coco.json", coco)
    rows = [[sample["row"] for sample in read_all(split)] for split in find_splits(tmp_path)[:2]]
    assert rows == [[0, 3, 4], [2, 5]]


def each_box(change):
    return lambda coco: [box.update(bbox=change(*box["bbox"])) for box in coco["annotations"]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda coco: coco["annotations"][2].pop("bbox"), r'annotations\[2\] has no "bbox"'),
        (lambda coco: coco["annotations"][1].update(bbox=[1, 2, 3]), r"annotations\[1\] has a bbox"),
        (lambda coco: coco["annotations"][1].update(bbox=[1, 2, 3, float("nan")]), "must be 4 numbers"),
        (lambda coco: coco["annotations"][1].update(iscrowd=2), "must be 0 or 1"),
        (lambda coco: coco["annotations"][0].update(image_id=7), "image_id 7"),
        (lambda coco: coco["annotations"][0].update(category_id=7), "category_id 7"),
        (lambda coco: coco["images"][1].update(id=100), r"images\[1\] repeats the id 100"),
        (lambda coco: coco["images"][1].update(file_name="gone.jpg"), "1 image.* missing: .*gone.jpg"),
        (lambda coco: coco["images"][1].update(width=112, height=80), "01.jpg has 56 x 40 pixels.*112 x 80"),
        (lambda coco: coco["categories"][0].update(name="ant"), "no single category 'ant'"),
        (lambda coco: coco.pop("annotations"), 'has no "annotations"'),
        (lambda coco: [box.update(iscrowd=1) for box in coco["annotations"]], "only crowd boxes"),
        (each_box(lambda x, y, w, h: [x / 56, y / 40, w / 56, h / 40]), "fractions"),
        (each_box(lambda x, y, w, h: [x + 10, y + 10, x + w + 10, y + h + 10]), "two corners"),
    ],
)
def test_a_fault_is_named(root, change, words):
    edit(root / VAL, change)
    with pytest.raises(InputError, match=words):
        contents(root)


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_a_truncated_evaluation_file_is_not_passed_over(root, length):
    (root / VAL).write_bytes((root / VAL).read_bytes()[:length])
    with pytest.raises(InputError, match=r"instances_val2017.json: line 1: .*truncated"):
        find_splits(root)


def test_prepare_names_a_damaged_image_and_a_missing_backbone(root, tiny, train):
    settings = tiny["retinanet"] | {"DATADIR": root}
    train("retinanet", settings | {"TRAINABLE_BACKBONE_LAYERS": 3}).assert_refused("MODEL is not set", "7cdf4587")
    (path := root / "train2017/03.jpg").write_bytes(path.read_bytes()[:-200])
    train("retinanet", settings, command="prepare").assert_refused(path, "truncated")


def test_a_node_with_another_cache_converts_before_the_clock(root, tiny):
    benchmark = make_benchmark("retinanet", tiny["retinanet"] | {"DATADIR": root})
    for folder in {file.parent for file in benchmark.cached_files()}:
        shutil.rmtree(folder)
    benchmark.training_split(0)
    assert all(file.is_file() for file in benchmark.cached_files())


def test_training_stretches_flips_and_clips_and_keeps_crowds(root, tiny):
    boxes = [([-4, 10, 18, 40], 1), ([60, 5, 9, 9], 0), ([3, 3, 0, 5], 0)]
    listed = [{"image_id": 100, "category_id": 10, "bbox": box, "iscrowd": crowd} for box, crowd in boxes]
    edit(root / TRAIN, lambda coco: coco.update(annotations=listed))
    benchmark = make_benchmark("retinanet", tiny["retinanet"] | {"DATADIR": root})
    benchmark.adapt_to_kernels(Kernels())
    batch = benchmark.collate(read_all(benchmark.inputs.train)[:1] * 60, range(60))
    whole = torch.from_numpy(np.array(Image.open(root / "train2017/00.jpg"))).permute(2, 0, 1)[None].float()
    expected, flipped = F.interpolate(whole, (32, 32), mode="bilinear")[0].permute(1, 2, 0), batch["boxes"][:, 0, 0] > 0
    assert 20 < flipped.sum() < 40 and batch["boxes"].shape == (60, 3, 4) and not batch["boxes"][:, 1:].any()
    for pixels, corners, flip in zip(batch["pixels"], batch["boxes"], flipped, strict=True):
        assert corners[0].tolist() == pytest.approx([24, 8, 32, 32] if flip else [0, 8, 8, 32])
        assert (pixels - (expected.flip(1) if flip else expected)).abs().max() <= 1.5
    assert batch["labels"][:, 0].eq(1).all()


@pytest.mark.parametrize("form", ["L", "CMYK", "rotated", "rotation ignored", "Open Images"])
def test_grey_cmyk_and_rotated_files_show_their_object_inside_its_box(tiny, tmp_path, form):
    image, exif = Image.new("RGB", (64, 32)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 1 if form in ("L", "CMYK") else 6
    stored = image.transpose(Image.Transpose.ROTATE_90) if form == "rotated" else image
    names = CLASSES if form == "Open Images" else ["square"]
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg"} | ({} if form == "Open Images" else {"width": 64, "height": 32})]
    }
    coco["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 16, 16]}]
    coco["categories"] = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    for split in ("train", "val"):
        write_json(tmp_path / split / "coco.json", coco)
        stored.convert(form if form in ("L", "CMYK") else "RGB").save(tmp_path / split / "a.jpg", exif=exif, quality=98)
    benchmark = make_benchmark("retinanet", tiny["retinanet"] | {"DATADIR": tmp_path, "FLIP": 0})
    batch = benchmark.collate(read_all(benchmark.inputs.train), [0])
    assert batch["boxes"].tolist() == [[[0, 0, 8, 16]]] and batch["labels"].tolist() == [[0]]
    assert batch["pixels"][0, :16, :8].min() > 200 and batch["pixels"][0, :, 9:].max() < 50


def test_ids_of_any_size_and_kind_give_the_order_of_the_images(tmp_path):
    ids = [-3, 9, 10, 2**63 - 1, 2**64, "007", "a", "ä"]
    images = [{"id": number, "file_name": f"{place}.jpg"} for place, number in enumerate(ids)]
    boxes = [{"image_id": number, "category_id": 1, "bbox": [5, 5, 2, place]} for place, number in enumerate(ids)]
    coco = {"images": images[::-1], "annotations": boxes[::-1], "categories": [{"id": 1}]}
    converted = annotations.converted(write_json(tmp_path / "a.json", coco))
    names, boxes = converted.mapped("names").tobytes().decode().split(".jpg")[:-1], converted.mapped("boxes")
    assert list(map(int, names)) == boxes["bbox"][:, 3].tolist() == [0, 1, 2, 3, 5, 4, 6, 7]  # 2**64 counts as text.


def test_a_full_disk_is_named_and_leaves_no_conversion(root, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"cannot write .* disk is full"):
        patch.setattr(annotations, "_TABLES", "PRAGMA max_page_count=2;" + annotations._TABLES)
        find_splits(root)
    assert contents(root)[1] == 6


def test_the_conversions_memory_grows_with_neither_images_nor_boxes(tmp_path, monkeypatch):
    """tracemalloc does not see SQLite's cache, whose size is fixed."""
    monkeypatch.setattr(json_lists, "_BLOCK", 4096)
    monkeypatch.setattr(annotations, "_AT_ONCE", 64)

    def peak(count):
        boxes = [{"image_id": each % count, "category_id": 1, "bbox": [5, 5, 2, each]} for each in range(2 * count)]
        images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(count)]
        path = write_json(tmp_path / "a.json", {"annotations": boxes, "images": images, "categories": [{"id": 1}]})
        most = peak_allocation(lambda: annotations.convert_into(tmp_path / str(count), path))
        heights = annotations.convert_into(tmp_path / str(count), path).mapped("boxes")["bbox"][:, 3]
        assert heights.tolist() == sorted(range(2 * count), key=lambda n: n % count)
        return most

    limit = peak(200) * 1.3
    assert peak(1200) < limit or peak(1201) < limit  # See `assert_allocates_less`.
