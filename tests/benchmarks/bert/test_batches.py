"""BERT's batches have few shapes, whose padding changes nothing, from single samples and from packed rows."""

from itertools import pairwise
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from mlperf_train.backends.cpu.kernels import CpuKernels
from mlperf_train.benchmarks.bert import weights
from mlperf_train.benchmarks.bert.benchmark import BertBenchmark, BertInputs
from mlperf_train.benchmarks.bert.data import find_samples
from mlperf_train.benchmarks.bert.model import Bert, BertShape
from mlperf_train.benchmarks.bert.packed import PackedShard
from mlperf_train.data.order import Batching, Shuffle, training_requests
from mlperf_train.data.split import Reader, Split
from tests.support.assets import POSITIONS, bert_rows, padded, stock_bert, write_hdf5, write_packed_hdf5
from tests.support.bert_assets import official_lengths, rows_of_two_on_average, sample_of
from tests.support.helpers import make_benchmark, make_stepper, read_all, relative_error, settings_of

each_layout = pytest.mark.parametrize(("whole_rows", "alignment"), [(False, 1), (False, 16), (True, 1), (True, 128)])
each_vendor = pytest.mark.parametrize("vendor", ["nvidia", "intel"])
ROWS = rows_of_two_on_average(42)


def fitted(benchmark, whole_rows, alignment):
    benchmark.adapt_to_kernels(SimpleNamespace(whole_rows=whole_rows, matmuls=SimpleNamespace(alignment=alignment)))
    return benchmark


def large(whole_rows=False, alignment=16):
    inputs = BertInputs(Split([]), Split([]), None, BertShape())
    return fitted(BertBenchmark(settings_of("bert", {}), inputs, 1), whole_rows, alignment)


def samples_of(lengths):
    """Return samples that are masked by the official rule."""
    samples = []
    for length in lengths:
        tokens, masked = np.full(length, length), np.arange(min(76, max(1, round(0.15 * length))))
        samples.append({"tokens": tokens, "segments": tokens * 0, "masked": masked, "labels": tokens[masked]})
    return [sample | {"next_sentence": 0} for sample in samples]


def shape_of(batch):
    return tuple((name, *tensor.shape) for name, tensor in batch.items() if name != "real")


def assert_keeps_the_kernels_contract(batch, whole_rows, alignment):
    boundaries, tokens = batch["boundaries"].tolist(), len(batch["tokens"])
    assert batch["boundaries"].dtype == torch.int32 and (boundaries[0], boundaries[-1]) == (0, tokens)
    assert all(0 <= end - start <= 512 for start, end in pairwise(boundaries))
    assert tokens % alignment == 0 and len(batch["masked"]) % alignment == 0
    assert not whole_rows or set(range(0, tokens + 1, 512)) <= set(boundaries)


def assert_matches_transformers(benchmark, batch, rows, counted):
    model, stock = make_stepper(benchmark).model, stock_bert()
    loss, expected = benchmark.loss(model, batch) / counted, stock(**padded(rows)).loss
    assert relative_error(loss, expected) < 1e-5
    (loss + expected).backward()
    for name, parameter in weights.hugging_face_parameters(model).items():
        if not name.endswith("key.bias"):  # Its true gradient is 0.
            assert relative_error(parameter.grad, stock.get_parameter(name).grad) < 5e-5, name


@pytest.fixture
def packed(tiny, tmp_path):
    def settings(vendor="nvidia", rows=ROWS):
        for part, some in enumerate((rows[:21], rows[21:])):
            write_packed_hdf5(tmp_path / f"packed_data/part_{part:05}", some, vendor)
            (tmp_path / f"packed_data/shard_list_{part:05}.lst").write_text("[]")
        return tiny["bert"] | {"DATADIR": tmp_path / "packed_data", "EVALDIR": tiny["bert"]["DATADIR"] / "eval"}

    return settings


