"""Make a user's settings class usable, and refuse what would be ignored or could not be stored."""

import inspect
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mlperf_train.config.dialects.translate import SHARED_NAMES
from mlperf_train.config.dialects.unknown_names import is_job_variable, is_library_variable, is_read_at_start, synonym
from mlperf_train.errors import InputError
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.settings_parser import kind_of, parse_settings

# A setting is read from the environment and exported by the resolved config, so it must not be one of these.
_SHELLS_NAMES = (
    r"USER|LOGNAME|SHELL|TERM|(OLD)?PWD|E?UID|GROUPS|RANDOM|SECONDS|LINES|COLUMNS|DISPLAY|EDITOR|LANGUAGE|ENV|IFS|NAME"
    r"|HOST(NAME)?|SIZE|(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)"
)
_OUR_ATTRIBUTES = {*dir(DatasetSettings), "family", "defined_by"}


def complete_settings(kind: Any, benchmark: type) -> None:
    """Make the user's classes dataclasses. Without that, or without an annotation, a new default would be ignored."""
    for each in reversed(kind.__mro__):
        if issubclass(each, DatasetSettings) and "__dataclass_fields__" not in vars(each):
            if "facts" in inspect.get_annotations(each):
                raise InputError("`facts` is not a setting: leave out its annotation")
            dataclass(frozen=True)(each)
    ours, defaults = DatasetSettings.names(), {}
    for item in fields(kind):
        name, found = item.name, kind_of(kind, item.name)
        if name.upper() not in ours or not name.islower():
            _check_name(name)
        elif found is not (wanted := kind_of(DatasetSettings, name)):
            raise InputError(f"the engine has a setting {name}, of type {wanted.__name__}: use that, or another name")
        if found not in (bool, int, float, str, Path):
            raise InputError(f"the setting {name} must be a bool, int, float, str or Path, and may also be None")
        if getattr(kind, name, None) != item.default:
            raise InputError(f"the default of {name} must be a value with an annotation, as in `lr: float = 0.1`")
        if isinstance(item.default, str) and item.default != item.default.strip():
            raise InputError(f"the default of {name} must not start or end with a space, which a config cannot hold")
        if item.default not in (None, getattr(DatasetSettings, name, None)):
            defaults[name.upper()] = str(item.default)
    kind.family, kind.defined_by = kind.facts.family, benchmark
    parse_settings(kind, defaults)  # The stored config of a run must be valid.


def _check_name(name: str) -> None:
    upper, ours = name.upper(), DatasetSettings.names()
    meant = SHARED_NAMES.get(upper) or synonym(upper, [each for each in ours if each != "DATADIR"])
    if meant := meant or next((each for each in ours if each.replace("_", "") == upper.replace("_", "")), None):
        raise InputError(f"the engine would ignore a setting called {name}: its own is {meant.lower()}")
    of_others = is_job_variable(upper) or is_library_variable(upper) or is_read_at_start(upper)
    if name in _OUR_ATTRIBUTES or of_others or re.fullmatch(_SHELLS_NAMES, upper):
        raise InputError(f"a setting cannot be called {name}, since the engine, a shell or a library uses that name")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(f"the setting {name} must be named with lower-case letters, digits and underscores")
