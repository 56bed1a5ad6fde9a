"""Convert the texts of a config's variables to typed settings."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from math import inf, isnan
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from mlperf_train.errors import SettingError
from mlperf_train.settings import Settings, SettingsT, setting

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def parse_settings(kind: type[SettingsT], texts: Mapping[str, str]) -> SettingsT:
    """Convert a config's variables to settings. An empty value means the default, as it does in the shell."""
    values = {}
    for item in fields(kind):
        if text := texts.get(name := item.name.upper(), "").strip():
            try:
                values[item.name] = _parse(kind_of(kind, item.name), _limits(kind, item.name), text)
            except ValueError as requirement:
                raise SettingError(f"{name}={text} must be {requirement}", name) from None
    return kind(**values)


def kind_of(settings: type[Settings], name: str) -> Any:
    """Return the type of a field, without None."""
    hint = _type_hints(settings)[name]
    kinds = [each for each in get_args(hint) if each is not NoneType] if get_origin(hint) in (UnionType, Union) else []
    return kinds[0] if len(kinds) == 1 else hint


_type_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def _limits(settings: type[Settings], name: str) -> Mapping[str, Any]:
    """A subclass that only changes a field's default keeps its limits."""
    declared = (vars(each).get("__dataclass_fields__", {}).get(name) for each in settings.__mro__)
    return next((item.metadata for item in declared if item and item.metadata), setting(None, below=inf).metadata)


def _parse(kind: Any, limits: Mapping[str, Any], text: str) -> Any:
    """Convert one value, or raise a ValueError that says what the value must be."""
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if kind is Path:
        return path
    if limits.get("may_be_path"):
        return str(path) if path.exists() or Path(f"{path}.index").exists() else text
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError("1 or 0")
        return _BOOLEANS[text.lower()]
    if kind is str:
        choices = limits.get("choices")
        if choices and text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower() if choices else text
    return _parse_number(int if kind is int else float, text, limits)


def _parse_number(kind: type[int] | type[float], text: str, limits: Mapping[str, Any]) -> float:
    try:
        number = kind(text)
        if isnan(number):
            raise ValueError
    except (ValueError, OverflowError):
        raise ValueError("a whole number" if kind is int else "a number, such as 0.5") from None
    if number >= limits["below"]:
        raise ValueError(f"below {limits['below']}")
    if number < limits["at_least"]:
        raise ValueError(f"at least {limits['at_least']}")
    if number <= limits["above"]:
        raise ValueError(f"above {limits['above']}")
    return number
