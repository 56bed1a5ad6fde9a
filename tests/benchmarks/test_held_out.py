"""No evaluation sample is a training sample, in any benchmark."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from mlperf_train.benchmarks.resnet.benchmark import ResNetBenchmark
from mlperf_train.commands.prepare import prepare
from mlperf_train.data.overlap import has_official_counts
from mlperf_train.data.split import Shard, Split
from mlperf_train.data.verify import verify
from mlperf_train.errors import InputError
from tests.support.assets import (
    bert_rows,
    cartoon_rows,
    llama_rows,
    write_cartoons,
    write_hdf5,
    write_images,
    write_parquet,
)
from tests.support.helpers import TENSORFLOW, make_benchmark, read_all, settings_of


@pytest.mark.parametrize(("link", "needs_reading"), [(Path.symlink_to, False), (Path.hardlink_to, False), (None, True)])
def test_a_link_is_rejected_at_once_and_a_copy_by_verification(tiny, tmp_path, link, needs_reading):
    write_images(tmp_path, {"train": 2, "val": 20})
    original, duplicate = tmp_path / "train/cat/001.png", tmp_path / "val/dog/duplicate.png"
    link(duplicate, original) if link else shutil.copy(original, duplicate)
    with pytest.raises(InputError, match=f"{duplicate} (is|repeats) {original}"):
        prepare(settings_of("resnet", tiny["resnet"] | {"DATADIR": tmp_path}), 1, thorough=needs_reading)


def bert_with_a_repeat(folder):
    repeat = max(bert_rows(40, 0), key=lambda row: len(row["input_ids"]))
    return write_hdf5(folder / "eval/part_eval.hdf5", [*bert_rows(2, 9), repeat], fixed=True)


def bert_with_other_masks(folder):
    repeat = max(bert_rows(40, 0), key=lambda row: len(row["input_ids"]))
    text = repeat["input_ids"].copy()
    text[repeat["masked_lm_positions"]] = repeat["masked_lm_ids"]
    repeat |= {"masked_lm_positions": [1, 2], "masked_lm_ids": text[1:3], "input_ids": [text[0], 5, 5, *text[3:]]}
    return write_hdf5(folder / "eval/part_eval.hdf5", [*bert_rows(2, 9), repeat], fixed=True)


def llama_with_a_repeat(folder):
    rows = {name: [*llama_rows(2, 9)[name], column[3]] for name, column in llama_rows(13, 0).items()}
    return write_parquet(folder / "validation-00000-of-00001.parquet", rows)


def cartoons_with_a_repeat(folder):
    repeat = cartoon_rows(13, 0)[3] | {"image_description": "another text"}
    write_cartoons(path := folder / "matching/validation-00000-of-00001.parquet", [*cartoon_rows(2, 9), repeat])
    return path


@pytest.mark.parametrize(
    ("family", "add_repeat"),
    [
        ("bert", bert_with_a_repeat),
        ("bert", bert_with_other_masks),
        ("llama_lora", llama_with_a_repeat),
        ("bridgetower", cartoons_with_a_repeat),
    ],
)
def test_one_training_sample_among_the_evaluation_rows_is_named(tiny, train, tmp_path, family, add_repeat):
    path = add_repeat(folder := shutil.copytree(tiny[family]["DATADIR"], tmp_path / "data"))
    train(family, tiny[family] | {"DATADIR": folder}, command="prepare").assert_refused("1 of the 3", path)


@dataclass(frozen=True, eq=False)
class Texts(Shard):
    rows: list

    def open(self):
        return lambda start, stop: [{"tokens": row} for row in self.rows[start:stop]]

    def contents(self, sample):
        return [sample["tokens"]]


@pytest.mark.parametrize(
    ("length", "repeats", "published", "passes"),
    [(40, 1, False, False), (40, 2, True, True), (40, 6, True, False), (5, 2, False, True), (5, 6, False, False)],
)
def test_a_few_repeats_pass_in_published_data_and_in_short_texts(tmp_path, length, repeats, published, passes):
    rows, splits = list(np.random.default_rng(0).integers(1000, size=(200, length))), []
    for name, own in {"train": rows[: 100 + repeats], "val": rows[100:]}.items():
        (tmp_path / name).write_text(name)
        splits.append(Split([Texts(tmp_path / name, len(own), own)]))
    if passes:
        assert verify(*splits, lambda *_: {}, "", published).verified
    else:
        with pytest.raises(InputError, match=f"{repeats} of the 100"):
            verify(*splits, lambda *_: {}, "", published)


def test_official_data_is_recognised_by_both_its_counts():
    traits = ResNetBenchmark.official_traits
    assert has_official_counts(range(1_281_167), range(50_000), traits)
    assert not has_official_counts(range(1_331_167), range(50_000), traits)


def test_our_own_hold_out_keeps_the_copies_of_an_image_together(tiny, tmp_path):
    for path in list(write_images(tmp_path, {".": 10}).glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    inputs = make_benchmark("resnet", tiny["resnet"] | {"DATADIR": tmp_path}).inputs
    trained, held_out = ([sample["image"] for sample in read_all(split)] for split in (inputs.train, inputs.evaluation))
    assert (len(trained), len(held_out), {*trained} & {*held_out}) == (48, 12, set())


def test_evaluation_records_of_one_class_are_rejected(tiny):
    benchmark = make_benchmark("resnet", tiny["resnet"] | {"DATADIR": TENSORFLOW / "imagenet"})
    benchmark.verify_evaluation()
    first_record = Split([replace(benchmark.inputs.evaluation.shards[0], count=1)])
    with pytest.raises(InputError, match="has one class"):
        benchmark.variant(evaluation=first_record).verify_evaluation()