@each_layout
def test_padding_changes_neither_loss_nor_gradient_nor_metric(tiny, whole_rows, alignment):
    benchmark = fitted(make_benchmark("bert", tiny["bert"] | {"DROPOUT": 0}), whole_rows, alignment)
    rows, batch = bert_rows(40, 0)[:9], benchmark.collate(read_all(benchmark.inputs.train)[:9], None)
    assert len(batch["tokens"]) > sum(len(row["input_ids"]) for row in rows) and (batch["labels"] == -100).any()
    assert_matches_transformers(benchmark, batch, rows, counted=9)
    model, guesses = make_stepper(benchmark).model.eval(), stock_bert()(**padded(rows)).prediction_logits.argmax(2)
    samples = read_all(benchmark.inputs.train)[:9]
    for sample, guess in zip(samples[::2], guesses[::2], strict=True):  # A random model is hardly ever right.
        sample["labels"] = guess[sample["masked"].tolist()].numpy()
    correct, counted = benchmark.evaluate(model, benchmark.collate(samples, None))
    right = [
        (guess.numpy()[each["masked"]] == each["labels"]).sum() for each, guess in zip(samples, guesses, strict=True)
    ]
    assert correct.tolist() == right and counted.tolist() == [len(row["masked_lm_ids"]) for row in rows]


@each_layout
@pytest.mark.parametrize("size", [1, 2, 16, 96])
def test_any_samples_get_a_warmed_up_shape_and_a_sequence_each(whole_rows, alignment, size):
    benchmark, rng = large(whole_rows, alignment), np.random.default_rng(size)
    warmed = list(benchmark.warm_up_batches(size, torch.Generator()))
    sizes = [len(batch["tokens"]) for batch in warmed]
    assert len(sizes) <= 8 and sizes == sorted(set(sizes), reverse=True) and sizes[0] == size * 512
    batches = [benchmark.synthetic_batch(size, torch.Generator())]
    for lengths in [
        *([n] * size for n in (1, 10, 257, 512)),
        *(rng.integers(1, top, size) for top in range(9, 514, 24)),
    ]:
        batches.append(batch := benchmark.collate(samples_of(lengths), None))
        spans = dict(pairwise(batch["boundaries"].unique().tolist()))
        for first, length in zip(batch["firsts"].tolist(), lengths, strict=True):
            assert spans[first] == first + length and (batch["tokens"][first : first + length] == length).all()
    for batch in warmed + batches:
        assert_keeps_the_kernels_contract(batch, whole_rows, alignment)
    assert set(map(shape_of, batches)) <= set(map(shape_of, warmed))


@pytest.mark.parametrize(("whole_rows", "most"), [(False, 0.04), (True, 0.07)])
def test_little_of_a_batch_with_the_official_lengths_is_padding(whole_rows, most):
    benchmark, lengths = large(whole_rows), official_lengths(np.random.default_rng(0), (40, 96))
    tokens = sum(len(benchmark.collate(samples_of(some), None)["tokens"]) for some in lengths)
    assert 0 < 1 - lengths.sum() / tokens < most
    synthetic = benchmark.synthetic_batch(96, torch.Generator().manual_seed(0))
    assert len(synthetic["tokens"]) == 96 * 256 or whole_rows
    assert 160 < synthetic["boundaries"].diff()[:96].float().std() < 200 or whole_rows


def test_denser_masks_than_the_official_ones_still_train(tiny, tmp_path):
    rows = bert_rows(4, 0)
    for row in rows:
        row["masked_lm_positions"] = row["masked_lm_ids"] = np.arange(1, len(row["input_ids"]))
    settings = tiny["bert"] | {"DROPOUT": 0, "EVALDIR": write_hdf5(tmp_path / "dense.hdf5", rows)}
    benchmark = fitted(make_benchmark("bert", settings), False, 1)
    assert_matches_transformers(benchmark, benchmark.collate(read_all(benchmark.inputs.evaluation), None), rows, 4)


