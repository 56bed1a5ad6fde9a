"""Which files of a user's folders ResNet trains and evaluates on, and as which classes."""

import re
import shutil
from pathlib import Path

import pytest
import torchvision

from mlperf_train.benchmarks.resnet.data import find_images
from mlperf_train.errors import InputError
from tests.support.helpers import TENSORFLOW, make_benchmark, read_all
from tests.support.image_files import LFS_POINTER, write_noise

PETS = ["cat", "dog"]


def fill(root, *patterns):
    """Write images. `{}` stands for each class, and a pattern that does not end in .png is a folder of two."""
    paths = {root / pattern.replace("{}", name) for pattern in patterns for name in PETS}
    files = (file for path in paths for file in ([path] if path.suffix == ".png" else [path / "a.png", path / "b.png"]))
    return {write_noise(file) for file in files}


def files_of(split):
    return {file for shard in split.shards for file in shard.files()}


def test_every_image_that_torchvision_finds_is_used_with_its_label(tmp_path):
    fill(tmp_path, "data/train/{}", "data/val/{}", "data/train/{}/2024/may", "data/train/{}/album.jpg", "away/{}")
    train = tmp_path / "data/train"
    fill(train, "cat/.hidden.png", "dog/.more", ".22", "cat/test")
    (train / "cat/linked").symlink_to(tmp_path / "away/cat")
    (train / "wolf").symlink_to(tmp_path / "away/dog")
    expected = torchvision.datasets.ImageFolder(train)
    (train / "cat/2024/loop").symlink_to(train)
    (train / "dog/itself").symlink_to("itself")
    found, _, classes = find_images(tmp_path / "data")
    assert sorted((each["origin"], each["label"]) for each in read_all(found)) == sorted(expected.samples)
    assert classes == expected.classes


def test_an_image_is_used_whatever_its_name(tmp_path, tiny):
    names = {"a.jfif": "JPEG", "b.AVIF": "AVIF", "c": "PNG", "d.jpg_large": "JPEG", "e.dat": "TGA", "f.jp2": "JPEG2000"}
    expected = {write_noise(tmp_path / pet / name, kind) for pet in PETS for name, kind in names.items()}
    benchmark = make_benchmark("resnet", tiny["resnet"] | {"DATADIR": tmp_path})
    samples = read_all(benchmark.inputs.train) + read_all(benchmark.inputs.evaluation)
    assert {Path(each["origin"]) for each in samples} == expected
    assert len(benchmark.collate(samples, None)["pixels"]) == 12


def test_everything_skipped_is_counted_and_reported(tmp_path, capsys):
    used = fill(tmp_path, "train/{}", "val/{}")
    fill(tmp_path, "test/{}", "train/stray.png", "train/cat/.ipynb_checkpoints")
    (tmp_path / "train/bird").mkdir()
    (tmp_path / "train/fox").mkdir()
    others = [*(tmp_path / f"train/fox/{number}.HEIC" for number in range(7)), tmp_path / "val/dog/._a.png"]
    for path in others:
        path.write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    train, evaluation, classes = find_images(tmp_path)
    said = capsys.readouterr().err.replace(f"{tmp_path}/", "")
    assert (files_of(train) | files_of(evaluation), classes) == (used, PETS)
    assert "8 file(s) that Pillow does not open as images (7 .heic, 1 .png)" in said
    assert {*map(Path, Path(re.search(r"\(see (.*)\)", said)[1]).read_text().splitlines())} == {*others}
    assert "1 image(s) outside the class folders: train/stray.png" in said
    assert "2 folder(s) without an image: train/bird; train/fox" in said
    assert "train/cat/.ipynb_checkpoints" in said and "left out test, with 4 file(s)" in said


