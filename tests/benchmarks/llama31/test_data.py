"""The samples that Megatron's token files yield, and the errors that such files can have."""

import shutil
import struct
from collections import Counter

import numpy as np
import pytest

from mlperf_train.benchmarks.llama31.data import blend
from mlperf_train.data.formats import megatron
from mlperf_train.data.formats.megatron import token_shard, write_tokens
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError
from tests.support.assets import ROW_LENGTH, random_documents, write_documents
from tests.support.helpers import make_benchmark, read_all
from tests.support.image_files import LFS_POINTER

OFFICIAL_VALIDATION = "c4-validation-91205-samples.en_text_document"


def rows(split):
    return np.stack([sample["tokens"] for sample in read_all(split)])


def cut(documents, length):
    stream = np.concatenate(documents)
    return np.stack([stream[first : first + length + 1] for first in range(0, len(stream) - length, length)])


@pytest.fixture
def own(tiny, tmp_path):
    return tiny["llama31"] | {"DATADIR": shutil.copytree(tiny["llama31"]["DATADIR"], tmp_path / "my tokens")}


@pytest.mark.parametrize(("kind", "first"), [("<u2", 40_000), ("<i4", 100_000)])
@pytest.mark.parametrize(("tokens", "count"), [(32, 3), (33, 4)])
def test_samples_overlap_by_one_token_and_run_across_documents(tmp_path, kind, first, tokens, count):
    documents = np.split(np.arange(tokens) + first, [3, 4, 25])
    found = rows(Split([token_shard(write_documents(tmp_path / "a.idx", documents, kind), 8)]))
    assert found.tolist() == [list(range(first + 8 * row, first + 8 * row + 9)) for row in range(count)]


@pytest.mark.parametrize("length", [2, 7, 300])
def test_shuffled_samples_are_those_of_the_shuffled_documents_joined(tmp_path, monkeypatch, length):
    """The data has empty documents, documents longer than a sample, and samples longer than an index group."""
    monkeypatch.setattr(megatron, "_GROUP", 4)
    monkeypatch.setattr(megatron, "_AT_ONCE", 16)
    lengths = np.random.default_rng(0).choice([0, 0, 0, 1, 5, 40], 255)
    documents = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
    shard = token_shard(write_documents(tmp_path / "a.idx", documents), length).shuffled(np.random.default_rng(1))
    order = shard.order.documents.tolist()
    assert order != sorted(order) == list(range(255))
    assert np.array_equal(rows(Split([shard])), cut([documents[number] for number in order], length))


def test_our_writer_produces_the_same_bytes(tmp_path):
    documents = [document.astype("<i4") for document in random_documents(9, 0)]
    write_tokens(tmp_path / "ours.en", documents)
    write_documents(tmp_path / "expected.idx", documents, "<i4")
    for suffix in ("idx", "bin"):
        assert (tmp_path / f"ours.en.{suffix}").read_bytes() == (tmp_path / f"expected.{suffix}").read_bytes()


