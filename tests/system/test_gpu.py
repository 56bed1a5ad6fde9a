"""The CUDA path, in bf16 or FP8 and compiled, against the CPU path in fp32."""

import gc
import os
import sys

import pytest
import torch

from mlperf_train.backends.cuda.kernels import CudaKernels
from mlperf_train.backends.select import open_backend
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from tests.support.assets import write_hdf5
from tests.support.bert_assets import rows_of_two_on_average
from tests.support.helpers import (
    FAMILIES,
    FP8_FAMILIES,
    NO_DROPOUT,
    flags,
    make_benchmark,
    make_stepper,
    read_all,
    relative_error,
    run_process,
)

pytestmark = pytest.mark.gpu
CUDA = {"DEVICE": "cuda"}
FP8 = {"FP8": 1, "FP8_ACT": 1}
GRAPHS = {"CUDA_GRAPHS": 1}


def loss_and_gradient(family, settings):
    benchmark = make_benchmark(family, settings)
    torch.manual_seed(0)
    stepper = make_stepper(benchmark)
    for name, parameter in stepper.model.named_parameters():
        if name.endswith("lora_b"):  # A zero B would hide A's gradient.
            parameter.data.copy_(torch.randn(parameter.shape) * 0.05)
    gradients = []
    stepper.optimizer.register_step_pre_hook(
        lambda *_: gradients.extend(p.grad.flatten().clone() for p in stepper.model.parameters() if p.requires_grad)
    )
    samples = read_all(benchmark.inputs.train)[::2][: benchmark.batching.micro]
    torch.manual_seed(1)
    if family == "rgat":  # Its device stage, and not `collate`, makes most of a batch.
        return stepper.step([benchmark.synthetic_batch(8, torch.Generator())], 0.0), torch.cat(gradients)
    return stepper.step([benchmark.collate(samples, None)], 0.0), torch.cat(gradients)


# A randomly initialised ResNet amplifies rounding in its gradient, under any library.
@pytest.mark.parametrize(
    ("family", "precision", "tolerance"),
    [("resnet", {}, 0.3), ("bert", {}, 0.03), ("llama_lora", {}, 0.05), ("llama31", {}, 0.05), ("bridgetower", {}, 0.1)]
    + [("retinanet", {}, 0.3), ("dlrm", {}, 0.3), ("stable_diffusion", {}, 0.1)]
    + [(family, FP8, 0.3) for family in FP8_FAMILIES],
)
def test_loss_and_gradient_match_the_cpu(aligned, family, precision, tolerance):
    settings = (
        aligned[family] | NO_DROPOUT[family] | ({"IMAGE_SIZE": 96, "RESNET_WIDTH": 16} if family == "resnet" else {})
    )
    expected, found = loss_and_gradient(family, settings), loss_and_gradient(family, settings | CUDA | precision)
    assert relative_error(found[0], expected[0]) < 0.01
    assert relative_error(found[1], expected[1]) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_in_fp32_is_the_cpus(aligned, family):
    settings = aligned[family] | NO_DROPOUT[family] | {"PRECISION": "fp32"}
    expected, found = loss_and_gradient(family, settings), loss_and_gradient(family, settings | CUDA)
    assert relative_error(found[0], expected[0]) < 1e-4
    assert relative_error(found[1], expected[1]) < (0.02 if family == "resnet" else 1e-3)