@pytest.mark.parametrize(
    ("train", "evaluation", "unused"),
    [
        (["training_set/training_set/{}"], ["test_set/test_set/{}"], []),
        (["seg_train/seg_train/{}"], ["seg_test/seg_test/{}"], ["seg_pred/seg_pred"]),
        (["archive/pets/TrainData/{}"], ["archive/pets/Validation Images/{}"], ["archive/pets/testset/{}"]),
        (["train/images/{}"], ["dev/images/{}"], ["test", "plots"]),
        (["train.X1/cat", "train.X2/dog"], ["val.X/{}"], []),
        (["train/{}"], ["hold-out/{}"], ["train_blurred/{}"]),
        (["trainval/{}"], ["test/{}"], []),
        (["{}"], ["val/{}"], ["test/{}"]),
        (["train/{}"], ["train/val/{}"], []),
        (["{}/train"], ["{}/Val"], ["{}/test"]),
        (["{}"], ["{}/test"], []),
        (["{}/train_1.png", "{}/2.png"], ["{}/{}_test_1.png"], []),
    ],
)
def test_the_users_splits_are_kept(tmp_path, train, evaluation, unused):
    expected = [fill(tmp_path, *patterns) for patterns in (train, evaluation, unused)][:2]
    *splits, classes = find_images(tmp_path)
    assert ([files_of(split) for split in splits], classes) == (expected, PETS)
    assert all(PETS[each["label"]] in Path(each["origin"]).parts for split in splits for each in read_all(split))


@pytest.mark.parametrize(
    ("patterns", "classes"),
    [
        (["pets/{}"], PETS),
        (["train/{}", "unlabeled"], PETS),
        (["{}/images"], PETS),
        (["{}", "cat/test.png"], PETS),
        (["valid", "invalid"], ["invalid", "valid"]),
        (["{}", "bullet train/old", "bullet train/new"], ["bullet train", *PETS]),
        (["{}", "bus", "train_station", "test tube"], ["bus", *PETS, "test tube", "train_station"]),
    ],
)
def test_classes_are_not_taken_for_splits(tmp_path, patterns, classes):
    fill(tmp_path, *patterns)
    _, evaluation, found = find_images(tmp_path)
    assert found == classes and evaluation.redraw


@pytest.mark.parametrize(
    ("patterns", "words"),
    [
        (["train", "test"], "look like splits"),
        (["train_images", "test_images", "misc"], "look like splits"),
        (["val/{}", "test/{}"], "look like splits"),
        (["a/a/{}", "b/b/{}", "plots"], "look like splits"),
        (["train/{}", "check/{}"], "may be splits or classes"),
        (["train_small/{}", "train_big/{}", "val/{}"], "may each be the split"),
        (["fold1/train/{}", "fold1/val/{}", "fold2/train/{}", "fold2/val/{}"], "whole data set"),
        (["{}", "check/{}"], "holds the same classes"),
        (["train/{}", "train/val/{}", "test/{}"], "holds the same classes"),
        (["train/{}", "test"], "one folder for each class"),
        (["train/{}", "val/cat"], "cannot measure"),
        (["train/{}", "train/{}2", "train/eel", "val/{}"], "lacks 3 of the 5 classes"),
        (["train/{}", "val/{}s"], "training set lacks 2"),
        (["cat/train", "{}/test"], "no image is marked for training"),
        (["cat", "dog/a.png"], "too few different images"),
    ],
)
def test_a_layout_that_is_ambiguous_or_measures_nothing_is_rejected(tmp_path, patterns, words):
    fill(tmp_path, *patterns)
    with pytest.raises(InputError, match=words):
        find_images(tmp_path)


@pytest.mark.parametrize(
    "lists",
    [
        {"meta/test.txt": "cat/b\ndog/b", "meta/classes.txt": "cat\ndog"},
        {"train.txt": "images/cat/a.png 0\nimages/dog/a.png 1"},
        {"trainval.txt": "cat/a\ndog/a", "test.json": '["cat/b.png", "dog/b.png"]'},
        {"labels.csv": "\ufefffile;label;set\r\na.png;cat;Train\r\nb.png;cat;Test\r\nb.png;dog;Test"},
        {"metadata.jsonl": '{"file": "cat/b.png", "split": "val"}\n{"file": "dog\\b.png", "split": "val"}'},
    ],
)
def test_lists_beside_the_classes_mark_the_splits(tmp_path, lists):
    expected = [fill(tmp_path, f"images/{{}}/{name}.png") for name in "ab"]
    (tmp_path / "meta").mkdir()
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    assert [files_of(split) for split in find_images(tmp_path)[:2]] == expected


