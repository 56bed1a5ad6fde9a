"""List the layouts and batches that `plan --nodes` chooses from. Each is a dict of the settings' fields."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from mlperf_train.commands.plan.fitting import Changes
from mlperf_train.host.accelerators import LINKS
from mlperf_train.settings import Settings

_TENSOR_SPLITS, _CONTEXT_SPLITS = (1, 2, 4, 8), (1, 2, 4, 8, 16)
_LAYERS_IN_A_CHUNK = 2


@dataclass(frozen=True)
class Space:
    settings: Settings  # The user's, with the new number of nodes.
    device: str
    layers: int
    examples: Sequence[Settings]  # The shipped configs for this kind of device, the nearest in size first.
    known_batches: Sequence[int]

    @property
    def devices(self) -> int:
        return self.settings.dgxnnodes * self.settings.dgxngpu

    @property
    def on_gaudi(self) -> bool:
        return self.device == "Gaudi2"

    def rounds(self) -> Iterator[Iterator[Changes]]:
        """Yield groups of candidates. A later one is for when none of the earlier ones fits.

        A pipeline comes late unless the examples have one, since the estimate leaves out its transfers.
        """
        settings = self.settings
        if not settings.splits_model:
            yield self._with_batches([{"shard_size": None}])
            if offloaded := settings.offloading_changes():
                yield self._with_batches([{"shard_size": None, **offloaded}])
            return
        if self.on_gaudi and (settings.hpu_mode == "lazy" or settings.sharding.startswith("zero")):
            yield self._with_batches([self._split(1, 1, 1) | {"sharding": settings.sharding}])
        depths = [depth for depth in range(1, self.layers + 1) if self.devices % depth == 0]
        if all(each.pp == 1 for each in (settings, *self.examples)):
            yield self._with_batches(self._layouts([depths.pop(0)]))
        yield self._with_batches(self._layouts(depths))

    def smaller(self, changes: Changes) -> Iterator[Changes]:
        """Yield the next things to try if `changes` needs too much memory."""
        if not self.settings.splits_model:
            samples, passes = changes["batchsize"], changes["gradient_steps"]
            if more := next((n for n in range(passes + 1, samples // 2 + 1) if samples % (2 * n) == 0), None):
                yield changes | {"gradient_steps": more}
        elif changes["mbs"] > 1:
            yield changes | {"mbs": 1}
        else:
            yield changes | {"recompute": True}
            if not changes["sharding"].startswith("zero") and not self._needs_zero(changes):
                yield changes | {"sharding": "fsdp", "gradient_reduction": "auto"}
            else:
                yield changes | {"sharding": "zero3", "shard_size": None, "gradient_reduction": "auto"}

    def fast_paths(self, settings: Settings) -> Changes:
        """Return the fast paths of the nearest example, as far as these settings allow them."""
        if self.on_gaudi:
            return {"device": "hpu", "cuda_graphs": False}
        if not self.examples:
            return {}
        example = self.examples[0]
        graphs = example.cuda_graphs and not (settings.graph_obstacle() or settings.needs_transformer_engine())
        paths: Changes = {"cuda_graphs": graphs}
        if settings.gradient_reduction == "auto" and settings.sharding == example.sharding:
            paths["gradient_reduction"] = example.gradient_reduction
        if settings.splits_model:  # The transposes take memory that the estimate does not count.
            alike = all(getattr(settings, axis) >= getattr(example, axis) for axis in ("tp", "pp", "cp"))
            keeps = example.fp8_keep_transpose and self.device in ("GB200", "GB300") and not settings.fp4
            paths["fp8_keep_transpose"] = keeps and alike
        return paths

    def segment(self, changes: Changes) -> int | None:
        """Return the nodes that should share an NVLink domain, on systems where that spans several."""
        nodes, per_node = self.settings.dgxnnodes, self.settings.dgxngpu
        split = changes.get("tp", 1) * changes.get("cp", 1)
        sizes = [size for size in range(2, self._domain // per_node + 1) if nodes % size == 0]
        return max(sizes, key=lambda size: (size * per_node % split == 0, size), default=None)

    @property
    def _domain(self) -> int:
        return max(links.domain if (links := LINKS.get(self.device)) else 1, self.settings.dgxngpu)

    def _needs_zero(self, changes: Changes) -> bool:
        return self.on_gaudi and changes.get("hpu_mode", self.settings.hpu_mode) == "lazy"

    def _split(self, tp: int, pp: int, cp: int) -> Changes:
        layout: Changes = {"tp": tp, "pp": pp, "cp": cp, "interleaved_pipeline": 1, "tp_pp_dp_mapping": False}
        recompute = self.on_gaudi and getattr(self.settings, "recompute", False)
        return layout | {"shard_size": None, "recompute": recompute, "tp_comm_overlap": tp > 1 and not self.on_gaudi}

    def _layouts(self, depths: Sequence[int]) -> Iterator[Changes]:
        sharding = self.examples[0].sharding if self.examples else self.settings.sharding
        sharding = "none" if sharding.startswith("zero") or self.on_gaudi else sharding
        for tp, pp, cp in product(_TENSOR_SPLITS, depths, _CONTEXT_SPLITS):
            if self.devices % (tp * pp * cp):
                continue
            layout = self._split(tp, pp, cp) | {"sharding": sharding} | ({"hpu_mode": "eager"} if self.on_gaudi else {})
            if pp > 1:  # As in NVIDIA's entries, a replica's ranks are neighbours.
                for chunks in {1, math.ceil(self.layers / pp / _LAYERS_IN_A_CHUNK)}:
                    yield layout | {"interleaved_pipeline": chunks, "tp_pp_dp_mapping": True}
                continue
            yield layout
            holders, near = self.devices // tp, self._domain // tp
            inside = max((size for size in range(2, near + 1) if holders % size == 0), default=holders)
            if inside < holders:
                yield layout | {"sharding": "fsdp" if sharding == "none" else sharding, "shard_size": inside}

    def _with_batches(self, layouts: Iterator[Changes] | list[Changes]) -> Iterator[Changes]:
        """Take the batches on both sides of each known one. No micro-batch is larger than the examples'."""
        largest = max(each.batch_sizes()[1] for each in (self.settings, *self.examples))
        for layout in layouts:
            replicas = self.devices // math.prod(layout.get(axis, 1) for axis in ("tp", "pp", "cp"))
            for share in sorted({batch / replicas for batch in self.known_batches}):
                if self.settings.splits_model:
                    unit = layout["pp"] if layout["interleaved_pipeline"] > 1 else 1
                    for samples in _around(share, unit):
                        yield layout | {"minibs": samples, "mbs": math.gcd(samples // unit, largest)}
                else:
                    passes = math.ceil(share / largest)
                    for micro in _around(share / passes, 2):  # A packed row counts as two samples.
                        if micro <= max(largest, 2):
                            yield layout | {"batchsize": passes * micro, "gradient_steps": passes}


def _around(value: float, unit: int) -> range:
    """Return the multiples next to `value`, and one more, since the rules reject some batches."""
    return range(max(1, math.floor(value / unit)) * unit, (math.ceil(value / unit) + 2) * unit, unit)
