"""Only tokens that are to be predicted enter LoRA's loss and metric."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from mlperf_train.errors import InputError
from tests.support.assets import ROW_LENGTH, llama_rows, row_losses, stock_llama, write_parquet
from tests.support.helpers import figures, make_benchmark, make_stepper, read_all
from tests.support.ranks import run_ranks

PLACES = np.arange(ROW_LENGTH)
TRAIN, HELD_OUT = llama_rows(3, 0, hide_prompts=True), llama_rows(3, 1, hide_prompts=True)


def with_unlabelled(rows, seed):
    """Five more rows. Two have a label on their first token, which nothing predicts."""
    tokens = llama_rows(5, seed)["input_ids"]
    more = {"input_ids": tokens, "labels": np.where(np.c_[[0, 1, 0, 1, 0]] > PLACES, tokens, -100)}
    return {name: np.concatenate([more[name], column]) for name, column in rows.items()}


def settings_for(tiny, folder, train=TRAIN, validation=HELD_OUT):
    write_parquet(folder / "train.parquet", train)
    write_parquet(folder / "validation.parquet", validation)
    return tiny["llama_lora"] | {"DATADIR": folder, "LORA_DROPOUT": 0, "MAX_STEPS": 2, "WARMUP_TRAIN_STEPS": 1}


def metric(settings):
    benchmark = make_benchmark("llama_lora", settings)
    batch = benchmark.collate(samples := read_all(benchmark.inputs.evaluation), None)
    return make_stepper(benchmark).evaluate(iter([batch | {"real": torch.ones(len(samples), dtype=torch.bool)}]))[
        "loss"
    ]


@pytest.fixture(scope="module")
def without_them(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    settings = settings_for(tiny, folder / "data") | {"MINIBS": 3, "MBS": 3, "VAL_CHECK_INTERVAL": 3}
    found = figures(run_ranks(1, "llama_lora", settings, folder / "run"))
    assert found[0] == pytest.approx(row_losses(stock_llama(), TRAIN).mean().item(), rel=1e-6)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "replicas", "layout"),
    [
        (2, 2, {}),
        (2, 2, {"SHARDING": "zero2"}),
        (2, 1, {"TP": 2}),
        (2, 1, {"PP": 2}),
        (4, 2, {"SHARDING": "fsdp", "CP": 2}),
    ],
)
def test_rows_without_labels_change_no_loss_gradient_or_metric(tiny, tmp_path, without_them, ranks, replicas, layout):
    """Each step takes the whole training set, and the replicas get unequally many of the labelled rows."""
    settings = settings_for(tiny, tmp_path / "data", with_unlabelled(TRAIN, 2), with_unlabelled(HELD_OUT, 3))
    result = run_ranks(ranks, "llama_lora", settings | layout | {"MINIBS": 8 // replicas}, tmp_path / "run")
    assert figures(result) == pytest.approx(without_them, abs=1e-4)


def test_a_step_with_nothing_to_predict_logs_no_loss(tiny, train, tmp_path):
    settings = settings_for(tiny, tmp_path / "data", with_unlabelled(TRAIN, 2))
    settings |= {"MINIBS": 1, "MBS": 1, "MAX_STEPS": 8, "VAL_CHECK_INTERVAL": 1, "LR": 1e-9}
    steps = [record.value for record in train("llama_lora", settings).log().all("tracked_stats")]
    logged = sorted(step["train_loss"] for step in steps if "train_loss" in step)
    assert len(steps) == 8 and logged == pytest.approx(sorted(row_losses(stock_llama(), TRAIN).tolist()), rel=1e-5)


def test_training_rows_are_not_counted_where_the_footers_show_no_mask(tiny):
    benchmark = make_benchmark("llama_lora", tiny["llama_lora"])
    assert "counted" not in benchmark.collate(read_all(benchmark.inputs.train), range(13))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("kind", [bool, np.int8])
def test_padding_that_the_attention_mask_hides_is_neither_seen_nor_predicted(tiny, tmp_path, left, kind):
    lengths, stock = np.c_[[ROW_LENGTH, 9, 2, 1, 0]], stock_llama()
    mask = (PLACES[::-1] if left else PLACES) < lengths
    tokens = np.where(mask, llama_rows(5, 4)["input_ids"], 5000)
    texts = [torch.tensor(row[kept])[None] for row, kept in zip(tokens[:3], mask, strict=False)]
    expected = np.mean([stock(input_ids=text, labels=text).loss.item() for text in texts])
    rows = {"input_ids": tokens, "labels": tokens, "attention_mask": mask.astype(kind)}
    assert metric(settings_for(tiny, tmp_path, validation=rows)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", ["loss_mask", "completion_mask", "assistant_masks"])
def test_a_mask_of_the_loss_is_applied(tiny, tmp_path, name):
    rows = HELD_OUT | {"labels": HELD_OUT["input_ids"], name: (HELD_OUT["labels"] != -100).astype(int)}
    expected = row_losses(stock_llama(), HELD_OUT).mean().item()
    assert metric(settings_for(tiny, tmp_path, validation=rows)) == pytest.approx(expected, rel=1e-6)


TOKENS = HELD_OUT["input_ids"]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"labels": np.where(PLACES == 0, TOKENS, -100)}, "no label after a row's first token"),
        ({"attention_mask": np.zeros_like(TOKENS)}, "no label after a row's first token"),
        ({"labels": np.roll(HELD_OUT["labels"], -1, axis=1)}, "must not be shifted"),
        ({"attention_mask": [PLACES != 7] * 3}, "hides tokens inside"),
        ({"attention_mask": [[1]] * 3}, "attention_mask of one length"),
        (dict.fromkeys(HELD_OUT, np.where(PLACES < 18, TOKENS, 2)), "padded with token 2"),
        (dict.fromkeys(HELD_OUT, np.where(PLACES > 5, TOKENS, 0)), "padded with token 0"),
    ],
)
def test_an_evaluation_set_that_measures_nothing_or_the_wrong_thing(tiny, train, tmp_path, columns, words):
    settings = settings_for(tiny, tmp_path / "data", validation=HELD_OUT | columns)
    train("llama_lora/mini", settings).assert_refused("validation.parquet", words)


def test_no_labels_in_a_file_without_statistics(tiny, tmp_path):
    settings, columns = settings_for(tiny, tmp_path), {"input_ids": list(TOKENS), "labels": [[-100] * ROW_LENGTH] * 3}
    pq.write_table(pa.table(columns), tmp_path / "validation.parquet", write_statistics=False)
    with pytest.raises(InputError, match="no label"):
        metric(settings)


def test_text_that_ends_in_equal_tokens_is_no_padding(tiny, tmp_path):
    tokens = llama_rows(2, 0, length=1024)["input_ids"]
    tokens[0, -12:] = 7
    rows = dict.fromkeys(HELD_OUT, tokens)
    found = read_all(make_benchmark("llama_lora", settings_for(tiny, tmp_path, rows, rows)).inputs.train)
    assert np.array_equal([sample["labels"] for sample in found], tokens)
