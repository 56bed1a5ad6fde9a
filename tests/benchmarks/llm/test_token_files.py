"""Which of a user's files and rows the Llama benchmarks train and evaluate on."""

from pathlib import Path

import numpy as np
import pytest

from mlperf_train.benchmarks.llama_lora.data import find_rows
from mlperf_train.benchmarks.llm.token_files import divide, marks_of, only_split
from mlperf_train.data.listing import files_under
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError
from tests.support.assets import llama_rows, write_parquet
from tests.support.helpers import read_all
from tests.support.image_files import LFS_POINTER

ROWS = llama_rows(12, 0)


def divided(names):
    marks = marks_of([Path(f"/eval/train/{name}.idx") for name in names.split()])
    splits = divide([(path, only_split(path, splits)) for path, splits in marks.items()])
    return [sorted(str(path.relative_to("/eval/train").with_suffix("")) for path in split) for split in splits]


@pytest.mark.parametrize(
    ("train", "evaluated", "unused"),
    [
        ("TRAIN Training_2 my-trainset", "Dev VALID val_2", "test"),
        ("pretrain mytrain", "pretrain_eval", ""),
        ("pretrain_train", "pretrain_val", "pretrain_test"),
        ("train", "Test", "medieval wiki"),
        ("medieval_train contest_train", "validation", "eval predictions"),
        ("corpus books", "myval", ""),
        ("train/a train/deep/b", "validation/train-00000", "test/train-00000"),
        ("training_data/train", "training_data/val", "notes/a"),
        ("train_test_split/train more/train", "train_test_split/test", ""),
        ("split=train/part-0", "split=val/part-0", ""),
    ],
)
def test_names_and_folders_mark_the_splits_and_the_rest_is_named(capsys, train, evaluated, unused):
    assert divided(f"{train} {evaluated} {unused}") == [sorted(train.split()), sorted(evaluated.split())]
    said = capsys.readouterr().err
    assert said.count(".idx") == len(unused.split()) and all(f"/{name}.idx" in said for name in unused.split())


@pytest.mark.parametrize("name", ["train_val", "trainval", "TrainAndTest", "pretrainval", "train+dev/a"])
def test_a_name_of_two_splits_is_rejected(name):
    with pytest.raises(InputError, match="both for training and for evaluation"):
        divided(f"train val {name}")


def test_links_neither_loop_nor_duplicate_a_file(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2/train.idx").touch()
    (tmp_path / "v2/up").symlink_to(tmp_path.parent)
    (tmp_path / "latest").symlink_to(tmp_path / "v2")
    assert list(marks_of(list(files_under(tmp_path)))) == [tmp_path / "latest/train.idx"]


def test_lost_and_found_is_not_entered(tmp_path):
    """It is at the top of a mounted disk, and only root may list it."""
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "lost+found/train.idx").touch()
    assert not list(files_under(tmp_path))


def row_indices(folder):
    """Return the indices in ROWS of the training rows and of the evaluation rows."""
    known = ROWS["input_ids"].tolist()
    return [[known.index(row["tokens"].tolist()) for row in read_all(Split(split))] for split in find_rows(folder)[:2]]


def write_rows(path, rows, **columns):
    return write_parquet(path, {name: column[rows] for name, column in ROWS.items()} | columns)


@pytest.mark.parametrize("name", ["train", "data", "train_val"])
@pytest.mark.parametrize(
    "columns",
    [
        {"split": ["train", "Train", "validation", "test"] * 3},
        {"origin": ["train", "train", "dev", "test"] * 3, "text": ["a test"] * 12},
        {"meta": [{"split": split, "id": 1} for split in ["train", "train", "val", "test"] * 3]},
        {"is_val": [False, False, True, False] * 3, "is_test": [0, 0, 0, 1] * 3},
    ],
)
def test_a_column_divides_a_file(tmp_path, capsys, name, columns):
    path = write_rows(tmp_path / f"{name}.parquet", np.s_[:], **columns)
    assert row_indices(tmp_path) == [[0, 1, 4, 5, 8, 9], [2, 6, 10]]
    assert f"3 row(s) of {path}" in capsys.readouterr().err


def test_a_run_logs_the_rows_that_a_column_marks(tiny, train, tmp_path):
    write_rows(tmp_path / "own/all.parquet", np.s_[:], split=["train"] * 9 + ["test"] * 3)
    log = train("llama_lora/mini", tiny["llama_lora"] | {"DATADIR": tmp_path / "own", "NEXP": 1}).log()
    assert (log.value("train_samples"), log.value("eval_samples")) == (9, 3)


def test_what_either_a_name_or_a_column_holds_out_is_not_trained_on(tmp_path):
    write_rows(tmp_path / "train.parquet", np.s_[:6], split=["train"] * 4 + ["test"] * 2)
    write_rows(tmp_path / "validation.parquet", np.s_[6:9], split=["train"] * 3)
    assert row_indices(tmp_path) == [[0, 1, 2, 3], [6, 7, 8]]


def test_a_column_of_unknown_splits_is_rejected(tmp_path):
    write_rows(tmp_path / "train.parquet", np.s_[:], split=[0, 1] * 6)
    with pytest.raises(InputError, match="column split"):
        find_rows(tmp_path)


def test_all_files_are_used_or_reported(tmp_path, capsys):
    write_rows(tmp_path / "data/train-0.parquet", np.s_[:3])
    write_rows(tmp_path / "more/Train.PQ", np.s_[3:6])
    write_rows(tmp_path / "val.parquet/part-0.snappy.parquet", np.s_[6:9])
    unused = [write_rows(tmp_path / "train-0.parquet", np.s_[:3]), write_rows(tmp_path / "train-1.parquet", np.s_[:0])]
    for name in ("test.parquet", "train.jsonl.gz"):
        unused.append(tmp_path / name)
        unused[-1].write_text("never opened")
    assert row_indices(tmp_path) == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]
    said = capsys.readouterr().err
    assert all(str(path) in said for path in unused)


def test_another_folders_file_does_not_fill_a_gap(tmp_path):
    for name in ("train/data-00000", "train/data-00001", "val/data-00000"):
        write_rows(tmp_path / f"{name}-of-00002.parquet", np.s_[:3])
    with pytest.raises(InputError, match="val has 1 of 2 shards"):
        find_rows(tmp_path)


@pytest.mark.parametrize(
    ("pointer", "real"), [("train.parquet", "val.parquet"), ("val.parquet", "train.parquet"), ("train.npy", "val.npy")]
)
def test_a_git_lfs_pointer_is_reported_as_such(tmp_path, pointer, real):
    write_rows(tmp_path / real, np.s_[:])
    (tmp_path / pointer).write_text(LFS_POINTER)
    with pytest.raises(InputError, match=f"{pointer} is a Git LFS pointer"):
        find_rows(tmp_path)
