"""Typed settings. A field's name in upper case is its name in a config file."""

import math
import os
import shlex
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args

from mlperf_train.errors import InputError
from mlperf_train.parallel.layout import Layout
from mlperf_train.rules.facts import FACTS

FP8_RECIPES = ("auto", "current", "delayed", "mxfp8")
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_LARGEST_COUNT = 10**9
_OUTPUT_PLACES = ("logdir", "save_dir")


def setting(
    default: Any,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = _LARGEST_COUNT,
    choices: tuple[str, ...] = (),
) -> Any:
    return field(default=default, metadata={"at_least": at_least, "above": above, "below": below, "choices": choices})


def model_setting() -> Any:
    """A hub name, or a path, which is made absolute so that the resolved config holds from any folder."""
    return field(default="", metadata={"may_be_path": True})


def library_setting() -> Any:
    """A variable that torch, NCCL or Transformer Engine reads, and that a repeat of the run needs."""
    return field(default="", metadata={"of_library": True})


@dataclass(frozen=True)
class Settings:
    """What every benchmark has. docs/settings.md describes each."""

    family: ClassVar[str]
    splits_model: ClassVar[bool] = False  # Whether it takes TP, PP, CP and SHARDING.
    takes_fp8: ClassVar[bool] = True
    freezes_weights: ClassVar[bool] = False  # Whether most weights are frozen, which decides the default FP8 recipe.

    mini: bool = False
    target: float | None = setting(None, above=0)
    seed: int | None = setting(None, at_least=0, below=2**63)
    nexp: int = setting(1, at_least=1)
    datadir: Path | None = None
    logdir: Path | None = None
    save_dir: Path | None = None

    dgxnnodes: int = setting(1, at_least=1)
    dgxngpu: int = setting(1, at_least=1, below=1025)
    device: str = setting("auto", choices=("auto", "cpu", "cuda", "hpu"))
    hpu_mode: str = setting("eager", choices=("eager", "lazy"))
    precision: str = setting("auto", choices=("auto", "bf16", "fp32"))
    compile: bool | None = None
    cuda_graphs: bool = False
    num_workers: int | None = setting(None, at_least=0, below=257)
    warmup_train_steps: int = setting(2, at_least=0)
    clear_caches: bool = False
    energy: bool = False

    tp: int = setting(1, at_least=1)
    pp: int = setting(1, at_least=1)
    cp: int = setting(1, at_least=1)
    interleaved_pipeline: int = setting(1, at_least=1)
    tp_pp_dp_mapping: bool = False
    shard_size: int | None = setting(None, at_least=1)
    sharding: str = setting("none", choices=("none", "fsdp", "zero1", "zero2", "zero3"))
    tp_comm_overlap: bool = False

    fp8: bool = False
    fp4: bool = False
    fp8_provider: str = setting("auto", choices=("auto", "torch", "te"))
    fp8_recipe: str = setting("auto", choices=FP8_RECIPES)
    fp8_act: bool = False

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
    mlperf_status: str = setting("onprem", choices=("onprem", "cloud", "preview", "research"))

    def __post_init__(self) -> None:
        split = [f"{name.upper()}={getattr(self, name)}" for name in ("tp", "pp", "cp") if getattr(self, name) > 1]
        asked = split + [f"SHARDING={self.sharding}"] * (self.sharding != "none")
        if asked and not self.splits_model:
            raise InputError(f"{asked[0]} is not available for {self.family}, which trains with data parallelism alone")
        if split and self.sharding.startswith("zero"):
            raise InputError(f"SHARDING={self.sharding} does not combine with {split[0]}; SHARDING=fsdp does")
        if self.shard_size and self.sharding != "fsdp":
            raise InputError(f"SHARD_SIZE={self.shard_size} needs SHARDING=fsdp")
        if asked and self.cuda_graphs:
            raise InputError(f"CUDA_GRAPHS=1 does not combine with {asked[0]}, only with plain data parallelism")
        if self.target and not FACTS[self.family].has_target:
            raise InputError(
                f"TARGET={self.target:g} does not apply to {self.family}, which has no target and trains for a fixed "
                "number of epochs. Unset TARGET."
            )
        if self.target and self.target > 1 and FACTS[self.family].higher_is_better:
            raise InputError(f"TARGET={self.target:g} cannot be reached: accuracy is a fraction, such as 0.9")

    @property
    def quality_target(self) -> float | None:
        facts = FACTS[self.family]
        return self.target or (facts.mini_target if self.mini else facts.official_target)

    def layout(self, world_size: int) -> Layout:
        replicas, rest = divmod(world_size, self.tp * self.pp * self.cp)
        if rest:
            raise InputError(f"TP x PP x CP = {self.tp * self.pp * self.cp} does not divide the {world_size} device(s)")
        holders = replicas * self.cp  # Ranks with the same part of the model.
        shard_size = 1 if self.sharding == "none" else self.shard_size or holders
        if holders % shard_size:
            raise InputError(f"SHARD_SIZE={shard_size} does not divide DP x CP = {holders}")
        chunks = self.interleaved_pipeline if self.pp > 1 else 1
        return Layout(replicas, self.tp, self.pp, self.cp, chunks, self.tp_pp_dp_mapping, self.sharding, shard_size)

    def unavailable(self) -> list[str]:
        """What is asked for and the benchmark lacks on any device. It stops a run; `plan` names it."""
        asked = [] if self.takes_fp8 else ["FP8"] * self.fp8 + ["FP4"] * self.fp4
        return [
            f"{name}=1 is not available for {self.family}, only for BERT and Llama. Set {name}=0." for name in asked
        ]

    @property
    def fp8_activations(self) -> bool:
        """FP8=0 turns off all that a config says about FP8."""
        return self.fp8_act and (self.fp8 or self.fp4)

    def needs_transformer_engine(self) -> str | None:
        """The setting that asks for more than torch's own FP8 has."""
        if self.fp4:
            return "FP4=1"
        if self.fp8 and self.fp8_recipe in ("delayed", "mxfp8"):
            return f"FP8_RECIPE={self.fp8_recipe}"
        return "FP8_PROVIDER=te" if self.fp8 and self.fp8_provider == "te" else None

    @classmethod
    def names(cls) -> list[str]:
        return [item.name.upper() for item in fields(cls)]

    def require_multiple(self, name: str, factor: str) -> None:
        whole, part = getattr(self, name), getattr(self, factor)
        if whole % part:
            raise InputError(f"{name.upper()}={whole} is not a multiple of {factor.upper()}={part}")

    def library_variables(self) -> dict[str, str]:
        return {item.name.upper(): getattr(self, item.name) for item in fields(self) if "of_library" in item.metadata}

    def as_shell(self) -> str:
        """Every setting, the empty ones too, so that the environment cannot change a repeat of the run.

        A library's empty variable is left out, since torch refuses one.
        """
        left_out = [*_OUTPUT_PLACES, *(name.lower() for name, text in self.library_variables().items() if not text)]
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.name not in left_out}
        return "".join(f"export {name.upper()}={shlex.quote(_as_text(value))}\n" for name, value in values.items())


