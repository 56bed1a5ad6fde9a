"""A job with a fast path first compares it with plain training, and stops if the two differ."""

import gc
import sys
import weakref
from functools import partial

import pytest
import torch

from mlperf_train.backends.cuda import graphs
from mlperf_train.backends.select import open_backend
from mlperf_train.commands import layout_check
from mlperf_train.commands.bench import command as bench
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.ops import fp8_head
from mlperf_train.ops.fp8 import TorchMatmul
from mlperf_train.parallel import row_shards
from mlperf_train.parallel.gradient_all_reduce import GradientAllReduce
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from tests.support import te_kernels
from tests.support.graph_stand_in import record_on_the_cpu
from tests.support.helpers import flags, make_benchmark
from tests.support.ranks import fork_ranks, run_ranks
from tests.support.te_stand_in import act_like_a_gpu

OPTIMIZER = {"SHARDING": "optimizer"}
KEPT_FP8 = {"FP8": 1, "FP8_KEEP_TRANSPOSE": 1}


def as_on_a_gpu(folder, sabotage):
    layout_check._DEVICES_NEEDING_THE_CHECK = ("cpu",)
    record_on_the_cpu(folder)
    if sabotage:
        sabotage()


@pytest.fixture
def job(aligned, tmp_path):
    def run(family, settings, sabotage=None):
        before = partial(as_on_a_gpu, tmp_path, sabotage)
        return run_ranks(2, family, aligned[family] | settings, tmp_path / "run", before=before)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama_lora", KEPT_FP8 | {"CP": 2, "CUDA_GRAPHS": 1}),
        ("llama31", OPTIMIZER | {"CUDA_GRAPHS": 1}),
        ("llama31", {"SHARDING": "fsdp", "CUDA_GRAPHS": 1}),
        ("llama31", {"TP": 2, "TP_COMM_OVERLAP": 1, "CUDA_GRAPHS": 1}),
        ("bert", {"GRADIENT_REDUCTION": "bf16"}),
        ("bert", OPTIMIZER),
    ],
)
def test_a_sound_job_passes_and_all_ranks_then_replay_one_graph(job, tmp_path, family, settings):
    result = job(family, settings)
    assert result.status == 1 and "with plain training" in result.err and "misses" in result.err, result.err
    first, second = ((tmp_path / f"rank{rank}").read_text().partition("run_start")[2].split() for rank in (0, 1))
    assert first == second == ["replay1"] * (4 if "CUDA_GRAPHS" in settings else 0)


def replay_stale_batches():
    graphs.torch._foreach_copy_ = lambda *_: None


def skip_the_reduction():
    row_shards.start_reduce_scatter = lambda whole, axis: (whole.chunk(axis.size)[axis.index], int)


def gather_only_once():
    start, filled = row_shards.start_gather, set()
    row_shards.start_gather = lambda whole, *rest: int if whole in filled else filled.add(whole) or start(whole, *rest)


def skip_the_all_reduce():
    GradientAllReduce._add = lambda *_: None


def forget_to_transpose():
    def reshape(matmul, values):
        matmul.transposed = values.reshape(values.shape[::-1]) if matmul.keeps_transpose else None

    TorchMatmul.update_transpose = reshape


def flush_small_gradients():
    fp8_head._GRADIENT_SCALE = 1.0


def swap_fp4_values():
    act_like_a_gpu((10, 0), pytest.MonkeyPatch())
    encode = te_kernels._encode_nvfp4

    def swapping(*arguments):
        values, scales = encode(*arguments)
        return values.flip(0), scales

    te_kernels._encode_nvfp4 = swapping


