"""From the command line's CONFIG, `--config` and `--set` to typed settings."""

import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from mlperf_train.dialects import Source, lacking_feature, translate, translated_names
from mlperf_train.errors import InputError
from mlperf_train.rules.facts import FACTS
from mlperf_train.settings import Settings, parse_settings
from mlperf_train.shell import Sourced, source

_SHIPPED = Path(__file__).parent / "configs"
# Names for the job, not the run: run.sub's, and those by which a shipped config remembers its defaults.
_JOB_NAMES = (
    "BENCHMARK CONT WALLTIME WALLTIME_RUNANDTIME WALLTIME_MINUTES SEGMENT SEED_BASE DATESTAMP "
    "CHECK_COMPLIANCE MLPERF_RULESET MASTER_PORT SLURM_MPI_TYPE MASTER_ADDR "
    "MLPERF_SYSTEM_NAME MLPERF_CLUSTER_NAME CONTAINER_RUNTIME EXTRA_MOUNTS MLPERF_PYTHON CHECK_PLAN "
    "RUN_AND_TIME DEFAULT_NEXP DEFAULT_MODEL DEFAULT_NUMEPOCHS"
)


@dataclass(frozen=True)
class Config:
    settings: Settings
    filename: str
    notes: list[str]


def shipped_configs() -> dict[str, Path]:
    paths = sorted(_SHIPPED.glob("*/config_*.sh"))
    return {f"{path.parent.name}/{path.stem.removeprefix('config_')}": path for path in paths}


def load_config(name: str, file: Path | None = None, assignments: Sequence[str] = ()) -> Config:
    """The environment, then the file, as `source FILE` would leave them, then the assignments."""
    family, file = _locate(name, file)
    kind: type[Settings] = import_module(f"mlperf_train.benchmarks.{family}.settings").SETTINGS
    known = [*kind.names(), *translated_names(family)]
    overrides = dict(_split_assignment(assignment, family, known) for assignment in assignments)
    sourced = _read(file, family, known)
    notes = _file_notes(file, sourced, family, known, overrides.keys()) if file else []
    sources = dict.fromkeys(sourced.assigned, Source.FILE) | dict.fromkeys(overrides, Source.SET)
    translation = translate(family, kind.names(), sourced.variables | overrides, sources)
    try:
        settings = parse_settings(kind, translation.texts)
    except InputError as error:
        written = [f"{ours} is {theirs}" for ours, theirs in translation.respelled.items() if f"{ours}=" in str(error)]
        raise InputError(f"{error} (here {', '.join(written)})" if written else str(error)) from None
    return Config(settings, file.name if file else "environment", notes + translation.notes)


def _locate(name: str, file: Path | None) -> tuple[str, Path | None]:
    shipped = shipped_configs()
    if name in FACTS:
        return name, file
    if name not in shipped:
        if Path(name).is_file():
            raise InputError(f"{name} is a file: name its benchmark first, as in `resnet --config {name}`")
        choices = [*shipped, *FACTS]
        raise InputError(f"there is no config {name}.{_suggestion(name, choices)} Choose from: {', '.join(choices)}")
    family = name.partition("/")[0]
    if file:
        raise InputError(f"give either {name} or `{family} --config {file}`, not both")
    return family, shipped[name]


def _read(file: Path | None, family: str, known: list[str]) -> Sourced:
    if not file:
        if (exported := os.environ.get("BENCHMARK")) in FACTS and exported != family:
            raise InputError(f"the exported config is of {exported}, not of {family}: source one, or unset BENCHMARK")
        return Sourced(dict(os.environ), set(), [])
    sourced = source(file, os.environ, watched=[*known, "BENCHMARK"])
    if "BENCHMARK" in sourced.assigned and sourced.variables["BENCHMARK"] != family:
        raise InputError(f"{file} is a config of {sourced.variables['BENCHMARK']}, not of {family}")
    return sourced


def _file_notes(file: Path, sourced: Sourced, family: str, known: list[str], overridden: Iterable[str]) -> list[str]:
    texts = sourced.variables
    notes = [f"{file.name}: ignored {line}" for line in sourced.stray_lines]
    others = sourced.assigned - {*known, *_JOB_NAMES.split()}
    if unused := sorted(name for name in others if not lacking_feature(name)):
        hints = "".join(_suggestion(name, known, cutoff=0.85) for name in unused)
        notes.append(f"{file.name}: these names have no effect on {family}: {', '.join(unused)}.{hints}")
    exported = [name for name in known if os.environ.get(name) and name not in overridden]
    if taken := [f"{name}={texts[name]}" for name in exported if texts.get(name) == os.environ[name]]:
        notes.append(f"from the environment: {', '.join(taken)}")
    if lost := [name for name in exported if texts.get(name) != os.environ[name]]:
        notes.append(f"{file.name} overrides the exported {', '.join(lost)}; --set wins over the file")
    return notes


def _split_assignment(assignment: str, family: str, known: list[str]) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise InputError(f"--set {assignment} needs the form NAME=VALUE")
    if name.strip() not in known and not lacking_feature(name.strip()):
        raise InputError(f"{family} has no setting {name}.{_suggestion(name, known)}")
    return name.strip(), value


def _suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""