@pytest.mark.parametrize("whole_rows", [False, True])
@pytest.mark.parametrize("rows_are_packed", [False, True])
def test_a_whole_run_makes_only_the_warm_ups_shapes(
    tiny, packed, train, on_marker, monkeypatch, whole_rows, rows_are_packed
):
    """Training and evaluation use one batch size, and the last evaluation batch is not full."""
    seen, warmed, forward = set(), set(), Bert.forward
    names = "tokens", "positions", "segments", "boundaries", "masked", "firsts", "labels"

    def watched(model, batch, *labels):
        seen.add((model.training, *(len(batch[name]) for name in names)))
        return forward(model, batch, *labels)

    monkeypatch.setattr(Bert, "forward", watched)
    monkeypatch.setattr(CpuKernels, "whole_rows", whole_rows)
    on_marker("run_start", lambda: (warmed.update(seen), seen.clear()))
    settings = packed() if rows_are_packed else tiny["bert"]
    result = train("bert", settings | {"BATCHSIZE": 12, "GRADIENT_STEPS": 2, "MAX_STEPS": 14, "EVAL_ITER_SAMPLES": 84})
    assert result.status == 1 and seen <= warmed and any(not training for training, *_ in seen)
    trained = [{tokens for training, tokens, *_ in shapes if training} for shapes in (seen, warmed)]
    assert trained == [{3 * POSITIONS}] * 2 if rows_are_packed else len(trained[0]) > 1


@each_vendor
def test_packed_rows_give_what_their_samples_give_apart(packed, vendor):
    rows = [*ROWS[:5], [], *ROWS[5:]]  # NVIDIA's packing can leave a row empty.
    assert {len(row) for row in rows[:12]} == {0, 1, 2, 3}
    benchmark = make_benchmark("bert", packed(vendor, rows) | {"DROPOUT": 0})
    batch = benchmark.collate(read_all(benchmark.training_split(0))[:24], None)
    assert len(batch["tokens"]) == 12 * POSITIONS
    assert_matches_transformers(benchmark, batch, [sample for row in rows[:12] for sample in row], counted=24)


@pytest.mark.parametrize("seed", range(4))
def test_each_micro_batch_takes_half_as_many_rows_and_each_epoch_every_row_once(packed, seed):
    split = make_benchmark("bert", packed()).training_split(0)
    shuffle, reader, taken = Shuffle(len(split), BertBenchmark.shuffle_run, seed), Reader(split), []
    for (request,) in training_requests(shuffle, Batching(6, 6, 6, 1), 0, len(ROWS)):
        rows = [entry["origin"] for entry in reader.read(request.indices) if entry["packed"]]
        assert len(rows) == 3
        taken += rows
    assert [len(set(epoch)) for epoch in np.split(np.array(taken), 3)] == [len(ROWS)] * 3


def test_a_row_counts_as_two_samples_and_is_read_on_the_clock(packed, train, on_marker, monkeypatch):
    settings, events = packed(rows=ROWS[:-2]), []
    monkeypatch.setattr(PackedShard, "open", lambda shard, read=PackedShard.open: events.append("read") or read(shard))
    on_marker("run_start", lambda: events.append("run_start"))
    log = train("bert", settings).log()
    assert events[:2] == ["run_start", "read"]
    assert (log.value("train_samples"), log.value("global_batch_size")) == (79, 8)
    assert log.value("samples_in_a_row") == 79 / 40
    assert log.records[-1].metadata["samples_count"] == 32
    assert train("bert", settings, command="prepare").status == 0


def test_single_samples_come_first_where_nvidias_tree_has_both_kinds(packed, tmp_path):
    packed()
    write_hdf5(tmp_path / "hdf5/eval_varlength/part_eval_10k.hdf5", bert_rows(4, 3))
    assert len(find_samples(tmp_path, None)[0]) == 2 * len(ROWS)
    write_hdf5(tmp_path / "hdf5/training/part_0.hdf5", bert_rows(3, 0))
    assert len(find_samples(tmp_path, None)[0]) == 3