def fail_to_capture():
    def record(*_):
        try:
            raise torch.distributed.DistBackendError("NCCL cannot be captured")
        finally:
            raise RuntimeError("the capture was invalidated")

    graphs.Replayer._record = record


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "sabotage", "words"),
    [
        ("llama_lora", {"CP": 2, "CUDA_GRAPHS": 1, "FP8": 1}, replay_stale_batches, ("differs", "CUDA_GRAPHS=0")),
        ("llama31", OPTIMIZER | {"FP8": 1}, skip_the_reduction, ("differs", "SHARDING=fsdp")),
        ("llama31", OPTIMIZER, gather_only_once, ("differs", "SHARDING=fsdp")),
        ("bert", {"GRADIENT_REDUCTION": "bf16", "FP8": 1}, skip_the_all_reduce, ("differs", "GRADIENT_REDUCTION")),
        ("bert", OPTIMIZER | {"FP8": 1}, skip_the_reduction, ("differs", "SHARDING=none")),
        ("llama31", {"FP8": 1, "FP8_HEAD": 1}, flush_small_gradients, ("differs from fp32", "FP8_HEAD=0")),
        ("llama31", {"FP4": 1}, swap_fp4_values, ("differs from fp32", "FP4=0")),
        ("llama_lora", KEPT_FP8, forget_to_transpose, ("differs", "FP8_KEEP_TRANSPOSE=0")),
        ("llama_lora", {"CP": 2, "CUDA_GRAPHS": 1}, fail_to_capture, ("NCCL cannot be captured", "CUDA_GRAPHS=0")),
    ],
)
def test_a_broken_fast_path_stops_the_job_before_any_run(job, family, settings, sabotage, words):
    result = job(family, settings, sabotage)
    assert result.status == 2 and all(word in result.err for word in words) and "Traceback" not in result.err, (
        result.err
    )
    assert not result.logdir.exists()


@pytest.mark.slow
def test_the_shipped_bert_config_passes_with_its_packed_rows(tmp_path):
    settings = {"DEVICE": "cpu", "DGXNGPU": 2, "CUDA_GRAPHS": 1}
    result = fork_ranks(2, ["bench", "bert/DGXH100", *flags(settings)], tmp_path / "run", partial(only_check, tmp_path))
    assert (
        result.status == 0
        and "compare CUDA_GRAPHS, SHARDING" in result.err
        and "replay0" in (tmp_path / "rank1").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama31/GB200x8_8b", "llama_lora/GB200x8"])
def test_a_shipped_fp4_config_passes(tmp_path, name):
    settings = {"DEVICE": "cpu", "DGXNNODES": 1, "DGXNGPU": 2, "FP4": 1, "OVERWRITTEN_NUM_LAYERS": 1}
    result = fork_ranks(2, ["bench", name, *flags(settings)], tmp_path / "run", partial(only_check, tmp_path, True))
    assert result.status == 0 and "compare FP4, FP8_" in result.err, result.err


def only_check(folder, on_blackwell=False):
    as_on_a_gpu(folder, None)
    if on_blackwell:
        act_like_a_gpu((10, 0), pytest.MonkeyPatch())
    bench.memory_shortage = lambda *_: None
    bench.default_steps = lambda _: sys.exit(0)


@pytest.mark.slow
def test_the_check_can_be_skipped(job):
    result = job("llama31", OPTIMIZER | {"CHECK_FAST_PATHS": 0}, skip_the_reduction)
    assert result.status == 1 and "with plain training" not in result.err, result.err


def test_a_sharded_optimizer_frees_its_model_for_the_next_run(tiny):
    benchmark = make_benchmark("llama31", tiny["llama31"] | OPTIMIZER)
    backend = open_backend(benchmark.settings, Placement())
    stepper = build_stepper(benchmark, backend, World(), Mesh(benchmark.settings.layout(1)))
    stepper.step([benchmark.synthetic_batch(2, torch.Generator())], 0.1)
    held = [*stepper.stages[0].parameters(), *stepper.optimizer.param_groups[0]["params"]]
    weak = [weakref.ref(tensor) for tensor in held]
    del stepper, held
    gc.collect()
    assert not any(reference() is not None for reference in weak)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama31", OPTIMIZER | {"CUDA_GRAPHS": 1, "FP8_HEAD": 1}), ("llama_lora", {}), ("bert", OPTIMIZER)],
)
def test_the_compiled_fast_paths_pass_on_a_gpu(aligned, train, family, settings):
    result = train(family, aligned[family] | KEPT_FP8 | settings | {"DEVICE": "cuda"})
    assert result.status == 1 and "with plain training" in result.err and "misses" in result.err, result.err
