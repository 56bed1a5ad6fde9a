"""Typed settings. A config file sets a field by its name in upper case."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from math import gcd, inf
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

from mlperf_train.errors import InputError, SettingError
from mlperf_train.parallel.layout import Layout
from mlperf_train.rules.facts import FACTS, Facts
from mlperf_train.rules.rounds import chosen_round

FP8_RECIPES = ("auto", "current", "delayed", "mxfp8")
_MAX_COUNT = 10**9
_MAX_MICRO_BATCHES = 16_384
_OF_OUTPUT = ("logdir", "save_dir", "checkpoint_dir", "checkpoint_every")  # A repeat of a run chooses these anew.


def setting(
    default: Any, *, at_least: float = -inf, above: float = -inf, below: float = _MAX_COUNT, choices: Sequence[str] = ()
) -> Any:
    return field(default=default, metadata={"at_least": at_least, "above": above, "below": below, "choices": choices})


def library_setting() -> Any:
    """Declare a variable that torch, NCCL or Transformer Engine reads, so that the resolved config records it."""
    return field(default="", metadata={"of_library": True})


@dataclass(frozen=True)
class Settings:
    """The settings that every benchmark has. docs/reference.md describes each."""

    family: ClassVar[str]
    splits_model: ClassVar[bool] = False  # Whether it takes TP, PP, CP and SHARDING.
    trains_with_lamb: ClassVar[bool] = False  # Such a benchmark takes SHARDING=optimizer too.
    shardings: ClassVar[tuple[str, ...]] = ()  # Values of SHARDING that it takes without splitting the model.
    takes_fp8: ClassVar[bool] = True
    has_images: ClassVar[bool] = False
    freezes_weights: ClassVar[bool] = False  # Whether most weights are frozen, which decides the default FP8 recipe.

    mini: bool = False
    target: float | None = setting(None, above=0)
    seed: int | None = setting(None, at_least=0, below=2**63)
    nexp: int = setting(1, at_least=1)
    datadir: Path | None = None
    logdir: Path | None = None
    save_dir: Path | None = None
    checkpoint_dir: Path | None = None
    checkpoint_every: int | None = setting(None, at_least=1)
    tensorboard: bool = False

    dgxnnodes: int = setting(1, at_least=1)
    dgxngpu: int = setting(1, at_least=1, below=1025)
    device: str = setting("auto", choices=("auto", "cpu", "cuda", "hpu"))
    hpu_mode: str = setting("eager", choices=("eager", "lazy"))
    precision: str = setting("auto", choices=("auto", "bf16", "fp32"))
    compile: bool | None = None
    cuda_graphs: bool = False
    num_workers: int | None = setting(None, at_least=0, below=257)
    warmup_train_steps: int = setting(2, at_least=0)
    check_fast_paths: bool = True
    clear_caches: bool = False
    energy: bool = False

    tp: int = setting(1, at_least=1)
    pp: int = setting(1, at_least=1)
    cp: int = setting(1, at_least=1)
    interleaved_pipeline: int = setting(1, at_least=1)
    tp_pp_dp_mapping: bool = False
    shard_size: int | None = setting(None, at_least=1)
    sharding: str = setting("none", choices=("none", "optimizer", "fsdp", "zero1", "zero2", "zero3"))
    tp_comm_overlap: bool = False
    gradient_reduction: str = setting("auto", choices=("auto", "fp32", "bf16"))

    fp8: bool = False
    fp4: bool = False
    fp8_provider: str = setting("auto", choices=("auto", "torch", "te"))
    fp8_recipe: str = setting("auto", choices=FP8_RECIPES)
    fp8_act: bool = False
    fp8_head: bool = False
    fp8_attention: bool = False
    fp8_keep_transpose: bool = False
    fp4_steps: int | None = setting(None, at_least=1)

    torch_nccl_high_priority: str = library_setting()
    nccl_min_ctas: str = library_setting()
    nccl_max_ctas: str = library_setting()
    nccl_graph_register: str = library_setting()
    nccl_nvls_enable: str = library_setting()
    cuda_device_max_connections: str = library_setting()
    pytorch_cuda_alloc_conf: str = library_setting()
    pytorch_alloc_conf: str = library_setting()
    nvte_nvfp4_disable_rht: str = library_setting()
    nvte_nvfp4_disable_2d_quantization: str = library_setting()
    nvte_nvfp4_disable_stochastic_rounding: str = library_setting()

    dgxsystem: str = "unknown"
    mlperf_submitter: str = "unknown"
    mlperf_ruleset: str = ""
    mlperf_status: str = setting("onprem", choices=("onprem", "cloud", "preview", "research"))

    def __post_init__(self) -> None:
        split = [name for name in ("tp", "pp", "cp") if getattr(self, name) > 1]
        shards_lamb = self.trains_with_lamb and self.sharding == "optimizer"
        asked = split + ["sharding"] * (self.sharding not in ("none", *self.shardings) and not shards_lamb)
        if asked and not self.splits_model:
            offered = f". SHARDING may be {', '.join(self.shardings)}." * bool(self.shardings)
            reason = f"which trains with data parallelism alone{offered}"
            self.reject(f"{{}} is not available for {self.family}, {reason}", asked[0])
        if split and self.sharding.startswith("zero"):
            self.reject("{} does not combine with {}; SHARDING=fsdp does", "sharding", split[0])
        if self.shard_size and self.sharding not in ("optimizer", "fsdp"):
            self.reject("{} needs SHARDING=fsdp or SHARDING=optimizer", "shard_size")
        if self.gradient_reduction != "auto" and self.sharding not in ("none", "optimizer"):
            self.reject("{} does not combine with {}, which chooses for itself", "gradient_reduction", "sharding")
        if self.target and not self.facts.has_target:
            reason = "which has no target and trains for a fixed number of epochs"
            self.reject(f"{{}} does not apply to {self.family}, {reason}. Unset TARGET.", "target")
        if self.target and self.target > 1 and self.facts.higher_is_better and self.facts.is_built_in:
            self.reject("{} cannot be reached: accuracy is a fraction, such as 0.9", "target")
        if self.checkpoint_every and not self.checkpoint_dir:
            self.reject("{} needs CHECKPOINT_DIR, the folder for the checkpoints", "checkpoint_every")
        if self.mlperf_ruleset:
            chosen_round(self.facts, self.mlperf_ruleset)  # It rejects a round that lacks the benchmark.

    def reject(self, message: str, *names: str) -> NoReturn:
        """Raise an error about the named fields. Each {} in `message` becomes one NAME=value."""
        shown = (f"{name.upper()}={_as_text(getattr(self, name)).removesuffix('.0')}" for name in names)
        raise SettingError(message.format(*shown), *map(str.upper, names))

    def require_multiple(self, name: str, factor: str) -> None:
        if getattr(self, name) % getattr(self, factor):
            self.reject("{} is not a multiple of {}", name, factor)

    @property
    def facts(self) -> Facts:
        return FACTS[self.family]

    @property
    def quality_target(self) -> float | None:
        if self.target is not None:
            return self.target
        return self.facts.mini_target if self.mini else self.facts.target

    @property
    def quality_targets(self) -> dict[str, float]:
        """The target of each metric that has one. A subclass applies its settings for the other metrics."""
        targets = {each.metric: each.mini_target if self.mini else each.target for each in self.facts.other_metrics}
        targets = {self.facts.metric: self.quality_target} | targets
        return {metric: target for metric, target in targets.items() if target is not None}

    @property
    def model_name(self) -> str:
        """The path or hub name of the starting checkpoint, if the settings name one."""
        return ""

    @property
    def is_slice(self) -> bool:
        """Whether the model is cut to fewer layers, so that `bench` projects the speed of the whole model."""
        return False

    def batch_sizes(self) -> tuple[int, int, int]:
        """Return one replica's samples in an optimizer step, in a micro-batch, and at most in an evaluation batch."""
        raise NotImplementedError

    def batch_changes(self, samples: int) -> dict[str, int] | None:
        """Return the fields that make a step one micro-batch of `samples`, or None if that is not supported."""
        return None

    def with_micro_batches(self, count: int) -> "Settings":
        """Return settings in which a replica's step has `count` micro-batches of the present size."""
        raise NotImplementedError

    def accumulation_changes(self) -> Iterator[dict[str, int]]:
        """Yield the fields that split the same batch into ever smaller micro-batches."""
        return iter(())

    def offloading_changes(self) -> dict[str, str]:
        """Return the fields that move data from the device's memory to the host's, if there are any."""
        return {}

    def layout(self, world_size: int) -> Layout:
        replicas, rest = divmod(world_size, self.tp * self.pp * self.cp)
        if rest:
            raise InputError(f"TP x PP x CP = {self.tp * self.pp * self.cp} does not divide the {world_size} device(s)")
        holders = replicas * self.cp  # These ranks hold the same part of the model.
        # Like NVIDIA's entries, LAMB is sharded inside a node: its steps are too short for a ring over all ranks.
        usual = gcd(holders, self.dgxngpu) if self.trains_with_lamb else holders
        shard_size = 1 if self.sharding == "none" else self.shard_size or usual
        if holders % shard_size:
            raise InputError(f"SHARD_SIZE={shard_size} does not divide DP x CP = {holders}")
        chunks = self.interleaved_pipeline if self.pp > 1 else 1
        return Layout(replicas, self.tp, self.pp, self.cp, chunks, self.tp_pp_dp_mapping, self.sharding, shard_size)

    def on_one_device(self: "SettingsT") -> "SettingsT":
        """Return settings in which one device takes the whole batch of one data-parallel replica."""
        sharding = "optimizer" if self.sharding == "optimizer" else "none"  # It also changes how weights are cast.
        return replace(self, dgxnnodes=1, dgxngpu=1, tp=1, pp=1, cp=1, sharding=sharding, shard_size=None)

    def graph_obstacle(self) -> str | None:
        """Return the layout setting that a CUDA graph cannot capture, if there is one."""
        if self.pp > 1:
            return f"PP={self.pp}"
        return f"SHARDING={self.sharding}" if self.sharding.startswith("zero") else None

    def checked_paths(self) -> dict[str, str]:
        """Return the fast paths in use that a GPU run first compares with the plain one, and how to turn each off."""
        splits = self.tp * self.cp > 1
        paths = [
            (self.cuda_graphs and (splits or self.sharding != "none"), "CUDA_GRAPHS", "0"),
            (self.sharding == "optimizer", "SHARDING", "fsdp" if self.splits_model else "none"),
            (self.tp_comm_overlap and splits, "TP_COMM_OVERLAP", "0"),
            (self.gradient_reduction == "bf16" and self.dgxnnodes * self.dgxngpu > 1, "GRADIENT_REDUCTION", "auto"),
            (self.fp8_keep_transpose and self.fp8, "FP8_KEEP_TRANSPOSE", "0"),
        ]
        return {name: plain for in_use, name, plain in paths if in_use}

    def checked_precisions(self) -> list[str]:
        """Return the precisions in use that a GPU run first compares with fp32. Setting one to 0 turns it off."""
        options = {"FP4": self.fp4, "FP8_HEAD": self.fp8_head, "FP8_ATTENTION": self.fp8_attention}
        return [name for name, in_use in options.items() if in_use and (self.fp8 or self.fp4)]

    def unavailable(self) -> list[str]:
        """Describe each requested feature that the benchmark lacks on every device."""
        asked = [] if self.takes_fp8 else ["FP8"] * self.fp8 + ["FP4"] * self.fp4
        if (self.fp8 or self.fp4) and not self.splits_model:  # Only the language models have these.
            asked += ["FP8_HEAD"] * self.fp8_head + ["FP8_ATTENTION"] * self.fp8_attention
        messages = [f"{name}=1 is not available for {self.family}. Set {name}=0." for name in asked]
        if self.energy and self.facts.evaluated_offline:
            messages.append(
                f"ENERGY=1 is not available for {self.family}, which trains past its run_stop. Set ENERGY=0."
            )
        if self.cuda_graphs and (obstacle := self.graph_obstacle()):
            messages.append(f"CUDA_GRAPHS=1 does not combine with {obstacle}. Set CUDA_GRAPHS=0.")
        return messages

    @property
    def fp8_activations(self) -> bool:
        """Whether FP8_ACT applies. FP8=0 turns off every FP8 option of a config."""
        return self.fp8_act and (self.fp8 or self.fp4)

    def needs_transformer_engine(self) -> str | None:
        """Return the setting that torch's own FP8 cannot serve, if there is one."""
        if self.fp4:
            return "FP4=1"
        if self.fp8 and self.fp8_attention:
            return "FP8_ATTENTION=1"
        if self.fp8 and self.fp8_recipe in ("delayed", "mxfp8"):
            return f"FP8_RECIPE={self.fp8_recipe}"
        return "FP8_PROVIDER=te" if self.fp8 and self.fp8_provider == "te" else None

    @classmethod
    def names(cls) -> list[str]:
        return [item.name.upper() for item in fields(cls)]

    def library_variables(self) -> dict[str, str]:
        return {item.name.upper(): getattr(self, item.name) for item in fields(self) if "of_library" in item.metadata}

    def text_of(self, name: str) -> str:
        return _as_text(getattr(self, name))

    def as_shell(self) -> str:
        """Export every setting, even an empty one, so that the environment cannot change a repeat of the run.

        An empty library variable is left out, because torch rejects it.
        """
        left_out = [*_OF_OUTPUT, *(name.lower() for name, text in self.library_variables().items() if not text)]
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.name not in left_out}
        return "".join(f"export {name.upper()}={shlex.quote(_as_text(value))}\n" for name, value in values.items())


