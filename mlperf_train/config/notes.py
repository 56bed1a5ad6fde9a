"""Tell the user which lines of a config file have no effect, and how the file combines with the environment."""

import os
from pathlib import Path

from mlperf_train.config.dialects.unknown_names import is_library_variable, is_read_at_start, suggestion, unrecognized
from mlperf_train.config.shell import Sourced
from mlperf_train.interface.dialect import Source, Translation


def file_notes(file: Path, sourced: Sourced, config: Translation, known: list[str]) -> list[str]:
    texts, family = sourced.variables, config.family
    notes = [f"{file.name}: ignored {line}" for line in sourced.stray_lines]
    others = unrecognized(family, sourced.assigned - {*known})
    if too_late := sorted(name for name in others - sourced.unexported if is_read_at_start(name)):
        notes.append(f"{file.name}: these names work only if you source the file first: {', '.join(too_late)}")
    for_libraries = {name for name in others - sourced.unexported if is_library_variable(name)}
    if unused := sorted(others - for_libraries - sourced.used - {*too_late}):
        hints = "".join(suggestion(name, known, cutoff=0.85) for name in unused)
        notes.append(f"{file.name}: these names have no effect on {family}: {', '.join(unused)}.{hints}")
    exported = [name for name in known if os.environ.get(name) and config.source(name) < Source.SET]
    overridden = [name for name in exported if texts.get(name) != os.environ[name] or name in config.superseded]
    if kept := [f"{name}={texts[name]}" for name in exported if name not in overridden and name in config.texts]:
        notes.append(f"from the environment: {', '.join(kept)}")
    if overridden:
        notes.append(f"{file.name} overrides the exported {', '.join(overridden)}; --set wins over the file")
    return notes