@pytest.mark.parametrize(("name", "counts"), [("c4-train.en_{}_text_document", [76, 76]), ("train_{}", [76, 157])])
def test_only_the_official_files_are_balanced_and_the_seed_sets_the_order(tiny, tmp_path, name, counts):
    for n in (1, 2):
        documents = [document + 100 * n for document in random_documents(30 * n, n)]
        write_documents(tmp_path / f"{name.format(5 + n)}.idx", documents)
    write_documents(tmp_path / "val.idx", random_documents(9, 0))
    settings = tiny["llama31"] | {"DATADIR": tmp_path, "MODEL_SIZE": "405b", "SEQ_LENGTH": 8}
    inputs = make_benchmark("llama31", settings).inputs
    shards = [token_shard(path, 8) for path in sorted(tmp_path.glob("*train*.idx"))]
    first = rows(blend(shards, 1))
    assert Counter(first[:, 0] // 100) == dict(enumerate(counts, 1)) and len(inputs.train) == sum(counts)
    assert np.array_equal(first, rows(blend(inputs.training_shards, 1)))
    assert not np.array_equal(first, rows(blend(shards, 2)))


def test_evaluation_is_the_start_of_its_file_in_order(tiny):
    evaluation = make_benchmark("llama31", tiny["llama31"]).inputs.evaluation
    assert np.array_equal(rows(evaluation), cut(random_documents(20, 1), ROW_LENGTH)[:7])


def test_a_run_trains_on_documents_in_its_seeds_order(tiny, train, monkeypatch):
    benchmark, seen = make_benchmark("llama31", tiny["llama31"]), []
    collate = type(benchmark).collate

    def spy(self, samples, seeds):
        seen.extend(tuple(sample["tokens"]) for sample in samples if seeds)
        return collate(self, samples, seeds)

    monkeypatch.setattr(type(benchmark), "collate", spy)
    train("llama31", tiny["llama31"] | {"SEED": 3})
    assert len(set(seen)) == 16 and set(seen) <= set(map(tuple, rows(benchmark.training_split(3))))
    assert not set(seen) <= set(map(tuple, rows(benchmark.inputs.train)))


@pytest.mark.parametrize("workers", [0, 2])
def test_tokens_that_are_noise_until_run_start_give_the_same_run(tiny, own, train, on_marker, workers):
    expected, source = train("llama31", tiny["llama31"]).curve(), tiny["llama31"]["DATADIR"]
    for path in own["DATADIR"].glob("*.bin"):
        path.write_bytes(b"\xff" * path.stat().st_size)
    on_marker("run_start", lambda: [shutil.copy(path, own["DATADIR"]) for path in source.glob("*.bin")])
    assert train("llama31", own | {"NUM_WORKERS": workers}).curve() == expected


@pytest.mark.parametrize(("size", "groups"), [("8b", [6]), ("405b", [6, 7])])
def test_the_rules_files_are_picked_from_a_whole_download(tiny, tmp_path, size, groups):
    names = [f"c4-train.en_{group}_text_document" for group in range(8)]
    for seed, name in enumerate([*names, "c4-validation.en_text_document", OFFICIAL_VALIDATION]):
        write_documents(tmp_path / size / f"{name}.idx", random_documents(20, seed))
    inputs = make_benchmark("llama31", tiny["llama31"] | {"DATADIR": tmp_path, "MODEL_SIZE": size}).inputs
    found = [shard.path.stem for shard in inputs.train.shards + inputs.evaluation.shards]
    assert found == [*(names[group] for group in groups), OFFICIAL_VALIDATION]


def test_405b_needs_both_of_its_shards(own, train):
    write_documents(own["DATADIR"] / "c4-train.en_6_text_document.idx", random_documents(20, 0))
    train("llama31", own | {"MODEL_SIZE": "405b"}).assert_refused("c4-train.en_7_text_document.idx")


def overwrite(offset, content):
    return lambda old: old[:offset] + content + old[offset + len(content) :]


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("train.idx", lambda old: b"<html>Not found</html>" * 9, "not a Megatron index"),
        ("train.idx", lambda old: old[:20], "not a Megatron index"),
        ("train.idx", lambda old: old[:-8], "its header says"),
        ("train.idx", overwrite(9, b"\x02"), "version 2"),
        ("train.idx", overwrite(17, b"\x07"), "not an integer type"),
        ("train.idx", overwrite(17, b"\x04"), "damaged"),
        ("train.idx", overwrite(18, b"\xff" * 8), "its header says"),
        ("train.idx", overwrite(34, struct.pack("<i", -5)), "damaged"),
        ("train.idx", lambda old: old[:18] + bytes(16), "no documents"),
        ("train.bin", lambda old: old[:-2], "train.idx says"),
        ("validation.bin", lambda old: old + old, "validation.idx says"),
        ("train.idx", lambda old: LFS_POINTER.encode(), "Git LFS pointer"),
        ("validation.bin", lambda old: LFS_POINTER.encode(), "Git LFS pointer"),
        ("train.idx", None, "cannot read"),
        ("validation.bin", None, "cannot read"),
    ],
)
def test_a_damaged_or_missing_file_is_named_before_the_run(own, train, name, damage, words):
    path = own["DATADIR"] / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    train("llama31", own).assert_refused(path, words)


