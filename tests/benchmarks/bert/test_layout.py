"""Each of a user's BERT files is trained on, evaluated on, or reported as unused."""

import gzip

import h5py
import numpy as np
import pytest

from mlperf_train.benchmarks.bert.data import find_samples
from mlperf_train.errors import InputError
from tests.support.assets import bert_rows, write_hdf5
from tests.support.bert_assets import write_tfrecord
from tests.support.helpers import read_all
from tests.support.image_files import LFS_POINTER


def write(folder, names):
    for seed, name in enumerate(names.split()):
        (write_hdf5 if ".h" in name.lower() else write_tfrecord)(folder / name, bert_rows(2, seed))


@pytest.mark.parametrize(
    ("trained", "evaluated", "unused"),
    [
        *(("wiki.hdf5", name, "") for name in ("val.h5", "Validation_0.HDF5", "wiki.dev.hdf5")),
        *(("wiki.hdf5", name, "") for name in ("testset.hdf5", "held-out.hdf5", "wikieval.hdf5")),
        ("medieval.hdf5 retrieval_0.hdf5 contest.hdf5 max_pred_76.hdf5", "eval.hdf5", ""),
        ("books_training_0.hdf5 books_training_1.hdf5", "books_test_0.hdf5 books_test_1.hdf5", ""),
        ("part_0.hdf5", "part_eval_10k.hdf5", "test.hdf5 valid.hdf5"),
        ("part_0.hdf5", "valid.hdf5", "test.hdf5 part_0.hdf5.bak more/part_1.hdf5"),
        ("train/a.hdf5 train/books/b.hdf5 train_2.hdf5 training/c.hdf5", "val/train_0.hdf5", "all.hdf5"),
        ("Train/part_0.hdf5", "Train/eval_0.hdf5", "Train/part_test.hdf5"),
        ("books/part_0.hdf5 wiki/part_0.hdf5", "test/part_0.hdf5", ""),
        ("test_run/train/a.hdf5", "test_run/eval/a.hdf5", ""),
        ("a.tf_record b.tfrecord-00000-of-00001 c.tfrec train-00000-of-00001", "validation-00000-of-00001", ""),
        ("part-00000-of-00001", "eval_10k", "eval_intermediate"),
        ("hdf5/training/a.hdf5", "hdf5/eval_varlength/a.hdf5", "hdf5/eval/a.hdf5 tfrecord/part-0"),
    ],
)
def test_each_file_is_used_as_its_name_says_or_is_reported(tmp_path, capsys, trained, evaluated, unused):
    write(tmp_path, f"{trained} {evaluated} {unused}")
    for split, names in zip(find_samples(tmp_path, None), (trained, evaluated), strict=True):
        assert {shard.path for shard in split.shards} == {tmp_path / name for name in names.split()}
        assert len(split) == len(read_all(split)) == 2 * len(names.split())
    named = capsys.readouterr().err.strip().partition("samples: ")[2].split("; ") * bool(unused)
    assert len(named) == len(unused.split())
    assert all(any((tmp_path / name).is_relative_to(place) for place in named) for name in unused.split())


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("train_test.hdf5 eval.hdf5", "both for training and for evaluation"),
        ("part_0.hdf5 part_0.tfrecord eval.hdf5", "keep one form"),
        ("part_0.hdf5 eval_0_of_2.hdf5", "has 1 of 2 shards"),
        ("test.hdf5 eval.hdf5", "no training shards"),
    ],
)
def test_an_unclear_folder_is_rejected(tmp_path, names, words):
    write(tmp_path, names)
    with pytest.raises(InputError, match=words):
        find_samples(tmp_path, None)


def test_a_link_to_a_folder_above_datadir_is_not_followed(tmp_path):
    write(tmp_path, "data/train/a.hdf5 data/eval/a.hdf5 elsewhere.hdf5")
    (tmp_path / "data/train/up").symlink_to(tmp_path)
    assert [shard.path.name for shard in find_samples(tmp_path / "data", None)[0].shards] == ["a.hdf5"]


def test_a_compressed_shard_is_not_skipped(tmp_path):
    write(tmp_path, "a.tfrecord eval.tfrecord")
    (tmp_path / "b.tfrecord.gz").write_bytes(gzip.compress((tmp_path / "a.tfrecord").read_bytes()))
    with pytest.raises(InputError, match=r"b\.tfrecord\.gz is not an uncompressed"):
        find_samples(tmp_path, None)


@pytest.mark.parametrize("name", ["part_1.hdf5", "part-00001", "wiki.tf_record", "eval_10k", "eval/a.h5", "train-1"])
def test_a_git_lfs_pointer_is_reported_as_such(tmp_path, name):
    write(tmp_path, "part_0.hdf5 eval/b.h5")
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer"):
        find_samples(tmp_path, None)


def test_words_with_zero_weight_are_not_masked_words(tmp_path):
    write(tmp_path, "part_0.hdf5")
    with h5py.File(write_hdf5(tmp_path / "eval.hdf5", bert_rows(2, 0), fixed=True), "a") as file:
        file["masked_lm_weights"] = np.array([[1, 0, 0, 0, 0, 0], [0] * 6], "f4")
    assert [len(sample["masked"]) for sample in read_all(find_samples(tmp_path, None)[1])] == [1, 0]


@pytest.mark.parametrize("command", ["run", "prepare"])
@pytest.mark.parametrize("writer", [write_hdf5, lambda *given: write_hdf5(*given, fixed=True), write_tfrecord])
def test_an_evaluation_set_with_nothing_to_predict_is_rejected(tiny, train, tmp_path, command, writer):
    unmasked = dict.fromkeys(("masked_lm_positions", "masked_lm_ids"), np.array([], int))
    path = writer(tmp_path / "eval", [row | unmasked for row in bert_rows(3, 9)])
    train("bert", tiny["bert"] | {"EVALDIR": path}, command=command).assert_refused(path, "masked word")


@pytest.mark.parametrize("names", ["part_eval_10k.hdf5 eval_all.hdf5", "eval_10k eval_intermediate"])
@pytest.mark.parametrize("named", [False, True])
def test_the_file_that_the_evaluation_set_was_picked_from_is_not_evaluated(tmp_path, names, named):
    write(tmp_path, "hdf5/training/part_0.hdf5")
    write(folder := tmp_path / "hdf5/eval", names)
    (shard,) = find_samples(tmp_path, folder if named else None)[1].shards
    assert shard.path.name == names.split()[0]
