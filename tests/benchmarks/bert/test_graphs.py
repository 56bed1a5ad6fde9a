"""Ranks that replay CUDA graphs use the same capture in each step, as NCCL demands. A stand-in records on a CPU."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.backends.cuda import graphs
from mlperf_train.errors import InputError
from mlperf_train.mllog.run_log import RunLog
from mlperf_train.ops.kernels import Kernels
from tests.support.assets import write_hdf5, write_packed_hdf5
from tests.support.bert_assets import rows_of_two_on_average, sample_of
from tests.support.helpers import make_benchmark
from tests.support.ranks import run_ranks

ROWS = rows_of_two_on_average(18)
ROWS[3] = [sample_of(32, 0, masked_share=0.95)]  # Whichever rank draws it has far more words than the other.
STEPS = 5  # More than an epoch.


def record_on_the_cpu(folder):
    numbers, capturing, opening, write = count(), [], CpuBackend.__init__, RunLog.write

    def tell(event):
        with (folder / f"rank{os.environ['RANK']}").open("a") as file:
            file.write(f"{event}\n")

    class Graph:
        def replay(self):
            tell(f"replay{self.number}")
            torch._foreach_copy_(self.results, self.work())

    @contextmanager
    def capture(graph, *_, **__):
        graph.number = next(numbers)
        tell(f"capture{graph.number}")
        capturing.append(graph)
        yield
        capturing.clear()

    def recordable(step, *arguments):
        if not capturing:
            tell("plain")
            return step(*arguments)
        capturing[0].work, capturing[0].results = partial(step, *arguments), [torch.zeros(()), torch.zeros(())]
        return capturing[0].results

    def write_and_tell(log, key, *value, **metadata):
        write(log, key, *value, **metadata)
        if key == "run_start":
            tell(key)

    cuda = SimpleNamespace(CUDAGraph=Graph, graph=capture, graph_pool_handle=object, current_stream=object)
    graphs.torch = SimpleNamespace(
        cuda=cuda, zeros=lambda size, device: torch.zeros(size), _foreach_copy_=torch._foreach_copy_
    )
    CpuBackend.__init__ = lambda self, settings, at: opening(self, replace(settings, cuda_graphs=False), at)
    CpuBackend.capture_step = lambda _, step: graphs.Replayer(partial(recordable, step), eager_steps=1)
    RunLog.write = write_and_tell


@pytest.fixture
def on_two_ranks(tiny, train, tmp_path):
    def run(data):
        settings = tiny["bert"] | {"DATADIR": tmp_path / "data", "EVALDIR": tiny["bert"]["DATADIR"] / "eval"}
        settings |= {"BATCHSIZE": 4, "MAX_STEPS": STEPS, "EVAL_ITER_SAMPLES": 40, "PACKED_ROWS": 1}
        if data == "nvidia":
            write_packed_hdf5(tmp_path / "data/part_00000", ROWS)
        else:
            write_hdf5(tmp_path / "data/part_0.hdf5", [sample for row in ROWS for sample in row])
        if data == "prepared":
            assert train("bert", settings, command="prepare").status == 0
        before = partial(record_on_the_cpu, tmp_path)
        result = run_ranks(2, "bert", settings | {"CUDA_GRAPHS": 1}, tmp_path / "ranks", before=before)
        return result, [path.read_text().split() for path in sorted(tmp_path.glob("rank?")) if path.is_file()]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("data", ["prepared", "nvidia"])
def test_both_ranks_replay_one_capture_in_every_step(on_two_ranks, data):
    result, events = on_two_ranks(data)
    assert events == [["plain", "capture0", "replay0", "run_start", *["replay0"] * STEPS]] * 2, result.err
    assert result.log().first("run_stop").metadata["reason"] == "target missed"


@pytest.mark.slow
def test_without_prepare_no_rank_uses_a_graph_and_the_run_says_so(on_two_ranks):
    result, events = on_two_ranks("unpacked")
    assert events == [["run_start"]] * 2 and len(result.curve()) == 2, result.err
    assert result.err.count("without CUDA graphs") == 1 and "mlperf-train prepare bert" in result.err
    assert "export CUDA_GRAPHS=0" in (result.logdir / "config_0.sh").read_text()


def test_graphs_on_two_ranks_without_packed_rows_are_refused(tiny):
    benchmark = make_benchmark("bert", tiny["bert"] | {"CUDA_GRAPHS": 1}, replicas=2)
    with pytest.raises(InputError, match=r"on 2 devices needs packed rows.*PACKED_ROWS=1"):
        benchmark.adapt_to_kernels(Kernels())
