"""Users' benchmarks train as they would in a plain torch loop, with every stepper."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

from mlperf_train.data.order import Shuffle
from tests.support.helpers import flags, make_benchmark, settings_of
from tests.support.interruptions import STATEFUL
from tests.support.own_benchmarks import OWN

SEED = {"SEED": 7}
HALVES = {"BATCHSIZE": 4}


def instance(name, **settings):
    parsed = settings_of(str(OWN / f"{name}.py"), settings)
    own = parsed.defined_by(parsed)
    own.last_step = parsed.max_steps
    return own, own.datasets()


@cache
def plain_loop(name, **settings):
    """Return the losses followed by the metrics, and the final weights."""
    own, (train, held_out) = instance(name, **settings)
    model, losses, metrics = own.model().float(), [], []
    modes = {module: module.training or name == "words" for module in model.modules()}
    is_default = name == "words"
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0) if is_default else own.build_optimizer(model)
    schedule = {
        "table": lambda step: 1 - step / 5,
        "pictures": lambda _: 1,
        "words": lambda step: min(1, step / 2 + 0.5),
    }
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule[name])

    def batch_of(samples):
        batch = own.stack(samples) if is_default else default_collate(samples)
        batch = batch if isinstance(batch, dict) else {"inputs": batch[0], "targets": batch[1]}
        return {key: each.float() if each.is_floating_point() else each for key, each in batch.items()}

    for indices in Shuffle(len(train), 1, SEED["SEED"]).at(np.arange(8 * own.last_step)).reshape(-1, 8).tolist():
        for module, mode in modes.items():
            module.training = mode
        loss = own.sample_losses(model, batch_of([train[index] for index in indices])).mean()
        loss.backward()
        if own.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), own.clip_norm)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        with torch.no_grad():
            found = own.sample_metrics(model.eval(), batch_of([held_out[index] for index in range(len(held_out))]))
        reduce = {
            "table": lambda x: x.median().log(),
            "pictures": torch.mean,
            "words": lambda x: x[0].sum() / x[1].sum(),
        }
        metrics.append(reduce[name](found).item())
    return losses + metrics, model.state_dict()


def assert_same(result, saved, name, curve, weights, tolerance=2e-4):
    assert result.status == 1 and "misses" in result.err and "Traceback" not in result.err, result.err
    assert result.curve() == pytest.approx(curve, rel=tolerance, abs=tolerance)
    model = instance(name)[0].model().float()
    model.load_state_dict(load_file(saved / "model.safetensors"), strict=True)
    # Accumulation counts each micro-batch, and a key's bias has no true gradient, so Adam follows the rounding.
    compared = [key for key in weights if not key.endswith(("num_batches_tracked", "key.bias"))]
    found, expected = ({key: state[key] for key in compared} for state in (model.state_dict(), weights))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("table", {"OPTIMIZER": each}) for each in ("SGD", "Adagrad", "NAdam")),
        pytest.param("pictures", {"AUGMENT": 0}, marks=pytest.mark.slow),
        pytest.param("words", {}, marks=pytest.mark.slow),
    ],
)
def test_one_rank_trains_as_a_plain_loop_does(name, settings, train, tmp_path):
    result = train(str(OWN / f"{name}.py"), settings | SEED | {"SAVE_DIR": tmp_path / "saved"})
    assert_same(result, tmp_path / "saved", name, *plain_loop(name, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sharding", "settings"),
    [
        ("table", "fsdp", {"OPTIMIZER": "Adagrad"}),
        ("table", "zero2", {"OPTIMIZER": "Adagrad"}),
        ("table", "zero3", {"OPTIMIZER": "NAdam"}),
        *(("words", sharding, {}) for sharding in ("none", "fsdp", "zero3")),
    ],
)
def test_two_ranks_train_as_a_plain_loop_does(name, sharding, settings, on_two_ranks, tmp_path):
    changes = settings | SEED | HALVES | {"SHARDING": sharding, "SAVE_DIR": tmp_path / "saved"}
    result = on_two_ranks(tmp_path / "run", "run", OWN / f"{name}.py", *flags(changes))
    assert_same(result, tmp_path / "saved", name, *plain_loop(name, **settings))


@pytest.mark.slow
def test_batch_norm_and_augmentation_in_bf16_agree_on_any_ranks_and_workers(train, on_two_ranks, tmp_path):
    file, shared = str(OWN / "pictures.py"), SEED | {"PRECISION": "bf16"}
    alone = train(file, shared | {"GRADIENT_STEPS": 2, "NUM_WORKERS": 2, "SAVE_DIR": tmp_path / "alone"})
    assert alone.curve()[0] != pytest.approx(plain_loop("pictures", AUGMENT=0)[0][0], rel=1e-3)
    weights = load_file(tmp_path / "alone/model.safetensors")
    for sharding in ("none", "fsdp", "zero3"):
        saved = tmp_path / f"saved-{sharding}"
        changes = shared | HALVES | {"SHARDING": sharding, "NUM_WORKERS": 0, "SAVE_DIR": saved}
        result = on_two_ranks(tmp_path / sharding, "run", file, *flags(changes))
        assert_same(result, saved, "pictures", alone.curve(), weights)


def test_the_warm_up_leaves_no_trace_and_the_saved_state_loads(train, tmp_path):
    states = []
    for steps in (0, 2):
        saved = tmp_path / str(steps)
        train(STATEFUL, SEED | {"METHOD": "Odd", "WARMUP_TRAIN_STEPS": steps, "SAVE_DIR": saved})
        states.append(load_file(saved / "model.safetensors") | torch.load(saved / "extra_state.pt"))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    settings = settings_of(STATEFUL, {})
    (model := settings.defined_by(settings).model()).load_state_dict(states[1], strict=True)
    assert model.calls == settings.max_steps


def test_the_stored_config_repeats_the_run_with_settings_of_each_type(train, tmp_path):
    own = {"OPTIMIZER": "NAdam", "HIDDEN_SIZE": 4, "SHIFT": -2.5, "SQUARED": "no", "NOTES": tmp_path / "it's here"}
    first = train(str(OWN / "table.py"), own)
    config = first.logdir / "config_0.sh"
    again = train(str(OWN / "table.py"), {}, "--config", config)
    assert first.curve() == again.curve() and config.read_text() == (again.logdir / "config_0.sh").read_text()
    logged = {"OPTIMIZER": "NAdam", "HIDDEN_SIZE": 4, "SHIFT": -2.5, "SQUARED": False}
    assert logged.items() <= first.log().value("settings").items() and not first.log().first("opt_name")


@pytest.mark.parametrize("target", [0, -0.9])
def test_a_run_stops_at_a_target_that_is_not_positive(target, train):
    metrics = plain_loop("table", OPTIMIZER="SGD")[0][5:]
    result = train(str(OWN / "table.py"), SEED | {"TARGET": target})
    reached = [value <= target for value in metrics]
    assert result.status == 0 and len(result.log().all("eval_accuracy")) == reached.index(True) + 1


def test_bench_counts_the_matmuls_and_times_the_loader(train):
    model = json.loads(train(str(OWN / "table.py"), {}, "--json", command="bench").out)
    # The frozen layer has no backward pass, and the next one none to its input.
    assert model["flops_per_sample"] == 2 * (5 * 6 + 2 * 6 * 6 + 3 * 6) and model["loss_is_finite"]
    options = "--json", "--part", "input", "--workers", "0,1", "--steps", 2
    loaders = json.loads(train(str(OWN / "table.py"), {}, *options, command="bench").out)
    assert [each["workers"] for each in loaders["loaders"]] == [0, 1] and loaders["model_samples_per_second"] > 0


@pytest.mark.slow
def test_bench_runs_on_two_ranks(on_two_ranks, tmp_path):
    result = on_two_ranks(tmp_path / "run", "bench", OWN / "table.py", "--json", "--set", "SHARDING=fsdp", "--steps", 2)
    assert result.status in (0, 1) and len(json.loads(result.out)["ranks"]) == 2, result.err


def test_plan_counts_the_memory_and_writes_a_config_that_trains(train, tmp_path):
    wide = {"HIDDEN_SIZE": 4096, "OPTIMIZER": "SGD", "DGXNGPU": 2}
    plain = json.loads(train(str(OWN / "table.py"), wide, "--json", "--require-inputs", command="plan").out)
    gib = round(4 * 4096**2 / 2**30, 2)
    assert [plain["memory_parts_gib"][part] for part in ("weights", "gradients", "optimizer")] == [gib] * 3
    options = "--json", "--nodes", 3, "--write", tmp_path / "three.sh"
    scaled = json.loads(train(str(OWN / "table.py"), {"SHIFT": 3}, *options, command="plan").out)
    assert scaled["global_batch_size"] == 24 and not scaled["findings"]
    assert f"BENCHMARK={OWN / 'table.py'}" in (tmp_path / "three.sh").read_text()
    result = train(str(OWN / "table.py"), {"DGXNNODES": 1}, "--config", tmp_path / "three.sh")
    assert result.log().value("settings")["SHIFT"] == 3


def test_prepare_reads_every_sample(train):
    found = json.loads(train(str(OWN / "table.py"), {}, "--json", command="prepare").out)
    assert (found["train_samples"], found["eval_samples"], found["datadir"]) == (30, 13, None)


def test_a_few_samples_in_memory_get_no_loader_worker():
    assert make_benchmark(str(OWN / "table.py"), {}).useful_workers == 0
