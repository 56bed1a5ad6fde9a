"""Which rows of a user's tables BridgeTower trains and evaluates on."""

import csv
import json
import os

import pytest

from mlperf_train.benchmarks.bridgetower.splits import find_pairs
from mlperf_train.benchmarks.pairs.table_base import Columns
from mlperf_train.errors import InputError
from tests.support.assets import write_cartoons
from tests.support.helpers import make_benchmark, read_all
from tests.support.image_files import LFS_POINTER, write_noise

SIX = range(6)
FIRST_FOUR = [["0", "1", "2", "3"], ["4", "5"]]


@pytest.fixture
def write(tmp_path):
    def table(name, numbers=SIX, images=None, **columns):
        """Write a table in which row `n` has the text `n` and a unique image."""
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        files = (write_noise(tmp_path / image) for image in images or (f"{number}.png" for number in numbers))
        columns = {"image": [os.path.relpath(file, path.parent) for file in files], "text": map(str, numbers)} | columns
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        if path.suffix == ".parquet":
            write_cartoons(path, rows)
        elif path.suffix == ".jsonl":
            path.write_text("\n".join(json.dumps({k: v for k, v in row.items() if v is not None}) for row in rows))
        else:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([columns, *(row.values() for row in rows)])
        return path

    return table


def found(folder):
    return find_pairs(folder, Columns("", ""), 0.05)


def texts(folder):
    train, evaluation = found(folder)
    assert not evaluation.redraw
    return [[sample["text"] for sample in read_all(split)] for split in (train, evaluation)]


def marks(train, evaluation):
    return [train] * 4 + [evaluation] * 2


@pytest.mark.parametrize("name", ["metadata.csv", "train.parquet", "test/0000.jsonl", "train_test.csv"])
@pytest.mark.parametrize(
    "columns",
    [
        {"split": marks("train", "test")},
        {" Data Split": marks("TRAINING ", "Validation")},
        {"Usage": marks("Training", "PublicTest")},
        {"whatever": marks("train", "hold-out")},
        {"split": ["train", "restval", "train", "train", "val", "dev"], "folder": ["val2014", *["train2014"] * 5]},
        {"is_valid": marks(False, True)},
        {"isTrain": marks(1, 0)},
        {"test": marks(None, "x")},
    ],
)
def test_a_column_marks_the_splits(tmp_path, write, name, columns):
    write(name, **columns)
    assert texts(tmp_path) == FIRST_FOUR


@pytest.mark.parametrize(
    "columns",
    [
        {"label": ["train", "bus", "car", "test tube", "train", "test"]},
        {"status": ["valid"] * 6, "is_valid": [True] * 6},
        {"split": ["train"] * 6, "fold": [0, 1, 2] * 2},
        {"set": ["castle", "ship", "train"] * 2},
    ],
)
def test_other_columns_mark_nothing(tmp_path, write, columns):
    write("pairs.csv", **columns)
    train, evaluation = found(tmp_path)
    assert evaluation.redraw and len(train) + len(evaluation) == 6


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"split": marks(0, 1)}, "row 1 has '0' in column split"),
        ({"subset": marks(0, 1)}, "row 1 has '0' in column subset"),
        ({"split": marks("", "test")}, "row 1 has ''"),
        ({"phase": [*["train"] * 4, "check", "test"]}, "row 5 has 'check'"),
        ({"subset": [*["train"] * 4, "val_seen", "val_unseen"]}, "row 5 has 'val_seen'"),
        ({"split_a": marks("train", "test"), "split_b": marks("test", "train")}, "split_a and split_b"),
        ({"valid": marks(1, 0)}, "the usable ones"),
        ({"split": ["test"] * 6}, "no row is marked for training"),
        ({"split": ["train"] * 5 + ["test"]}, "row 6 is the only pair"),
        ({"split": marks("train", "test"), "text": ["a photo"] * 6}, "any model would score 1"),
        ({"split": marks("train", "test"), "image": marks("0.png", "1.png")}, "any model would score 1"),
    ],
)
def test_marks_that_are_ambiguous_or_measure_nothing_are_rejected(tmp_path, write, columns, words):
    write("pairs.csv", **columns)
    with pytest.raises(InputError, match=words):
        found(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "training_more.csv", "val.csv"),
        ("a.csv", "b.csv", "held_out.jsonl"),
        ("train_data/metadata.csv", "train.csv", "test_data/metadata.csv"),
        ("default/train/0.parquet", "default/train/1.parquet", "default/validation/0.parquet"),
        ("split=train/0.parquet", "split=train/1.parquet", "split=test/0.parquet"),
        ("data/a.csv", "data/b.csv", "test.csv"),
        ("train/a.csv", "train/b.csv", "train/val.csv"),
    ],
)
def test_names_of_tables_and_folders_mark_the_splits(tmp_path, write, names):
    for name, numbers in zip(names, ((0, 1), (2, 3), (4, 5)), strict=True):
        write(name, numbers, split=["train"] * 2)  # As when the splits are cut from a published training set.
    assert list(map(sorted, texts(tmp_path))) == FIRST_FOUR


