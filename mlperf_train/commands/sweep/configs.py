"""Write a point as a config that stands alone, for `run --config` or for `source` and sbatch."""

import os
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from mlperf_train.commands.plan.written import is_of_the_site, job_variables
from mlperf_train.commands.sweep.grid import texts_of
from mlperf_train.config.dialects.translate import translated_names
from mlperf_train.config.registry import address_of
from mlperf_train.config.shell import Sourced
from mlperf_train.errors import printable
from mlperf_train.host.writing import write_file
from mlperf_train.settings import Settings

_TIME_LIMITS = ("WALLTIME", "WALLTIME_RUNANDTIME", "WALLTIME_MINUTES", "SEGMENT")


def config_text(settings: Settings, sourced: Sourced, given: Collection[str], comments: Sequence[str]) -> str:
    """A site's setting that nobody chose is left out, since run.sub has its own defaults, as for CLEAR_CACHES."""
    usual, stated = texts_of(type(settings)()), {*given, *filter(sourced.variables.get, sourced.variables)}
    texts = {
        name: text
        for name, text in texts_of(settings).items()
        if not is_of_the_site(name) or name in stated or text != usual.get(name)
    }
    limits = {name: text for name in _TIME_LIMITS if (text := sourced.variables.get(name))}
    for_the_job = {name: text for name, text in job_variables(sourced).items() if name not in settings.names()}
    exports = {"BENCHMARK": address_of(settings.family)} | texts | for_the_job | limits
    foreign = {*translated_names(settings.family), *settings.library_variables()} - exports.keys()
    lines = [
        "# shellcheck shell=bash",
        *(f"# {' '.join(printable(comment).split())}" for comment in comments),
        f"unset {' '.join(sorted(foreign))}",  # Another config may have exported these.
        *(f"export {name}={shlex.quote(text)}" for name, text in exports.items()),
    ]
    return "\n".join(lines) + "\n"


def write_numbered(folder: Path, stem: str, text: str) -> Path:
    """Nothing is overwritten: a text that differs from the latest gets the next number."""
    numbers = (path.stem.removeprefix(f"{stem}_") for path in folder.glob(f"{stem}_*.sh"))
    latest = max((int(number) for number in numbers if number.isdecimal()), default=0)
    path, content = folder / f"{stem}_{latest}.sh", os.fsencode(text)
    if not (path.is_file() and path.read_bytes() == content):
        write_file(path := folder / f"{stem}_{latest + 1}.sh", content)
    return path
