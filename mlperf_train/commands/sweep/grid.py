"""Turn `--vary` into the points of a grid, each with its checked config."""

import math
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from urllib.parse import quote

from mlperf_train.config.load import Config, load_config
from mlperf_train.errors import InputError
from mlperf_train.settings import Settings

MAX_POINTS = 256
_LONGEST_FOLDER_NAME = 255
_CANNOT_VARY = {
    **dict.fromkeys(("TARGET", "TARGET_LOG_PPL", "MINI"), "times to different targets cannot be ranked"),
    **dict.fromkeys(("SEED", "SEED_BASE", "SEEDS", "NEXP"), "--runs repeats every point with other seeds"),
    **dict.fromkeys(("LOGDIR", "SAVE_DIR", "CHECKPOINT_DIR"), "every point gets its own folder there"),
}

Values = Mapping[str, str]


@dataclass(frozen=True)
class Base:
    """The config that the points change."""

    name: str
    file: Path | None
    assignments: Sequence[str]

    @property
    def given(self) -> set[str]:
        return {assignment.partition("=")[0].strip() for assignment in self.assignments}

    def load(self, values: Values) -> Config:
        return load_config(self.name, self.file, [*self.assignments, *map("=".join, values.items())])


def read_grid(variations: Sequence[str], given: set[str]) -> list[Values]:
    axes: dict[str, list[str]] = {}
    for variation in variations:
        name, equals, listing = (part.strip() for part in variation.partition("="))
        values = [value.strip() for value in listing.split(",") if value.strip()]
        if not (name and equals and values):
            raise InputError(f"--vary {variation} needs the form NAME=VALUE,VALUE")
        if name in axes:
            raise InputError(f"--vary names {name} twice: put all its values in one list")
        if name in _CANNOT_VARY:
            raise InputError(f"{name} cannot vary: {_CANNOT_VARY[name]}")
        if name in given:
            raise InputError(f"{name} cannot vary, because --set or another flag gives its value")
        axes[name] = values
    require_size(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def require_size(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(f"the sweep would have {points:,} points, and the limit is {MAX_POINTS}")


def load_points(base: Base, grid: Sequence[Values]) -> dict[str, tuple[Values, Config]]:
    """Return each point by its folder's name, with its values in the one form that all their spellings share."""
    points: dict[str, tuple[Values, Config]] = {}
    seen: dict[Settings, Values] = {}
    for typed in grid:
        try:
            config = base.load(typed)
        except InputError as fault:
            raise InputError(f"{label(typed)}: {fault}") from None
        if (twin := seen.setdefault(config.settings, typed)) is not typed:
            raise InputError(f"{label(twin)} and {label(typed)} are the same point: leave one out")
        if config.settings.quality_target != next(iter(seen)).quality_target:
            raise InputError(f"{label(typed)} changes the target, and {_CANNOT_VARY['TARGET']}")
        texts = texts_of(config.settings)
        values = {name: _plain(name, text, texts) for name, text in typed.items()}
        points[_folder_name(values)] = values, config
    return points


def texts_of(settings: Settings) -> dict[str, str]:
    exports = (word.partition("=") for word in shlex.split(settings.as_shell()))
    return {name: text for name, sign, text in exports if sign}


def label(values: Values) -> str:
    return " ".join(f"{name}={shlex.quote(text)}" for name, text in values.items())


def _plain(name: str, text: str, texts: Values) -> str:
    """Another trainer's name, such as GBS, has no value among the settings."""
    if name in texts:
        with suppress(ValueError):
            return texts[name].removesuffix(".0") if texts[name] == str(float(text)) else texts[name]
        return texts[name]
    with suppress(ValueError):
        return str(float(text)).removesuffix(".0")
    return text


def _folder_name(values: Values) -> str:
    """Values are escaped as in a URL, so that a path stays one name. A container could not mount a comma."""
    name = "+".join(f"{name}={quote(values[name], safe='', errors='surrogateescape')}" for name in sorted(values))
    if len(name) > _LONGEST_FOLDER_NAME:
        raise InputError(f"{label(values)} is too long to name a folder: shorten the values, as with links to paths")
    return name
