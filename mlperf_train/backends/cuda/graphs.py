"""Capture a whole optimizer step as one CUDA graph per batch shape, so that the host launches nothing else."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlperf_train.backends.base import Step


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batches: list[dict[str, Tensor]]
    results: list[Tensor]


class Replayer:
    """The first steps of each shape run eagerly, since compilation and autotuning cannot be captured.

    NCCL requires all ranks to replay graphs that they captured together. So on several ranks, a benchmark must give
    every training batch the same shape, or reject CUDA_GRAPHS.
    """

    def __init__(self, step: Step, eager_steps: int) -> None:
        self._step, self._eager_steps = step, eager_steps
        self._seen: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}
        self._rate = torch.zeros((), device="cuda")
        self._pool = torch.cuda.graph_pool_handle()  # No temporary outlives a step, so all graphs can share memory.

    def __call__(self, batches: list[dict[str, Tensor]], learning_rate: float) -> list[Tensor]:
        self._rate.fill_(learning_rate)
        shapes = tuple((name, tensor.shape) for batch in batches for name, tensor in sorted(batch.items()))
        self._seen[shapes] += 1
        if self._seen[shapes] <= self._eager_steps:
            return self._step(batches, self._rate)
        if shapes not in self._recordings:
            self._recordings[shapes] = self._record(batches)
        recording = self._recordings[shapes]
        for recorded, batch in zip(recording.batches, batches, strict=True):
            torch._foreach_copy_(list(recorded.values()), [batch[name] for name in recorded])
        recording.graph.replay()
        return [result.clone() for result in recording.results]

    def _record(self, batches: list[dict[str, Tensor]]) -> _Recording:
        graph, static = torch.cuda.CUDAGraph(), [{name: t.clone() for name, t in batch.items()} for batch in batches]
        # The loader's threads keep pinning memory during the capture, hence "thread_local".
        with torch.cuda.graph(graph, self._pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
            results = self._step(static, self._rate)
        return _Recording(graph, static, results)