def test_recomputation_repeats_the_dropout_mask(aligned):
    settings = aligned["llama_lora"] | CUDA | {"LORA_DROPOUT": 0.5}
    kept, recomputed = (loss_and_gradient("llama_lora", settings | {"RECOMPUTE": flag})[1] for flag in (0, 1))
    assert relative_error(recomputed, kept) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_compiles_or_waits_for_the_device_in_a_timed_step(aligned, train, on_marker, monkeypatch, family):
    step = DataParallelStepper.step

    def step_that_may_not_wait(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def forbid():
        torch.compiler.set_stance("fail_on_recompile")
        monkeypatch.setattr(DataParallelStepper, "step", step_that_may_not_wait)

    on_marker("run_start", forbid)
    accumulation = {} if "llama" in family else {"GRADIENT_STEPS": 2}
    try:
        result = train(family, aligned[family] | CUDA | accumulation | {"NUM_WORKERS": 2})
    finally:
        torch.compiler.set_stance("default")
    assert result.log().first("run_stop").metadata.get("reason", "target missed") == "target missed", result.err
    assert result.log().value("lowest_numerical_precision_in_linear") == "bfloat16"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replayed_run_follows_a_plain_one(aligned, train, on_marker, monkeypatch, family):
    settings = aligned[family] | NO_DROPOUT[family] | CUDA | (FP8 if family in FP8_FAMILIES else {"COMPILE": 0})
    plain, replays, replay = train(family, settings), [], torch.cuda.CUDAGraph.replay

    def count_from_now_on():
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
        monkeypatch.delattr(torch.cuda, "graph")

    on_marker("run_start", count_from_now_on)
    replayed = train(family, settings | GRAPHS)
    assert replayed.curve() == pytest.approx(plain.curve(), abs=0.03), replayed.err
    assert len(replays) == replayed.log().all("tracked_stats")[-1].metadata["step"]


def test_packed_rows_in_fp8_replay_one_graph_and_follow_the_cpu(aligned, train, on_marker, monkeypatch, tmp_path):
    write_hdf5(tmp_path / "data/train/part_0.hdf5", [sample for row in rows_of_two_on_average(90) for sample in row])
    settings = aligned["bert"] | NO_DROPOUT["bert"] | {"PACKED_ROWS": 1, "GRADIENT_STEPS": 2, "LR": 0.01}
    settings |= {"DATADIR": tmp_path / "data", "EVALDIR": aligned["bert"]["DATADIR"] / "eval"}
    assert train("bert", settings, command="prepare").status == 0
    on_cpu, replays, replay = train("bert", settings), [], torch.cuda.CUDAGraph.replay

    def count_from_now_on():
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
        monkeypatch.delattr(torch.cuda, "graph")

    on_marker("run_start", count_from_now_on)
    replayed = train("bert", settings | CUDA | GRAPHS | {"FP8": 1})
    assert replayed.log().value("samples_in_a_row") == 2, replayed.err
    assert replayed.log().value("lowest_numerical_precision_in_linear") == "fp8"
    assert replayed.curve()[:2] == pytest.approx(on_cpu.curve()[:2], rel=0.03)
    assert len(replays) == settings["MAX_STEPS"] and len(set(replays)) == 1


@pytest.mark.parametrize(("family", "settings"), [("bert", {}), ("llama_lora", {"RECOMPUTE": 1})])
def test_each_replay_draws_new_dropout(aligned, family, settings):
    benchmark = make_benchmark(family, aligned[family] | CUDA | GRAPHS | settings)
    stepper, batch = make_stepper(benchmark), benchmark.synthetic_batch(benchmark.batching.micro, torch.Generator())
    norms = set()
    for _ in range(5):
        stepper.step([batch], 0.0)
        norms.add(stepper.gradient_norm.item())
    assert len(norms) == 5 and max(norms) - min(norms) > 1e-3 * max(norms)


def test_data_parallelism_on_nccl_can_be_recorded(aligned, monkeypatch):
    """One rank acts as one of two, so that the graph includes DDP and its collectives."""
    settings = aligned["bert"] | NO_DROPOUT["bert"] | CUDA | {"COMPILE": 0}
    monkeypatch.setattr(World, "barrier", lambda _: None)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        curves = []
        for graphs in ({}, GRAPHS):
            benchmark, world = make_benchmark("bert", settings | graphs), World(Placement(size=2))
            stepper = DataParallelStepper(benchmark, open_backend(benchmark.settings, world.placement), world)
            batch = benchmark.synthetic_batch(benchmark.batching.micro, torch.Generator().manual_seed(0))
            curves.append([stepper.step([batch], 1e-2).item() for _ in range(16)])
        assert stepper._replayed_step._recordings and curves[1][-1] < curves[1][-3]
        assert curves[1] == pytest.approx(curves[0], abs=0.05)
    finally:
        stepper = None  # NCCL waits for the graphs that use it.
        gc.collect()
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("uses_triton", [False, True])
def test_packed_attention_keeps_sequences_apart_and_drops_out(uses_triton):
    kernels = CudaKernels(uses_triton=uses_triton)
    boundaries = torch.tensor([0, 5, 130, 130, 131, 400], dtype=torch.int32)
    qkv = torch.randn(400, 3, 4, 64).bfloat16()
    expected = Kernels().packed_attention(qkv.float(), boundaries, 400, 0.0)
    qkv, boundaries = qkv.cuda(), boundaries.cuda()
    assert relative_error(kernels.packed_attention(qkv, boundaries, 512, 0.0), expected) < 0.01
    draws = torch.stack([kernels.packed_attention(qkv, boundaries, 512, 0.1).float() for _ in range(400)])
    assert relative_error(draws[0], expected) > 0.1
    assert relative_error(draws.mean(0), expected) < 0.03


def test_resnet_mini_reaches_its_target_run_after_run(train):
    result = train("resnet/mini", CUDA | {"SEED": 1}, "--runs", 3)
    assert result.status == 0 and "time to train" in result.out, result.err


def test_llama31_mini_reaches_its_target_in_fp8(train):
    result = train("llama31/mini", CUDA | FP8 | GRAPHS | {"SEED": 1}, "--runs", 1)
    assert result.status == 0 and result.log().value("lowest_numerical_precision_in_linear") == "fp8", result.err


def test_too_large_a_batch_is_refused_before_the_clock(aligned, train):
    settings = aligned["resnet"] | CUDA | {"IMAGE_SIZE": 1024, "BATCHSIZE": 128, "COMPILE": 0}
    torch.cuda.set_per_process_memory_fraction(0.02)
    try:
        train("resnet", settings).assert_refused("out of memory", "BATCHSIZE")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


# With one GPU, two ranks share it through gloo, since NCCL refuses that. With two, this is the real path.
SHARING_ONE_GPU = """
import sys
from dataclasses import replace
from mlperf_train.backends.cuda.backend import CudaBackend
from mlperf_train.cli import main
claim = CudaBackend.__init__
CudaBackend.collectives = "gloo"
CudaBackend.__init__ = lambda self, settings, at: claim(self, settings, replace(at, local_rank=0, local_size=1))
if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.mark.parametrize(("family", "batch"), [("bert", "BATCHSIZE"), ("llama_lora", "MINIBS")])
def test_two_ranks_follow_one(aligned, train, tmp_path, family, batch):
    settings = aligned[family] | NO_DROPOUT[family] | CUDA
    one = train(family, settings | ({"GRADIENT_STEPS": 2} if family == "bert" else {}))
    (tmp_path / "sharing.py").write_text(SHARING_ONE_GPU)
    program = ["-m", "mlperf_train"] if torch.cuda.device_count() > 1 else [os.fspath(tmp_path / "sharing.py")]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = [family, *flags(settings | {batch: settings[batch] // 2})]
    two = run_process(arguments, tmp_path / "two", [*torchrun, "--local-addr=127.0.0.1", *program])
    assert two.curve() == pytest.approx(one.curve(), abs=0.05), two.err