@each_vendor
@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        (ROWS[1::3] * 5, {}, "hold 3.00 samples each"),
        (ROWS[::3] * 5, {}, "hold 1.00 samples each"),
        (ROWS, {"BATCHSIZE": 3}, "a micro-batch has 3"),
    ],
)
def test_rows_that_would_be_miscounted_are_read_as_single_samples(packed, capsys, vendor, rows, settings, words):
    benchmark = make_benchmark("bert", packed(vendor, rows) | settings)
    assert words in capsys.readouterr().err
    split, expected = benchmark.training_split(0), [sample["input_ids"].tolist() for row in rows for sample in row]
    assert [sample["tokens"].tolist() for sample in read_all(split)] == expected
    assert [Reader(split).read(np.array([n]))[0]["tokens"].tolist() for n in range(0, len(split), 7)] == expected[::7]


def test_samples_with_no_masked_word_add_to_no_mean(tiny, tmp_path):
    """One micro-batch has a few of them, and the other has nothing else."""
    rows, none = bert_rows(8, 0), np.array([], int)
    for row in rows[2:]:
        row["masked_lm_positions"] = row["masked_lm_ids"] = none
    settings = {"DROPOUT": 0, "GRADIENT_STEPS": 2, "EVALDIR": write_hdf5(tmp_path / "few.hdf5", rows)}
    benchmark = make_benchmark("bert", tiny["bert"] | settings)
    stepper, samples, stock = make_stepper(benchmark), read_all(benchmark.inputs.evaluation), stock_bert()
    batches, expected = (
        [benchmark.collate(some, None) for some in (samples[:4], samples[4:])],
        stock(**padded(rows[:2])),
    )
    expected.loss.backward()
    assert relative_error(stepper.step(batches, 0.0), expected.loss) < 1e-5
    assert relative_error(stepper.gradient_norm, torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)) < 1e-4
    counts = [benchmark.evaluate(stepper.model, batch)[1].tolist() for batch in batches]
    assert counts[0] + counts[1] == [len(row["masked_lm_ids"]) for row in rows]


@pytest.mark.parametrize(
    ("vendor", "name", "change", "words"),
    [
        ("nvidia", "packed_input_len", lambda row: row - 1, "input_ids"),
        ("nvidia", "packed_input_len", lambda row: -row, "damaged"),
        ("nvidia", "packed_masked_lm_len", lambda row: row + 1, "masked_lm_positions"),
        ("nvidia", "next_sentence_labels", lambda row: np.append(row, row), "next_sentence_labels"),
        ("nvidia", "masked_lm_positions", lambda row: row[::-1], "masked from"),
        ("nvidia", "input_ids", lambda row: row + 5000, "tokens from"),
        ("intel", "input_mask", lambda row: 2 * row, "input_mask"),
        ("intel", "masked_lm_positions", lambda row: row + POSITIONS, "in no sample"),
    ],
)
def test_a_damaged_row_is_named(packed, train, vendor, name, change, words):
    settings, row = packed(vendor), next(number for number, row in enumerate(ROWS) if len(row) == 2)
    with h5py.File(path := settings["DATADIR"] / "part_00000", "a") as file:
        file[name][row] = change(file[name][row])
    train("bert", settings, command="prepare").assert_refused(path, f"row {row}", words)


def test_packed_data_that_cannot_be_used_is_refused(packed, train, tmp_path):
    settings, path = packed(), tmp_path / "packed_data/part_00001"
    evaldir = write_packed_hdf5(tmp_path / "eval.hdf5", ROWS[:2])
    train("bert", settings | {"EVALDIR": evaldir}).assert_refused(evaldir, "single samples")
    write_packed_hdf5(path, [bert_rows(3, 0)])
    train("bert", settings).assert_refused(path, f"the model {POSITIONS} positions")
    write_packed_hdf5(path, [[sample_of(length, 0) for length in (5, 6, 7, 8)]])
    train("bert", settings, command="prepare").assert_refused(path, "row 0", "4 samples")
    with h5py.File(path, "a") as file:
        del file["packed_masked_lm_len"]
    train("bert", settings).assert_refused(path, "no dataset packed_masked_lm_len")
    path.write_bytes(path.read_bytes()[:900])
    train("bert", settings).assert_refused(path, "cannot read")
    write_hdf5(path, bert_rows(3, 0))
    train("bert", settings).assert_refused(path, "only one of")
    path.unlink()
    train("bert", settings).assert_refused(path, "missing")
