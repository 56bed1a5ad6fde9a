"""Load a user's benchmark from an installed package or from a Python file. Only the one that is asked for loads."""

import hashlib
import inspect
import math
import os
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mlperf_train.errors import InputError, users_code
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.rules.facts import FACTS, Facts

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "mlperf_train.benchmarks"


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
    return address.endswith(".py") or (address.partition("/")[0] not in FACTS and address in installed())


def full_address(address: str) -> str:
    return os.path.realpath(os.path.expanduser(address)) if address.endswith(".py") else address  # noqa: PTH111


def load_plug_in(address: str) -> str:
    """Return the benchmark's name. Raise InputError if it cannot be loaded or does not keep to the interface."""
    from mlperf_train.config.own_settings import complete_settings  # It needs the registry, which imports this module.

    is_file, address = address.endswith(".py"), full_address(address)
    if known := next((family for family, each in LOADED.items() if each.address == address), None):
        return known
    with users_code(address), redirect_stdout(sys.stderr):  # Standard output is for results.
        module = _import_file(Path(address)) if is_file else _import_installed(address)
        _check_exports(module)
        _check_facts(facts := module.SETTINGS.facts)
        if not is_file and facts.family != address:
            raise InputError(f"its facts call it {facts.family}, and must use the name of its entry point")
        complete_settings(module.SETTINGS, module.BENCHMARK)
    LOADED[facts.family] = PlugIn(address, module)
    return facts.family


def naming_a_failing_plug_in(address: str) -> AbstractContextManager[None]:
    """Wrap a whole command, since the user's code also runs in backward passes and optimizer steps."""
    return users_code(address, among_ours=True) if address and is_plug_in(address) else nullcontext()


def code_digest(family: str) -> str | None:
    """Return the digest of a user's module. It does not cover the modules that this one imports."""
    if not (plug_in := LOADED.get(family)):
        return None
    return hashlib.sha256(Path(str(plug_in.module.__file__)).read_bytes()).hexdigest()[:12]


def _import_installed(name: str) -> ModuleType:
    first, *others = installed()[name]
    if other := next((entry for entry in others if entry.module != first.module), None):
        raise InputError(f"both {first.module} and {other.module} register that name; uninstall one")
    return import_module(first.module)


def _import_file(path: Path) -> ModuleType:
    """As with `python FILE`, the file can import its neighbours."""
    if not path.is_file():
        raise InputError("there is no such file")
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


def _check_exports(module: ModuleType) -> None:
    from mlperf_train.interface.own_benchmark import OwnBenchmark

    for export, base in {"SETTINGS": DatasetSettings, "BENCHMARK": OwnBenchmark}.items():
        if not (inspect.isclass(found := getattr(module, export, None)) and issubclass(found, base)):
            raise InputError(f"it must set {export} to its subclass of mlperf_train.api.{export.title()}")
    if missing := sorted(module.BENCHMARK.__abstractmethods__):
        raise InputError(f"{module.BENCHMARK.__name__} lacks the method(s) {', '.join(missing)}")


def _check_facts(facts: Any) -> None:
    from mlperf_train.rules.goals import name_problem  # It is imported late so that other commands start sooner.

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
