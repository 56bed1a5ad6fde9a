"""From the command line's CONFIG, `--config` and `--set` to typed settings."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlperf_train.config.dialects.device import graphs_may_yield
from mlperf_train.config.dialects.translate import spellings, translate, translated_names
from mlperf_train.config.dialects.unknown_names import (
    is_library_variable,
    is_read_at_start,
    refuse_meant_as_settings,
    suggestion,
)
from mlperf_train.config.dialects.unsupported import is_lacking, report_lacking
from mlperf_train.config.registry import settings_class
from mlperf_train.config.shell import Sourced, source
from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Source, Translation
from mlperf_train.rules.facts import FACTS
from mlperf_train.settings import Settings, parse_settings

_SHIPPED = Path(__file__).parents[1] / "configs"
# Names for the job, not the run: run.sub's, and those by which a shipped config remembers its defaults.
_JOB_NAMES = (
    r"BENCHMARK|CONT|WALLTIME(_RUNANDTIME|_MINUTES)?|SEGMENT|SEED_BASE|DATESTAMP|CHECK_(COMPLIANCE|PLAN)|SLURM_MPI_TYPE"
    r"|MASTER_(ADDR|PORT)|MLPERF_(RULESET|SYSTEM_NAME|CLUSTER_NAME|PYTHON)|CONTAINER_RUNTIME|EXTRA_MOUNTS|RUN_AND_TIME"
    r"|DEFAULT_(NEXP|MODEL|NUMEPOCHS|PRECISION|CUDA_GRAPHS)|TRIAL(_SEED|_PORT)?|SETTING_NAMES"
)
# A launcher sets these after `source`, so a file's values must not replace its own.
_LAUNCHER_NAMES = r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
_PATHS = ("DATADIR", "EVALDIR", "LOGDIR", "SAVE_DIR", "MODEL")


@dataclass(frozen=True)
class Config:
    settings: Settings
    filename: str
    notes: list[str]
    # What `source` would change in the environment, apart from our own settings; None unsets. It may hold secrets.
    exports: dict[str, str | None] = field(default_factory=dict, repr=False)
    superseded: list[str] = field(default_factory=list)  # Names that lost to another spelling.


def shipped_configs() -> dict[str, Path]:
    paths = sorted(_SHIPPED.glob("*/config_*.sh"))
    return {f"{path.parent.name}/{path.stem.removeprefix('config_')}": path for path in paths}


def load_config(name: str, file: Path | None = None, assignments: Sequence[str] = ()) -> Config:
    """The environment, then the file, as `source FILE` would leave them, then the assignments."""
    family, file = _locate(name, file)
    kind = settings_class(family)
    known = [*kind.names(), *translated_names(family)]
    overrides = dict(_split_assignment(assignment, family, known) for assignment in assignments)
    sourced = _read(file, family, known)
    config = _translated(family, sourced, overrides, whole_environment=file is None)
    settings = _without_graphs_in_vain(_parse(kind, config, sourced.folder), config)
    exports = _exports(sourced, settings, known)
    notes = _file_notes(file, sourced, config, known) if file else []
    return Config(settings, file.name if file else "environment", notes + config.notes, exports, config.superseded)


def _locate(name: str, file: Path | None) -> tuple[str, Path | None]:
    shipped = shipped_configs()
    if name in FACTS:
        return name, file
    if name not in shipped:
        if Path(name).is_file():
            raise InputError(f"{name} is a file: name its benchmark first, as in `resnet --config {name}`")
        choices = [*shipped, *FACTS]
        raise InputError(f"there is no config {name}.{suggestion(name, choices)} Choose from: {', '.join(choices)}")
    family = name.partition("/")[0]
    if file:
        raise InputError(f"give either {name} or `{family} --config {file}`, not both")
    return family, shipped[name]


def _split_assignment(assignment: str, family: str, known: list[str]) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise InputError(f"--set {assignment} needs the form NAME=VALUE")
    if name.strip() not in known and not is_lacking(family, name.strip()):
        raise InputError(f"{family} has no setting {name}.{suggestion(name, known)}")
    return name.strip(), value


def _read(file: Path | None, family: str, known: list[str]) -> Sourced:
    if not file:
        if (exported := os.environ.get("BENCHMARK")) in FACTS and exported != family:
            raise InputError(f"the exported config is of {exported}, not of {family}: source one, or unset BENCHMARK")
        return Sourced(dict(os.environ))
    sourced = source(file, os.environ, known)
    if "BENCHMARK" in sourced.assigned and sourced.variables["BENCHMARK"] != family:
        raise InputError(f"{file} is a config of {sourced.variables['BENCHMARK']}, not of {family}")
    return sourced


def _translated(family: str, sourced: Sourced, overrides: Mapping[str, str], whole_environment: bool) -> Translation:
    """Without a file the environment is the config, so all of its names are examined."""
    settings = settings_class(family).names()
    helpers = (sourced.unexported & sourced.used) - {*settings}
    texts = {name: text for name, text in sourced.variables.items() if name not in helpers} | dict(overrides)
    sources = dict.fromkeys(sourced.assigned, Source.FILE) | dict.fromkeys(overrides, Source.SET)
    config = Translation(family, texts, sources)
    others = texts.keys() - {*settings, *translated_names(family)}
    meant = others if whole_environment else others & sources.keys()
    translate(config, settings)
    report_lacking(config, others, meant)
    known = {name: name for name in [*settings, *translated_names(family)]} | spellings(family)
    of_others = {name for other in FACTS for name in settings_class(other).names()}
    refuse_meant_as_settings(config, _strangers(family, meant - sourced.used), known, of_others)
    return config


def _strangers(family: str, names: set[str]) -> set[str]:
    return {name for name in names if not is_lacking(family, name) and not re.fullmatch(_JOB_NAMES, name)}


def _parse(kind: type[Settings], config: Translation, folder: Path | None) -> Settings:
    texts = dict(config.texts)
    for name in _PATHS:  # After a file's `cd`, a relative path starts there.
        if folder and config.get(name) and config.source(name) < Source.SET and not texts[name].startswith("~"):
            path = folder / config.get(name)
            texts[name] = str(path) if name != "MODEL" or path.exists() else texts[name]
    try:
        return parse_settings(kind, texts)
    except InputError as error:
        written = [f"{ours} is {theirs}" for ours, theirs in config.respelled.items() if f"{ours}=" in str(error)]
        raise InputError(f"{error} (here {', '.join(written)})" if written else str(error)) from None


def _without_graphs_in_vain(settings: Settings, config: Translation) -> Settings:
    """A config's graphs give way to what the user asks for and they do not combine with."""
    on_other_device = f"DEVICE={settings.device}" if settings.device in ("cpu", "hpu") else None
    obstacle = on_other_device or settings.needs_transformer_engine()
    if not (settings.cuda_graphs and obstacle and graphs_may_yield(config)):
        return settings
    config.notes.append(f"the config's CUDA_GRAPHS=1 is off, because of {obstacle}")
    return replace(settings, cuda_graphs=False)


