"""How the ranks divide a step's work. This is pure arithmetic, so that planning works without torch."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    chunks: int = 1  # Model chunks per pipeline rank. More than one selects the interleaved schedule.
    dp_last: bool = False  # Whether DP, and not PP, is the outermost axis of the ranks (TP_PP_DP_MAPPING).
    sharding: str = "none"
    shard_size: int = 1  # The number of ranks that share one copy of whatever SHARDING shards.

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def zero_stage(self) -> int:
        return int(self.sharding[-1]) if self.sharding.startswith("zero") else 0

    @property
    def uses_fsdp(self) -> bool:
        return self.sharding == "fsdp" and self.shard_size > 1

    @property
    def divides_model(self) -> bool:
        """Return whether TP, PP, CP, FSDP or the sharded optimizer splits the model. ZeRO does not count."""
        return self.world_size > self.dp or self.uses_fsdp or self.sharding == "optimizer"

    @property
    def sizes(self) -> dict[str, int]:
        """Return each axis's size, outermost first. Consecutive ranks differ along the last axis."""
        outer = ("dp", "pp") if self.dp_last else ("pp", "dp")
        return {axis: getattr(self, axis) for axis in (*outer, "cp", "tp")}

    def index(self, axis: str, rank: int) -> int:
        faster = list(self.sizes.values())[list(self.sizes).index(axis) + 1 :]
        return rank // prod(faster) % self.sizes[axis]

    def stages(self, layers: int) -> list[range]:
        """Return the layers of each stage. Pipeline rank r holds stages r, r + PP and so on.

        If the layers do not divide evenly, the first and last stages get fewer, since they hold the embedding and head.
        """
        count = self.pp * self.chunks
        each, spare = divmod(layers, count)
        longer = [*range(1, count - 1), 0, count - 1][:spare]
        borders = [0, *accumulate(each + (stage in longer) for stage in range(count))]
        return [range(first, end) for first, end in pairwise(borders)]

    def layout_errors(
        self, layers: int, heads: int, kv_heads: int, intermediate: int, length: int, steps: int
    ) -> list[str]:
        """Return the reasons why this layout cannot split a transformer. `steps` is the micro-batches per replica."""
        shards, stages = self.tp * self.cp, self.pp * self.chunks
        uneven = f"an interleaved pipeline needs a multiple of PP={self.pp} micro-batches in a step, and has {steps}"
        checks = [
            (kv_heads % self.tp, f"TP={self.tp} does not divide the model's {kv_heads} key-value heads"),
            (intermediate % self.tp, f"TP={self.tp} does not divide the model's MLP width, {intermediate}"),
            (heads % shards, f"TP x CP = {shards} does not divide the model's {heads} heads"),
            (length % shards, f"TP x CP = {shards} does not divide the row length, {length}"),
            (stages > layers, f"PP x INTERLEAVED_PIPELINE = {stages} is more than the model's {layers} layers"),
            (self.chunks > 1 and steps % self.pp, uneven),
        ]
        return [message for broken, message in checks if broken]
