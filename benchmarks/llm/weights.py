"""Build a Llama, or one rank's part of it, with starting weights that do not depend on the layout."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from mlperf_train.benchmarks.llm.checkpoint import has_fused_qkv
from mlperf_train.benchmarks.llm.model import WHOLE, Linear, Llama, LlamaShape
from mlperf_train.benchmarks.llm.slices import model_slices, module_slices
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.model_shard import Axis, ModelShard
from mlperf_train.weights.checkpoint import Checkpoint, Part
from mlperf_train.weights.slices import ParameterSlices, whole_shapes

_DEVIATION = 0.02
_ROWS_PER_DRAW = 128  # Each block of rows has its own seed, so a rank draws little more than its shard.


@dataclass(frozen=True)
class Adapters:
    rank: int
    alpha: float
    dropout: float


@dataclass(frozen=True)
class LlamaSpec:
    shape: LlamaShape
    length: int
    recompute: bool
    checkpoint: Checkpoint | None = None  # Without one, the weights are random.
    adapters: Adapters | None = None  # With adapters, all other weights are frozen.
    fp8_activations: bool = False

    def splits_words(self, tp: int) -> bool:
        """Whether TP splits the embedding and the head. Frozen ones have no gradient to send, so they stay whole."""
        return tp > 1 and not self.adapters and self.shape.vocabulary % tp == 0

    def skeleton(
        self, kernels: Kernels, dtype: torch.dtype, shard: ModelShard = WHOLE, layers: range | None = None
    ) -> Llama:
        """Build the model on the meta device. Frozen weights have `dtype`, and trained ones are fp32."""
        splits_words = self.splits_words(shard.tp.size)
        with torch.device("meta"):
            model = Llama(self.shape, kernels, self.recompute, shard, layers, self.fp8_activations, splits_words)
        model.activation_dtype = dtype
        if self.adapters:
            model.to(dtype).add_adapters(self.adapters.rank, self.adapters.alpha, self.adapters.dropout)
        return model

    def whole(self) -> list[ParameterSlices]:
        """Return the parameters of the unsharded model, on the meta device."""
        return model_slices(self.skeleton(Kernels(), torch.float32))


class StartingWeights:
    """Random values come from the host's generator, so a seed gives the same ones on every device and rank."""

    def __init__(self, spec: LlamaSpec, readers: Axis = Axis()) -> None:
        """Each of the `readers` reads or draws a band of every tensor, and they exchange the bands."""
        self._readers = readers
        self._spec, self._seed, self._shapes = spec, torch.initial_seed(), whole_shapes(spec.whole())
        bounds = {name: size[1] ** -0.5 for name, size in self._shapes.items() if "lora_A" in name}
        self._adapters = {name: torch.empty(self._shapes[name]).uniform_(-b, b) for name, b in bounds.items()}

    @torch.no_grad()
    def load(self, model: Llama, module: nn.Module, compact: bool) -> None:
        """Initialize an allocated module of `model`. With `compact`, frozen matrices take the matmul's precision."""
        self._fill(module_slices(model, module, has_fused_qkv(self._spec.checkpoint)))
        for linear in module.modules():
            if compact and isinstance(linear, Linear) and not linear.weight.requires_grad:
                linear.weight = linear.matmul.store(linear.weight)

    def _fill(self, parameters: Iterable[ParameterSlices]) -> None:
        """Read or draw only the slices that these parameters hold."""
        base = []
        for part in (part for each in parameters for part in each.parts()):
            if "lora_A" in part.name:
                part.destination.copy_(self._adapters[part.name][part.where])
            elif "lora_B" in part.name:
                part.destination.zero_()
            else:
                base.append(part)
        readers = self._readers
        if readers.size == 1:
            self._read(base)
            return
        for part in base:
            part.destination.zero_()
        bands = [part.band(readers.index, readers.size) for part in base]
        self._read([band for band in bands if len(band.destination)])
        for part in base:  # The bands differ in size, and adding zeros is exact.
            dist.all_reduce(part.destination, group=readers.group)

    def _read(self, parts: list[Part]) -> None:
        if self._spec.checkpoint:
            self._spec.checkpoint.load_parts(parts)
        else:
            for part in parts:
                self._draw(part)

    def _draw(self, part: Part) -> None:
        if part.destination.ndim == 1:
            part.destination.fill_(1)
            return
        (rows, columns), width = part.where, self._shapes[part.name][1]
        feeds_residual = part.name.endswith(("o_proj.weight", "down_proj.weight"))
        deviation = _DEVIATION / math.sqrt(2 * self._spec.shape.layers) if feeds_residual else _DEVIATION
        for first in range(rows.start - rows.start % _ROWS_PER_DRAW, rows.stop, _ROWS_PER_DRAW):
            seed = np.random.SeedSequence([self._seed, zlib.crc32(part.name.encode()), first]).generate_state(1)[0]
            generator = torch.Generator().manual_seed(int(seed))
            band = torch.empty(_ROWS_PER_DRAW, width).normal_(0, deviation, generator=generator)
            start, stop = max(first, rows.start), min(first + _ROWS_PER_DRAW, rows.stop)
            part.destination[start - rows.start : stop - rows.start].copy_(band[start - first : stop - first, columns])