@dataclass(frozen=True)
class BatchSettings(Settings):
    """For a benchmark that states its batch as BATCHSIZE and GRADIENT_STEPS."""

    batchsize: int = setting(1, at_least=1)
    gradient_steps: int = setting(1, at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("batchsize", "gradient_steps")

    @property
    def micro_batch(self) -> int:
        return self.batchsize // self.gradient_steps

    def batch_sizes(self) -> tuple[int, int, int]:
        return self.batchsize, self.micro_batch, self.micro_batch

    def batch_changes(self, samples: int) -> dict[str, int]:
        return {"batchsize": samples, "gradient_steps": 1}

    def with_micro_batches(self, count: int) -> "BatchSettings":
        return replace(self, batchsize=count * self.micro_batch, gradient_steps=count)

    def accumulation_changes(self) -> Iterator[dict[str, int]]:
        counts = range(self.gradient_steps + 1, min(self.batchsize, _MAX_MICRO_BATCHES) + 1)
        return ({"gradient_steps": count} for count in counts if self.batchsize % count == 0)


@dataclass(frozen=True)
class ImageSettings(BatchSettings):
    has_images = True

    decoder: str = setting("host", choices=("host", "device"))


@dataclass(frozen=True)
class CheckpointSettings(Settings):
    """For a benchmark that can start from a checkpoint."""

    # A path is made absolute, so that the resolved config works from any folder.
    model: str = field(default="", metadata={"may_be_path": True})

    @property
    def model_name(self) -> str:
        return self.model


@dataclass(frozen=True)
class SplittableSettings(CheckpointSettings):
    """For a `Splittable` benchmark. It states its batch as MINIBS and MBS, as NVIDIA's configs do."""

    splits_model = True

    minibs: int = setting(1, at_least=1)
    mbs: int = setting(1, at_least=1)
    val_mbs: int | None = setting(None, at_least=1)
    recompute: bool = False
    overwritten_num_layers: int | None = setting(None, at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("minibs", "mbs")

    @property
    def is_slice(self) -> bool:
        return self.overwritten_num_layers is not None

    def batch_sizes(self) -> tuple[int, int, int]:
        return self.minibs, self.mbs, self.val_mbs or self.mbs

    def with_micro_batches(self, count: int) -> "SplittableSettings":
        return replace(self, minibs=count * self.mbs)


SettingsT = TypeVar("SettingsT", bound=Settings)


def _as_text(value: object) -> str:
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)
