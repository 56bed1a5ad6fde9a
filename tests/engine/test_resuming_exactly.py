"""A resumed run has the losses, the evaluations and the final weights of an unbroken one."""

from functools import partial

import pytest

from tests.support import gaudi_processes, te_stand_in
from tests.support.graph_stand_in import record_on_the_cpu
from tests.support.helpers import FAMILIES, NO_DROPOUT
from tests.support.interruptions import STATEFUL, Interrupter

pytestmark = pytest.mark.slow

FSDP, OPTIMIZER = {"SHARDING": "fsdp"}, {"SHARDING": "optimizer"}
COLD = {"WARMUP_TRAIN_STEPS": 0}  # The optimizer then has no state to load into.


@pytest.fixture
def runs(tmp_path, train, monkeypatch):
    return Interrupter(tmp_path, train, monkeypatch)


@pytest.fixture(scope="module")
def models(tiny):
    changes = {"llama31": {"OVERWRITTEN_NUM_LAYERS": 2}, "resnet": {"BATCHSIZE": 8, "NUMEPOCHS": 1}}
    return {name: each | changes.get(name, {}) | {"WARMUP_TRAIN_STEPS": 1} for name, each in tiny.items()}


@pytest.fixture
def settings(models):
    return lambda name: {"SEED": 7} if name == STATEFUL else models[name]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_benchmark(runs, models, name):
    runs.assert_exact(name, models[name])


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({}, 3),
        ({"METHOD": "Odd"}, 2),
        ({"METHOD": "Adafactor", "GRADIENT_STEPS": 2}, 1),
        ({"METHOD": "Rprop"} | COLD, 4),
    ],
)
def test_a_users_benchmark_with_state_in_every_place(runs, changes, step):
    runs.assert_exact(STATEFUL, {"SEED": 7} | changes, step=step)


@pytest.mark.parametrize("step", [1, 3])
def test_a_throughput_run_within_and_between_its_first_two_blocks(runs, models, step):
    runs.assert_exact("bridgetower", models["bridgetower"] | {"BATCHSIZE": 3, "NUMEPOCHS": 1}, step=step)


@pytest.mark.parametrize(("name", "changes"), [("llama_lora", {}), ("llama31", OPTIMIZER | {"FP8_KEEP_TRANSPOSE": 1})])
def test_fp8(runs, aligned, name, changes):
    runs.assert_exact(name, aligned[name] | {"FP8": 1, "OVERWRITTEN_NUM_LAYERS": 1} | changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (STATEFUL, {}),
        ("llama_lora", {"SHARDING": "zero1", "PRECISION": "bf16"}),
        ("llama_lora", {"SHARDING": "zero3"}),
        ("llama_lora", {"TP": 2}),
        ("llama_lora", {"CP": 2}),
        ("llama31", {"PP": 2, "MBS": 1}),
        ("llama31", OPTIMIZER),
        ("bert", OPTIMIZER | {"BATCHSIZE": 4}),
    ],
    ids=lambda value: "user" if value == STATEFUL else str(value),
)
def test_every_stepper_on_two_ranks(runs, settings, name, changes):
    runs.assert_exact(name, settings(name) | changes, ranks=2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"SHARDING": "zero2"}, "has 2 rank(s)"), (FSDP | {"METHOD": "Odd"}, "'history' cannot be divided anew")],
    ids=["ZeRO", "state of another shape than its weight"],
)
def test_some_state_resumes_only_on_the_same_ranks(runs, train, changes, words):
    runs.assert_exact(STATEFUL, changes, ranks=2)
    alone = changes | {"CHECKPOINT_DIR": runs.left / "checkpoints", "BATCHSIZE": 16}
    result = train(STATEFUL, alone, logdir=runs.left / "logs")
    assert result.status == 2 and words in result.err, result.err


def test_a_captured_graph_computes_with_the_loaded_state(runs, models, tmp_path):
    before = partial(record_on_the_cpu, tmp_path)
    runs.assert_exact("llama31", models["llama31"] | OPTIMIZER | {"CUDA_GRAPHS": 1}, ranks=1, before=before)


@pytest.mark.parametrize("name", ["resnet", "bert", "llama_lora"])
def test_gaudis_optimizers(runs, models, name):
    gaudi = {"DEVICE": "hpu", "HPU_MODE": "lazy", "PRECISION": "fp32"}
    runs.assert_exact(name, models[name] | gaudi, ranks=1, before=gaudi_processes.install)


def act_like_blackwell():
    te_stand_in.act_like_a_gpu((10, 0), pytest.MonkeyPatch())


@pytest.mark.parametrize(
    "changes",
    [{"FP8": 1, "FP8_RECIPE": "delayed", "FP8_ATTENTION": 1}, {"FP4": 1, "FP4_STEPS": 1}],
    ids=["delayed scaling", "after the switch from FP4"],
)
def test_transformer_engine(runs, models, changes):
    te_stand_in.require_wheel()
    sizes = {"HIDDEN_SIZE": 128, "NUM_HEADS": 2, "NUM_KV_HEADS": 2, "FFN_SIZE": 128, "SEQ_LENGTH": 128}
    settings = (
        models["llama31"] | sizes | {"OVERWRITTEN_NUM_LAYERS": 1, "MINIBS": 1, "MBS": 1, "VAL_SAMPLES": 2} | changes
    )
    runs.assert_exact("llama31", settings, ranks=1, before=act_like_blackwell)


@pytest.mark.parametrize(
    ("name", "shared", "first", "later"),
    [
        (STATEFUL, FSDP | {"NOISE": 0}, (2, {"BATCHSIZE": 6}), [(3, {"BATCHSIZE": 4}), (0, {"BATCHSIZE": 12})]),
        ("resnet", {}, (2, {"BATCHSIZE": 4}), [(0, {"BATCHSIZE": 8, "GRADIENT_STEPS": 2})]),
        ("bert", OPTIMIZER, (0, {"BATCHSIZE": 8, "GRADIENT_STEPS": 2}), [(2, {"BATCHSIZE": 4} | COLD)]),
        ("llama31", {}, (2, {"TP": 2}), [(0, {})]),
        ("llama31", OPTIMIZER, (0, {}), [(2, {"PP": 2}), (2, {"MINIBS": 2})]),
        ("rgat", {"VAL_MBS": 7}, (2, {"BATCHSIZE": 4, "FEATURE_MEMORY": "device"}), [(0, {"GRADIENT_STEPS": 2})]),
    ],
    ids=["FSDP", "batch norm", "sharded LAMB", "TP", "sharded AdamW", "sampled neighbours"],
)
def test_another_number_of_ranks(runs, settings, name, shared, first, later):
    shared = settings(name) | NO_DROPOUT.get(name, {}) | shared
    whole = runs.unbroken(name, shared | first[1], ranks=first[0])
    for ranks, changes in later:
        runs.assert_alike(runs.resumed(name, shared | changes, ranks), whole, tolerance=2e-4)
