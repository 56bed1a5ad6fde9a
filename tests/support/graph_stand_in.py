"""A stand-in for CUDA graphs on a CPU rank. Like a graph, it replays a step on the tensors that it captured."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import torch

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.backends.cuda import graphs
from mlperf_train.mllog.run_log import RunLog


def record_on_the_cpu(folder):
    numbers, capturing, opening, write = count(), [], CpuBackend.__init__, RunLog.write

    def tell(event):
        with (folder / f"rank{os.environ['RANK']}").open("a") as file:
            file.write(f"{event}\n")

    class Graph:
        def replay(self):
            tell(f"replay{self.number}")
            results = self.work()  # Only a clipped gradient has a norm.
            torch._foreach_copy_(self.results[: len(results)], results)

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
    CpuBackend.min_warm_up_steps = 2
    RunLog.write = write_and_tell
