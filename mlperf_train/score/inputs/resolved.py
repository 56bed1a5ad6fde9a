"""Read the resolved configs that `mlperf-train run` stores beside its logs. They are parsed, never executed."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlperf_train.config.resolved import HEADER_PATTERN
from mlperf_train.errors import InputError
from mlperf_train.mllog.records import Log
from mlperf_train.score.inputs.files import Files
from mlperf_train.score.inputs.log_files import stem_of


class Resolved(NamedTuple):
    version: str
    settings: dict[str, str]


def resolved_configs(files: Files, logs: Sequence[Log]) -> dict[Path, Resolved]:
    """Return the configs of one folder's logs, by log path. A config must have its log's number and seed."""
    found, names = {}, set(files.listing(logs[0].path.parent).files if logs else ())
    for log in logs:
        name = f"config_{stem_of(log.path.name).lower().removeprefix('result_')}.sh"
        with suppress(InputError, ValueError):
            text = files.read_text(log.path.with_name(name)) if name in names else ""
            if header := HEADER_PATTERN.match(text):
                exports = (word.partition("=") for word in shlex.split(text, comments=True))
                settings = {name: value for name, sign, value in exports if sign}
                if settings.get("SEED") == str(log.value("seed")):
                    found[log.path] = Resolved(header[1], settings)
    return found
