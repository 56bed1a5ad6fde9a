"""Load a user's benchmark from an installed package or from a Python file. Only the one that is asked for loads."""

import hashlib
import inspect
import math
import os
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mlperf_train.errors import InputError, users_code
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.rules.facts import FACTS, Facts, tier_of
from mlperf_train.settings import kind_of

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "mlperf_train.benchmarks"
_NAME = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)
# A setting is read from the environment and exported by the resolved config, so it must not be one of these.
_SHELLS_NAMES = {"PATH", "HOME", "USER", "SHELL", "LANG", "TERM", "PWD", "UID", "GROUPS", "RANDOM", "SECONDS", "LINES"}
_SHELLS_NAMES |= {"COLUMNS", "DISPLAY", "ENV", "IFS", "NAME", "HOSTNAME", "RANK", "WORLD_SIZE", "BENCHMARK", "TRIAL"}


@dataclass(frozen=True)
class PlugIn:
    address: str  # What finds it again from any folder: its name, or its file's absolute path.
    module: ModuleType


LOADED: dict[str, PlugIn] = {}  # By the benchmark's name.


@cache
def installed() -> "dict[str, list[EntryPoint]]":
    from importlib.metadata import entry_points  # It is imported late so that other commands start sooner.

    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=GROUP):
        found.setdefault(entry.name, []).append(entry)
    return found


def is_plug_in(address: str) -> bool:
    return address.endswith(".py") or (address not in FACTS and address in installed())


def load_plug_in(address: str) -> str:
    """Return the benchmark's name. Raise InputError if it cannot be loaded or does not keep to the interface."""
    is_file = address.endswith(".py")
    address = str(Path(os.path.expanduser(address)).resolve()) if is_file else address  # noqa: PTH111
    if known := next((family for family, each in LOADED.items() if each.address == address), None):
        return known
    what = f"the benchmark {address}"
    with users_code(what):
        module = _import_file(Path(address)) if is_file else _import_installed(address)
        try:
            family = _check(module)
            if not is_file and family != address:
                raise InputError(f"its facts call it {family}, and must use the name of its entry point")
        except InputError as problem:
            raise InputError(f"{what} cannot be used: {problem}") from None
    LOADED[family] = PlugIn(address, module)
    return family


def naming_a_failing_plug_in(address: str) -> AbstractContextManager[None]:
    """Wrap a whole command, since the user's code also runs in backward passes and optimizer steps."""
    is_ours = address.partition("/")[0] in FACTS and not address.endswith(".py")
    return users_code(f"the benchmark {address}") if address and not is_ours and is_plug_in(address) else nullcontext()


def name_problem(name: object) -> str | None:
    """A user's runs must never be taken for those of MLPerf's benchmarks, or of ours."""
    from mlperf_train.rules.rulesets import rulesets_of

    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        return f"the name {name!r} must be a letter and up to 63 more letters, digits, underscores or hyphens"
    if name in FACTS or rulesets_of(name):
        return f"the name {name} belongs to a benchmark of MLPerf or of mlperf-train"
    return None if tier_of(name) == "official" else f"the name {name} must not end in _mini or _custom"


def _import_installed(name: str) -> ModuleType:
    first, *others = installed()[name]
    if other := next((entry for entry in others if entry.module != first.module), None):
        raise InputError(f"both {first.module} and {other.module} register the benchmark {name}; uninstall one")
    return import_module(first.module)


def _import_file(path: Path) -> ModuleType:
    """As with `python FILE`, the file can import its neighbours."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    sys.path.insert(0, str(path.parent))
    name = path.stem
    if not (
        name.isidentifier() and name not in sys.modules and (found := find_spec(name)) and found.origin == str(path)
    ):
        name = f"benchmark_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"  # Ranks unpickle classes by this name.
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check(module: ModuleType) -> str:
    from mlperf_train.interface.dataset_benchmark import DatasetBenchmark

    for export, base in {"SETTINGS": DatasetSettings, "BENCHMARK": DatasetBenchmark}.items():
        if not (inspect.isclass(found := getattr(module, export, None)) and issubclass(found, base)):
            raise InputError(f"it must set {export} to its subclass of mlperf_train.api.{export.title()}")
    if missing := sorted(module.BENCHMARK.__abstractmethods__):
        raise InputError(f"{module.BENCHMARK.__name__} lacks the method(s) {', '.join(missing)}")
    _check_facts(facts := module.SETTINGS.facts)
    _complete_settings(module.SETTINGS, facts.family)
    return facts.family


def _check_facts(facts: Any) -> None:
    if not isinstance(facts, Facts):
        raise InputError("its settings must set `facts` to a mlperf_train.api.Facts")
    if problem := name_problem(facts.family):
        raise InputError(problem)
    if facts != Facts(facts.family, facts.metric, facts.higher_is_better, facts.target, facts.runs):
        raise InputError("its facts may state only the name, metric, higher_is_better, target and runs")
    requirements = {
        "metric must be a name": isinstance(facts.metric, str) and facts.metric.strip(),
        "higher_is_better must be True or False": isinstance(facts.higher_is_better, bool),
        "target must be a finite number": isinstance(facts.target, int | float) and math.isfinite(facts.target),
        "runs must be a whole number above 0": facts.runs is None or (isinstance(facts.runs, int) and facts.runs > 0),
    }
    if unmet := [requirement for requirement, met in requirements.items() if not met]:
        raise InputError(f"in its facts, {unmet[0]}")


def _complete_settings(kind: Any, family: str) -> None:
    """Make the user's classes dataclasses. Without that, or without an annotation, a new default would be ignored."""
    kind.family = family
    for each in reversed(kind.__mro__):
        if issubclass(each, DatasetSettings) and "__dataclass_fields__" not in vars(each):
            dataclass(frozen=True)(each)
    for item in fields(kind):
        if item.name.upper() in _SHELLS_NAMES or item.name != item.name.lower():
            raise InputError(
                f"a setting cannot be called {item.name}: use a lower-case name that no shell variable has"
            )
        if kind_of(kind, item.name) not in (bool, int, float, str, Path):
            raise InputError(f"the setting {item.name} must be a bool, int, float, str or Path, and may also be None")
        if getattr(kind, item.name, item.default) != item.default:
            raise InputError(f"the new default of {item.name} needs an annotation, as in `lr: float = 0.1`")