def test_a_list_is_rejected_only_if_it_marks_splits_unclearly(tmp_path):
    fill(tmp_path, "{}")
    (tmp_path / "labels.csv").write_text("file,label\ncat/a.png,0\ndog/a.png,1")
    assert find_images(tmp_path)[1].redraw
    for text in ("file,split\ncat/a.png,0\ndog/a.png,1", "a.png,test"):
        (tmp_path / "labels.csv").write_text(text)
        with pytest.raises(InputError, match="seems to list splits"):
            find_images(tmp_path)


def test_a_single_epoch_reaches_every_image(tiny):
    benchmark = make_benchmark("resnet", tiny["resnet"] | {"NUMEPOCHS": 1})
    assert (len(benchmark.inputs.train), benchmark.last_step, benchmark.epoch_num(3)) == (33, 3, 1)


def copy_records(root, *names):
    sources = [*sorted((TENSORFLOW / "imagenet").glob("train-*")), *(TENSORFLOW / "imagenet").glob("validation-*")]
    for source, name in zip(sources, names, strict=True):
        (root / name).parent.mkdir(exist_ok=True)
        shutil.copy(source, root / name)


@pytest.mark.parametrize(
    "names",
    [
        ("train-0-of-1", "Train_extra.tfrecords", "val.tfrec"),
        ("train/a.tfrecord", "train/b", "test/c.record"),
        ("train/train-0-of-1", "train-more", "validation-0-of-1"),
    ],
)
def test_every_record_file_is_used(tmp_path, names):
    copy_records(tmp_path, *names)
    (tmp_path / "train-0-of-1.idx").write_text("0 100\n")
    assert [len(split) for split in find_images(tmp_path)[:2]] == [5, 3]


def test_a_record_file_of_no_split_is_rejected(tmp_path):
    copy_records(tmp_path, "train.tfrecord", "more.tfrecord", "val.tfrecord")
    with pytest.raises(InputError, match=r"more\.tfrecord"):
        find_images(tmp_path)


@pytest.mark.parametrize("name", ["train/cat/a.png", "train/cat/bare", "train/train-00000-of-00001"])
def test_a_git_lfs_pointer_is_reported_as_such(tmp_path, name):
    if "-of-" in name:
        copy_records(tmp_path, name, "train/more", "validation-0-of-1")
    else:
        fill(tmp_path, "train/{}", "val/{}")
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer"):
        find_images(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_list_may_have_spaces_in_its_paths(tmp_path, encoding):
    expected = [fill(tmp_path, f"big {{}}/{name} 1.png") for name in "ab"]
    (tmp_path / "test.txt").write_text("big cat/b 1.png 0\n\nbig dog/b 1.png 1\n", encoding)
    assert [files_of(split) for split in find_images(tmp_path)[:2]] == expected


@pytest.mark.parametrize(("stored", "listed"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_a_list_matches_accents_in_either_unicode_form(tmp_path, stored, listed):
    expected = [fill(tmp_path, "{}/a.png"), fill(tmp_path, "{}/b.png", f"{{}}/{stored}.png")]
    (tmp_path / "test.txt").write_text(f"cat/b.png\ndog/b.png\ncat/{listed}.png\ndog/{listed}.png\n", "utf-8")
    assert [files_of(split) for split in find_images(tmp_path)[:2]] == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train_test_split.txt", "1 0\n2 1"),
        ("test.txt", "2\n4"),
        ("test_list.mat", "MATLAB 5.0"),
        ("labels.csv", "path,is_valid\ncat/a.png,False\ndog/b.png,True"),
    ],
)
def test_a_list_of_splits_that_cannot_be_followed_is_rejected(tmp_path, name, text):
    fill(tmp_path, "images/{}")
    (tmp_path / "test_results.txt").write_text("0.9")
    assert find_images(tmp_path)[1].redraw
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.* seems to list splits"):
        find_images(tmp_path)


def test_the_splits_in_a_class_may_repeat_its_name(tmp_path):
    expected = [fill(tmp_path, "{}/{}_train"), fill(tmp_path, "{}/{}_test")]
    assert [files_of(split) for split in find_images(tmp_path)[:2]] == expected