def test_a_folder_without_enough_data(own, train, tmp_path):
    (tmp_path / "empty").mkdir()
    train("llama31", own | {"DATADIR": ""}).assert_refused("DATADIR is not set", "Megatron")
    train("llama31", own | {"DATADIR": tmp_path / "empty"}).assert_refused("holds no *train*.idx")
    train("llama31", own | {"VAL_SAMPLES": 500}).assert_refused("validation.bin", "VAL_SAMPLES=500")
    train("llama31", own | {"SEQ_LENGTH": 8192}).assert_refused("train.bin", "needs 8,193")


def test_validation_files_contribute_by_size_and_a_short_file_is_reported(own, capsys):
    folder = own["DATADIR"]
    for name, samples in {"validation": 10, "more/VAL_books": 30, "train_note": 0}.items():
        write_documents(folder / f"{name}.idx", [np.arange(samples * ROW_LENGTH + 1) % 90])
    inputs = make_benchmark("llama31", own | {"VAL_SAMPLES": 8}).inputs
    assert {shard.path.stem: shard.count for shard in inputs.evaluation.shards} == {"validation": 2, "VAL_books": 6}
    assert [shard.path.stem for shard in inputs.train.shards] == ["train"]
    assert f"not used (one sample needs 25 tokens): {folder}/train_note.bin" in capsys.readouterr().err


def test_suffixes_in_capitals_and_weights_beside_the_data(own, capsys):
    expected = rows(make_benchmark("llama31", own).inputs.train)
    for path in list(own["DATADIR"].iterdir()):
        path.rename(path.with_name(path.name.upper()))
    (own["DATADIR"] / "model").mkdir()
    (own["DATADIR"] / "model/training_args.bin").touch()
    assert np.array_equal(rows(make_benchmark("llama31", own).inputs.train), expected)
    assert "training_args.bin" in capsys.readouterr().err


def test_the_other_sizes_download_is_never_taken(own, train, tmp_path):
    shutil.copytree(own["DATADIR"], tmp_path / "c4/405b")
    train("llama31", own | {"DATADIR": tmp_path / "c4"}).assert_refused("holds no *train*.idx")


def test_an_evaluation_set_from_a_smaller_tokenizer_is_rejected(own, train):
    write_documents(own["DATADIR"] / "train.idx", random_documents(40, 0), "<i4")
    assert len(make_benchmark("llama31", own).inputs.train) == 32
    train("llama31", own | {"VOCAB_SIZE": 128_256}).assert_refused("validation.bin holds uint16", "one tokenizer")


def test_prepare_finds_a_validation_document_at_another_place_in_training(own, train):
    document, *others = np.random.default_rng(9).integers(0, 90, (8, 41))
    write_documents(own["DATADIR"] / "validation.idx", [others[0], document, *others[1:]])
    assert train("llama31", own, command="prepare").status == 0
    write_documents(own["DATADIR"] / "train.idx", [np.arange(50), document, np.arange(60)])
    train("llama31", own, command="prepare").assert_refused("validation.bin, sample 1", "train.bin, sample 2")


def test_prepare_finds_a_token_beyond_the_vocabulary(own, train):
    write_documents(own["DATADIR"] / "train.idx", [np.arange(90), np.array([96]), np.arange(90)])
    train("llama31", own, command="prepare").assert_refused("train.bin, sample 3", "to 96", "tokenizer")


def test_a_file_that_shrinks_during_a_run_is_named(tmp_path):
    shard = token_shard(write_documents(tmp_path / "a.idx", random_documents(9, 0)), 8)
    shard.path.write_bytes(b"")
    with pytest.raises(InputError, match=r"a\.bin is shorter"):
        read_all(Split([shard]))