@pytest.mark.parametrize("patterns", [("train/{}", "test/{}"), ("dev/{}", "dev/val2014/{}"), ("train_{}", "val_{}")])
def test_the_images_paths_mark_the_splits(tmp_path, write, patterns):
    write("metadata.csv", images=[f"{pattern.format(row)}.png" for row, pattern in enumerate(marks(*patterns))])
    assert texts(tmp_path) == FIRST_FOUR


def test_rows_and_tables_that_are_left_out_are_counted_and_named(tmp_path, write, capsys):
    write("train.csv", range(7), split=[*marks("train", "val"), "test"])
    write("test.csv", (7, 8))
    write("all.csv", range(9))
    (tmp_path / "train_more.xlsx").touch()
    assert texts(tmp_path) == FIRST_FOUR
    said = capsys.readouterr().err.replace(f"{tmp_path}/", "")
    assert "3 row(s) of an unused split (test), in test.csv; train.csv" in said and "all.csv; train_more.xlsx" in said
    write("more.csv", (9, 10))
    with pytest.raises(InputError, match=r"more\.csv holds pairs"):
        found(tmp_path)


def test_texts_that_differ_only_past_the_models_length_are_rejected(tmp_path, write, tiny, train):
    write("pairs.parquet", split=marks("train", "test"), text=[f"{'long ' * 9}{row}" for row in SIX])
    settings = tiny["bridgetower"] | {"DATADIR": tmp_path, "BATCHSIZE": 4, "NUMEPOCHS": 1}
    train("bridgetower", settings, command="prepare").assert_refused("1 different text(s)", "MAX_SEQ_LENGTH")
    unprepared = train("bridgetower", settings)
    assert unprepared.status == 2 and not unprepared.log().all("eval_accuracy")


@pytest.mark.parametrize(("table", "pointer"), [("a.csv", "a.csv"), ("a.parquet", "a.parquet"), ("a.csv", "5.png")])
def test_a_git_lfs_pointer_is_reported_as_such(tmp_path, write, tiny, table, pointer):
    write(table, split=marks("train", "test"))
    (tmp_path / pointer).write_text(LFS_POINTER)
    with pytest.raises(InputError, match=f"{pointer}.* is a Git LFS pointer"):
        benchmark = make_benchmark("bridgetower", tiny["bridgetower"] | {"DATADIR": tmp_path})
        benchmark.collate(read_all(benchmark.inputs.evaluation), None)


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.parquet"])
def test_a_field_of_a_column_marks_the_splits(tmp_path, write, name):
    write(name, meta=[{"year": 2020, "split": split} for split in marks("train", "test")])
    assert texts(tmp_path) == FIRST_FOUR


@pytest.mark.parametrize("name", ["Flickr_8k.testImages.txt", "splits.json", "val.xlsx"])
def test_a_list_of_splits_is_rejected_unless_a_table_marks_them(tmp_path, write, name):
    write("captions.csv")
    (tmp_path / name).write_text("4.png\n5.png\n")
    with pytest.raises(InputError, match=f"{name} seems to list splits"):
        found(tmp_path)
    write("captions.csv", split=marks("train", "test"))
    assert texts(tmp_path) == FIRST_FOUR
