"""Turn the command line's CONFIG, `--config` and `--set` into typed settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlperf_train.config.dialects.device import graphs_are_optional
from mlperf_train.config.dialects.translate import spellings, translate, translated_names
from mlperf_train.config.dialects.unknown_names import reject_mistaken_settings, suggestion, unrecognized
from mlperf_train.config.dialects.unsupported import is_unsupported, report_unsupported
from mlperf_train.config.exports import environment_changes, exported_meanwhile
from mlperf_train.config.notes import file_notes
from mlperf_train.config.plug_ins import installed, is_plug_in, load_plug_in, naming_a_failing_plug_in
from mlperf_train.config.registry import address_of, families, family_at, settings_class
from mlperf_train.config.shell import Sourced, source
from mlperf_train.errors import InputError, SettingError
from mlperf_train.interface.dialect import Source, Translation
from mlperf_train.settings import Settings
from mlperf_train.settings_parser import parse_settings

_SHIPPED = Path(__file__).parents[1] / "configs"
_PATHS = ("DATADIR", "EVALDIR", "LOGDIR", "SAVE_DIR", "CHECKPOINT_DIR", "MODEL")


@dataclass(frozen=True)
class Config:
    settings: Settings
    filename: str
    notes: list[str]
    # What `source` would change in the environment, apart from our settings. None unsets. Values may be secrets.
    exports: dict[str, str | None] = field(default_factory=dict, repr=False)
    superseded: list[str] = field(default_factory=list)  # Names that another spelling overrides.


def shipped_configs() -> dict[str, Path]:
    paths = sorted(_SHIPPED.glob("*/config_*.sh"))
    return {f"{path.parent.name}/{path.stem.removeprefix('config_')}": path for path in paths}


def load_config(name: str, file: Path | None = None, assignments: Sequence[str] = ()) -> Config:
    """Read the environment, then the file as `source FILE` would, then the assignments. The later value wins."""
    family, file = _locate(name, file)
    kind = settings_class(family)
    known = [*kind.names(), *translated_names(family)]
    overrides = dict(_split_assignment(assignment, family, known) for assignment in assignments)
    sourced = _read(file, family, known)
    config = _translate_and_check(family, sourced, overrides, has_file=file is not None)
    with naming_a_failing_plug_in(name):
        settings = _drop_unusable_graphs(_drop_unwanted_fp4(_parse(kind, config, sourced.folder), config), config)
    exports = environment_changes(sourced, settings, known)
    notes = file_notes(file, sourced, config, known) if file else []
    return Config(settings, file.name if file else "environment", notes + config.notes, exports, config.superseded)


def benchmark_and_file(name: str, file: Path | None = None) -> tuple[str, Path | None]:
    """A CONFIG that is a shell file stands for `BENCHMARK --config FILE`, if the file exports BENCHMARK."""
    if file or not (name.endswith(".sh") and Path(name).is_file()):
        return name, file
    sourced = source(Path(name), os.environ, ["BENCHMARK"])
    return (sourced.variables["BENCHMARK"], Path(name)) if "BENCHMARK" in sourced.assigned else (name, None)


def _locate(name: str, file: Path | None) -> tuple[str, Path | None]:
    if file and is_plug_in(name):
        with exported_meanwhile(source(file, os.environ)):
            return load_plug_in(name), file
    shipped = shipped_configs()
    if name not in shipped and (family := family_at(name)):
        return family, file
    if name not in shipped:
        if Path(name).is_file():
            raise InputError(f"{name} is a file: name its benchmark first, as in `BENCHMARK --config {name}`")
        choices = [*shipped, *families(), *installed()]
        raise InputError(f"there is no config {name}.{suggestion(name, choices)} Choose from: {', '.join(choices)}")
    family = name.partition("/")[0]
    if file:
        raise InputError(f"give either {name} or `{family} --config {file}`, not both")
    return family, shipped[name]


def _split_assignment(assignment: str, family: str, known: list[str]) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise InputError(f"--set {assignment} needs the form NAME=VALUE")
    if name.strip() not in known and not is_unsupported(family, name.strip()):
        raise InputError(f"{family} has no setting {name}.{suggestion(name, known)}")
    return name.strip(), value


def _read(file: Path | None, family: str, known: list[str]) -> Sourced:
    if not file:
        if (exported := os.environ.get("BENCHMARK", "")) and _names_another(exported, family, unless_unknown=True):
            raise InputError(f"the exported config is of {exported}, not of {family}: source one, or unset BENCHMARK")
        return Sourced(dict(os.environ))
    sourced = source(file, os.environ, known)
    if "BENCHMARK" in sourced.assigned and _names_another(sourced.variables["BENCHMARK"], family):
        raise InputError(f"{file} is a config of {sourced.variables['BENCHMARK']}, not of {family}")
    return sourced


def _names_another(address: str, family: str, unless_unknown: bool = False) -> bool:
    """This loads nothing. A benchmark's file may have moved since a config named it, so only its name counts."""
    if address == family or Path(address).name == Path(address_of(family)).name:
        return False
    return not unless_unknown or address in families() or is_plug_in(address)