@dataclass(frozen=True)
class ImageSettings(Settings):
    decoder: str = setting("host", choices=("host", "device"))


SettingsT = TypeVar("SettingsT", bound=Settings)


def parse_settings(kind: type[SettingsT], texts: Mapping[str, str]) -> SettingsT:
    """An empty value means the default, as it does in the shell."""
    given = {item: texts.get(item.name.upper(), "").strip() for item in fields(kind)}
    return kind(**{item.name: _parse(item, text) for item, text in given.items() if text})


def _parse(item: Field[Any], text: str) -> Any:
    kind = (get_args(item.type) or (item.type,))[0]
    shown = f"{item.name.upper()}={text}"
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if kind is Path:
        return path
    if item.metadata.get("may_be_path"):
        return str(path) if path.exists() or Path(f"{path}.index").exists() else text
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise InputError(f"{shown} must be 1 or 0")
        return _BOOLEANS[text.lower()]
    if kind is str:
        choices = item.metadata.get("choices")
        if choices and text.lower() not in choices:
            raise InputError(f"{shown} must be one of {', '.join(choices)}")
        return text.lower() if choices else text
    return _parse_number(int if kind is int else float, text, shown, item.metadata)


def _parse_number(kind: type[int] | type[float], text: str, shown: str, limits: Mapping[str, Any]) -> float:
    try:
        number = kind(text)
        if math.isnan(number):
            raise ValueError
    except (ValueError, OverflowError):
        raise InputError(f"{shown} must be {'a whole number' if kind is int else 'a number, such as 0.5'}") from None
    if number >= limits["below"]:
        raise InputError(f"{shown} must be below {limits['below']}")
    if number < limits["at_least"]:
        raise InputError(f"{shown} must be at least {limits['at_least']}")
    if number <= limits["above"]:
        raise InputError(f"{shown} must be above {limits['above']}")
    return number


def _as_text(value: object) -> str:
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)
