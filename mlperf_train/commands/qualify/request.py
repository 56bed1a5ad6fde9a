"""Check the options of `qualify`, before torch is imported."""

import os
import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.config.dialects.translate import translated_names
from mlperf_train.config.plug_ins import full_address, installed
from mlperf_train.config.registry import families, settings_class
from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import ACCELERATORS, find_accelerator
from mlperf_train.score.qualification.result import Qualification
from mlperf_train.settings import Settings
from mlperf_train.settings_parser import parse_settings

STAGE_NAMES = ("inventory", "compute", "correctness", "network", "storage", "training", "soak")
_KEPT_SETTINGS = ("DEVICE", "COMPILE", "PRECISION", "DATADIR")
_MOST_DEVICES = 64
_MOST_MINUTES = 7 * 24 * 60


@dataclass(frozen=True)
class System:
    name: str
    model: str
    devices: int  # On each node.


@dataclass(frozen=True)
class Request:
    out: Path
    settings: Settings
    stages: tuple[str, ...] = STAGE_NAMES
    system: System | None = None
    devices: int | None = None
    minutes: float | None = None
    baseline: Qualification | None = None
    wants_json: bool = False
    benchmarks: tuple[str, ...] = ()  # Names and files. If there are none, all of ours and all installed ones train.


def read_request(options: Namespace) -> Request:
    from mlperf_train.score.qualification.files import read_qualification

    only = [name.lower() for name in options.only or ()]
    if unknown := [name for name in only if name not in STAGE_NAMES]:
        raise InputError(f"--only {unknown[0]} is not a stage. Choose from: {', '.join(STAGE_NAMES)}")
    if only and ("soak" in only) != bool(options.minutes):
        raise InputError(
            "--only soak needs --minutes" if "soak" in only else "with --only, --minutes needs the soak stage"
        )
    if (options.devices or 0) > _MOST_DEVICES or (options.minutes or 0) > _MOST_MINUTES:
        raise InputError(f"--devices is at most {_MOST_DEVICES} on each node, and --minutes at most {_MOST_MINUTES}")
    settings = parse_settings(Settings, {name: os.environ.get(name, "") for name in _KEPT_SETTINGS})
    if "storage" in only and not settings.datadir:
        raise InputError("--only storage needs DATADIR, a folder with files on the file system to measure")
    system = read_system(options.system) if options.system else None
    baseline = read_qualification(options.baseline) if options.baseline else None
    chosen = tuple(dict.fromkeys(map(_benchmark_address, options.benchmark or ())))
    if chosen and only and "training" not in only:
        raise InputError("with --only, --benchmark needs the training stage")
    _forget_sourced_config()
    stages = tuple(only or STAGE_NAMES)
    rest = options.devices, options.minutes, baseline, options.json, chosen
    return Request(options.out, settings, stages, system, *rest)


def _benchmark_address(name: str) -> str:
    """This loads no plug-in, since a broken one must not take the command with it."""
    address, known = full_address(name), [*families(), *installed()]
    if not (os.path.isfile(address) if name.endswith(".py") else name in known):  # noqa: PTH113
        raise InputError(f"--benchmark {name} must be one of {', '.join(known)}, or an existing Python file")
    return address


def read_system(name: str) -> System:
    """As in the configs' names, x8 counts the devices of the whole system, which may be several nodes."""
    if not (accelerator := find_accelerator(name)):
        raise InputError(f"SYSTEM {name} names none of {', '.join(ACCELERATORS)}. Leave it out, and give --devices.")
    full = {"GB": 4, "GH": 1}.get(accelerator.name[:2], 8)
    count = re.search(r"x([1-9]\d{0,5})(?![^\W_])|(?<![^\W_])([1-9]\d{0,5})x", name, re.IGNORECASE)
    return System(name, accelerator.name, min(full, int(count[1] or count[2])) if count else full)


def _forget_sourced_config() -> None:
    """The stages choose their own settings. Variables that tune NCCL and other libraries stay."""
    kept = {"COMPILE", "PRECISION", *Settings().library_variables()}
    for family in families():
        for name in {*settings_class(family).names(), *translated_names(family), "BENCHMARK"} - kept:
            os.environ.pop(name, None)