def _translate_and_check(family: str, sourced: Sourced, overrides: Mapping[str, str], has_file: bool) -> Translation:
    """Without a file, the environment is the config, so every name in it is checked."""
    settings = settings_class(family).names()
    known = {name: name for name in [*settings, *translated_names(family)]} | spellings(family)
    temporaries = (sourced.unexported & sourced.used) - {*settings}
    texts = {name: text for name, text in sourced.variables.items() if name not in temporaries} | dict(overrides)
    sources = dict.fromkeys(sourced.assigned, Source.FILE) | dict.fromkeys(overrides, Source.SET)
    config = Translation(family, texts, sources)
    others = texts.keys() - known.keys()
    in_config = others & sources.keys() if has_file else others
    translate(config)
    report_unsupported(config, others, in_config)
    reject_mistaken_settings(config, unrecognized(family, in_config - sourced.used), known)
    return config


def _parse(kind: type[Settings], config: Translation, folder: Path | None) -> Settings:
    texts = dict(config.texts)
    for name in _PATHS:  # If the file ran `cd`, its relative paths start in that folder.
        if folder and config.get(name) and config.source(name) < Source.SET and not texts[name].startswith("~"):
            path = folder / config.get(name)
            texts[name] = str(path) if name != "MODEL" or path.exists() else texts[name]
    try:
        return parse_settings(kind, texts)
    except SettingError as error:
        written = [f"{ours} is {theirs}" for ours, theirs in config.respelled.items() if ours in error.names]
        if not written:
            raise
        raise SettingError(f"{error} (here {', '.join(written)})", *error.names) from None


def _drop_unwanted_fp4(settings: Settings, config: Translation) -> Settings:
    """Turn off the FP4 that a config chose, and its FP8 attention, if the user asks for something that excludes it."""
    obstacles = {
        "FP8=0": not settings.fp8,
        "FP8_PROVIDER=torch": settings.fp8_provider == "torch",
        "CUDA_GRAPHS=1": settings.cuda_graphs,
        f"DEVICE={settings.device}": settings.device in ("cpu", "hpu"),
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    is_set = config.source("FP4") == Source.SET
    unwanted = not settings.fp4 if is_set else settings.fp4 and obstacle
    if not (unwanted and config.is_on("DEFAULT_FP4")):
        return settings
    if not is_set:
        config.notes.append(f"the config's FP4=1 is off, because of {obstacle}")
    attention = settings.fp8_attention and config.source("FP8_ATTENTION") == Source.SET
    return replace(settings, fp4=False, fp8_attention=attention)


def _drop_unusable_graphs(settings: Settings, config: Translation) -> Settings:
    """Turn off the CUDA graphs that a config chose, if the user asks for something that does not work with them."""
    on_other_device = f"DEVICE={settings.device}" if settings.device in ("cpu", "hpu") else None
    obstacle = on_other_device or settings.needs_transformer_engine() or settings.graph_obstacle()
    if not (settings.cuda_graphs and obstacle and graphs_are_optional(config)):
        return settings
    config.notes.append(f"the config's CUDA_GRAPHS=1 is off, because of {obstacle}")
    return replace(settings, cuda_graphs=False)