def _exports(sourced: Sourced, settings: Settings, known: list[str]) -> dict[str, str | None]:
    after: dict[str, str | None] = {name: None for name in os.environ if is_library_variable(name)}
    after |= {name: text for name, text in sourced.variables.items() if name not in sourced.unexported}
    for name in list(after):
        launchers = re.fullmatch(_LAUNCHER_NAMES, name) and (name in os.environ or not name.startswith("MASTER_"))
        if (
            name in known
            or launchers
            or is_read_at_start(name)
            or re.fullmatch("DEFAULT_.*|BENCHMARK|.*_SOURCED", name)
        ):
            del after[name]
    after |= {name: text or None for name, text in settings.library_variables().items()}
    return {name: text for name, text in after.items() if os.environ.get(name) != text}


def _file_notes(file: Path, sourced: Sourced, config: Translation, known: list[str]) -> list[str]:
    texts, family = sourced.variables, config.family
    notes = [f"{file.name}: ignored {line}" for line in sourced.stray_lines]
    others = _strangers(family, sourced.assigned - {*known})
    if early := sorted(name for name in others - sourced.unexported if is_read_at_start(name)):
        notes.append(f"{file.name}: these names work only if you source the file first: {', '.join(early)}")
    read = {name for name in others - sourced.unexported if is_library_variable(name)}
    if unused := sorted(others - read - sourced.used - {*early}):
        hints = "".join(suggestion(name, known, cutoff=0.85) for name in unused)
        notes.append(f"{file.name}: these names have no effect on {family}: {', '.join(unused)}.{hints}")
    exported = [name for name in known if os.environ.get(name) and config.source(name) < Source.SET]
    lost = [name for name in exported if texts.get(name) != os.environ[name] or name in config.superseded]
    if taken := [f"{name}={texts[name]}" for name in exported if name not in lost and name in config.texts]:
        notes.append(f"from the environment: {', '.join(taken)}")
    if lost:
        notes.append(f"{file.name} overrides the exported {', '.join(lost)}; --set wins over the file")
    return notes
