"""BERT against transformers, timm and TensorFlow, and the ways in which it could depart from the reference."""

import shutil
from itertools import islice

import numpy as np
import pytest
import timm.optim
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import BertForPreTraining

from mlperf_train.benchmarks.bert import weights
from mlperf_train.benchmarks.bert.benchmark import BertBenchmark
from mlperf_train.benchmarks.bert.data import find_samples
from mlperf_train.benchmarks.bert.model import BertShape
from tests.support.assets import VOCABULARY, bert_rows, padded, stock_bert, write_hdf5
from tests.support.helpers import TENSORFLOW, make_benchmark, make_stepper, read_all, relative_error, settings_of


def loaded(tiny, model):
    return weights.hugging_face_parameters(make_stepper(make_benchmark("bert", tiny["bert"] | {"MODEL": model})).model)


def assert_same_weights(found, stock):
    assert found.keys() == dict(stock.named_parameters()).keys()
    assert all(torch.equal(tensor, stock.get_parameter(name)) for name, tensor in found.items())


def test_outputs_loss_and_gradients_match_transformers(tiny):
    """transformers pads each sample and we concatenate them, so this also shows that no attention crosses samples."""
    benchmark, stock = make_benchmark("bert", tiny["bert"] | {"DROPOUT": 0}), stock_bert()
    with torch.no_grad():  # Tiny embeddings make LayerNorm's epsilon count.
        for name in ("word", "position", "token_type"):
            stock.get_parameter(f"bert.embeddings.{name}_embeddings.weight").mul_(0.01)
    model = make_stepper(benchmark).model
    ours = weights.hugging_face_parameters(model)
    for name, parameter in ours.items():
        parameter.data.copy_(stock.get_parameter(name))
    batch, theirs = benchmark.collate(read_all(benchmark.inputs.train)[:6], None), padded(bert_rows(40, 0)[:6])
    words, next_sentence = model(batch)
    words = words[batch["labels"] != -100]
    expected, loss = stock(**theirs), benchmark.loss(model, batch) / 6
    assert relative_error(words, expected.prediction_logits[theirs["labels"] != -100]) < 1e-6
    assert relative_error(next_sentence, expected.seq_relationship_logits) < 2e-6  # The erf GELU is 1e-4 away.
    assert relative_error(loss, expected.loss) < 1e-5
    (loss + expected.loss).backward()
    for name, parameter in ours.items():
        if not name.endswith("key.bias"):  # Its true gradient is 0.
            assert relative_error(parameter.grad, stock.get_parameter(name).grad) < 2e-5, name


def test_training_follows_transformers_with_timms_lamb(tiny):
    """This covers clipping, separate trust ratios for Q, K and V, and equal weights for micro-batches."""
    benchmark = make_benchmark("bert", tiny["bert"] | {"DROPOUT": 0, "GRADIENT_STEPS": 2})
    stepper, stock = make_stepper(benchmark), stock_bert()
    exempt = {name: "bias" in name or "LayerNorm" in name for name, _ in stock.named_parameters()}
    groups = [
        {"params": [stock.get_parameter(name) for name in exempt if exempt[name] == flag], "weight_decay": decay}
        for flag, decay in ((False, 0.01), (True, 0))
    ]
    optimizer = timm.optim.Lamb(groups, lr=0.02, eps=1e-6, max_grad_norm=None)
    samples, rows = read_all(benchmark.inputs.train), bert_rows(40, 0)
    for first in (0, 8, 16):
        parts = [slice(first, first + 4), slice(first + 4, first + 8)]
        stepper.step([benchmark.collate(samples[part], None) for part in parts], 0.02)
        (sum(stock(**padded(rows[part])).loss for part in parts) / 2).backward()
        assert torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0) > 1
        optimizer.step()
        optimizer.zero_grad()
    for name, parameter in weights.hugging_face_parameters(stepper.model).items():
        if not name.endswith("key.bias"):
            assert relative_error(parameter, stock.get_parameter(name)) < 1e-4, name


def test_full_size():
    sizes = [parameter.numel() for parameter in weights.skeleton(BertShape()).parameters()]
    assert (sum(sizes), len(sizes)) == (336_226_108, 398)


def test_accuracy_is_pooled_over_real_masked_positions_and_transformers_loads_the_result(tiny, train, tmp_path):
    rows = bert_rows(11, 2)
    evaldir = write_hdf5(tmp_path / "fixed.hdf5", rows, fixed=True)
    result = train("bert", tiny["bert"] | {"EVALDIR": evaldir, "SAVE_DIR": tmp_path / "saved", "BATCHSIZE": 4})
    stock, report = BertForPreTraining.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values()) and stock.config.hidden_act == "gelu_pytorch_tanh"
    batch = padded(rows)
    correct = stock(**batch).prediction_logits.argmax(2) == batch["labels"]
    assert 0 < result.curve()[-1] == pytest.approx(correct[batch["labels"] != -100].double().mean().item())


def test_dropout_is_off_in_evaluation_and_back_on_after_it(tiny):
    benchmark = make_benchmark("bert", tiny["bert"])
    stepper, logits = make_stepper(benchmark), []
    stepper.model.register_forward_hook(lambda _, __, output: logits.append(output[0]))
    batch = benchmark.collate(read_all(benchmark.inputs.train)[:8], None) | {"real": torch.ones(8, dtype=torch.bool)}
    stepper.evaluate(iter([batch, batch]))
    losses = [stepper.step([batch], learning_rate=0) for _ in range(2)]
    assert torch.equal(logits[0], logits[1]) and losses[0] != losses[1]


def test_the_stored_masks_are_used_in_every_format(tmp_path):
    rows = bert_rows(9, 0)
    for name, fixed in (("fixed", True), ("varlength", False)):
        write_hdf5(tmp_path / name / "part_0.hdf5", rows, fixed)
        write_hdf5(tmp_path / name / "part_eval_10k.hdf5", rows[:2], fixed)
        for sample, row in zip(read_all(find_samples(tmp_path / name, None)[0]), rows, strict=True):
            found = [
                np.array(sample[key]).tolist() for key in ("tokens", "segments", "masked", "labels", "next_sentence")
            ]
            assert found == [value.tolist() for value in row.values()]
    train, evaluation = find_samples(TENSORFLOW / "wikipedia", None)
    for number, sample in enumerate(read_all(train) + read_all(evaluation)):
        assert sample["tokens"].tolist() == [1, number % 40] + [7] * (3 + number % 12)
        assert sample["segments"].tolist() == [0] * 3 + [1] * (2 + number % 12)
        assert (sample["masked"].tolist(), sample["labels"].tolist()) == (
            [2, 3, 4][: 1 + number % 3],
            [11, 12, 13][: 1 + number % 3],
        )
        assert sample["next_sentence"] == number % 2
    assert (len(train), len(evaluation)) == (40, 5)
    assert [sample["tokens"][1] for sample in train.shards[0].open()(30, 35)] == [30, 31, 32, 33, 34]


def test_nvidias_tree_is_found(tmp_path):
    shuffled = tmp_path / "hdf5/training-4320/hdf5_4320_shards_varlength_shuffled"
    for shard in range(2):
        write_hdf5(shuffled / f"part_0000{shard}_of_00002.hdf", bert_rows(3, shard))
        (shuffled / f"part_0000{shard}_of_00002.lst").write_text("not data")
    write_hdf5(tmp_path / "hdf5/training/part-00000-of-00001.hdf5", bert_rows(1, 0), fixed=True)
    write_hdf5(tmp_path / "hdf5/eval_varlength/part_eval_10k.hdf5", bert_rows(4, 3))
    assert list(map(len, find_samples(tmp_path, None))) == [6, 4]


@pytest.mark.parametrize("zipped", [True, False])
def test_nvidias_checkpoint_loses_its_padded_vocabulary(tiny, tmp_path, zipped):
    state = stock_bert().state_dict()
    for name, tensor in state.items():
        if len(tensor) == VOCABULARY:
            state[name] = F.pad(tensor, (0, 0, 0, 5) if tensor.ndim == 2 else (0, 5))
    torch.save({"model": state}, tmp_path / "model.ckpt-1.pt", _use_new_zipfile_serialization=zipped)
    shutil.copy(tiny["bert"]["MODEL"] / "config.json", tmp_path / "bert_config.json")
    assert_same_weights(loaded(tiny, tmp_path / "model.ckpt-1.pt"), stock_bert())


def test_safetensors_with_gamma_and_beta(tiny, tmp_path):
    tensors = load_file(tiny["bert"]["MODEL"] / "model.safetensors")
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for name, t in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    shutil.copy(tiny["bert"]["MODEL"] / "config.json", tmp_path)
    assert_same_weights(loaded(tiny, tmp_path), stock_bert())


@pytest.mark.parametrize("name", ["", "model.ckpt-7", "model.ckpt-7.index"])
def test_tensorflows_checkpoint(tiny, name):
    found = loaded(tiny, TENSORFLOW / "checkpoint" / name)
    expected = np.load(TENSORFLOW / "checkpoint/expected.npz")
    assert len(expected) == len(found)
    renames = {"/": ".", "layer_": "layer.", "_embeddings": "_embeddings.weight", "output_bias": "bias", "beta": "bias"}
    renames |= dict.fromkeys(("kernel", "gamma", "output_weights"), "weight")
    for variable, value in expected.items():
        translated = variable
        for old, new in renames.items():
            translated = translated.replace(old, new)
        np.testing.assert_array_equal(found[translated].detach(), value.T if "kernel" in variable else value)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"MAX_STEPS": 100}, {0: 1, 25: 0.75, 100: 0}),
        (
            {"MAX_STEPS": 600, "WARMUP_STEPS": 287, "START_WARMUP_STEP": -76},
            {0: 76 / 287, 210: 286 / 287, 211: 389 / 600},
        ),
        ({"MAX_STEPS": 780, "WARMUP_STEPS": 170_200, "START_WARMUP_STEP": -200_000}, {0: 1, 390: 0.5}),
    ],
)
def test_schedule(settings, rates):
    benchmark = BertBenchmark(settings_of("bert", settings | {"LR": 1}), None, 1)
    assert {step: benchmark.learning_rate(step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    ("batch", "interval"), [(448, 150_000), (2048, 150_000), (3072, 175_000), (4608, 200_000), (8192, 225_000)]
)
def test_cadence(batch, interval):
    benchmark = BertBenchmark(settings_of("bert", {"BATCHSIZE": batch // 8}), None, 8)
    for number, step in enumerate(islice(benchmark.evaluation_steps(), 20), start=1):
        assert 0 <= step * batch - number * interval < batch
