"""Work out which environment variables a config changes for the libraries that a run uses."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mlperf_train.config.dialects.unknown_names import is_library_variable, is_read_at_start
from mlperf_train.config.shell import Sourced
from mlperf_train.settings import Settings

# A launcher sets these after the config is sourced, so a file must not replace the launcher's values.
_LAUNCHER_NAMES = r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
_BOOKKEEPING_NAMES = r"DEFAULT_.*|BENCHMARK|.*_SOURCED"


def environment_changes(sourced: Sourced, settings: Settings, known: list[str]) -> dict[str, str | None]:
    """Return the variables to export, with None for those to unset. `known` are the settings and their spellings."""
    after: dict[str, str | None] = {name: None for name in os.environ if is_library_variable(name)}
    after |= {name: text for name, text in sourced.variables.items() if name not in sourced.unexported}
    after = {name: text for name, text in after.items() if name not in known and _may_export(name)}
    after |= {name: text or None for name, text in settings.library_variables().items()}
    return {name: text for name, text in after.items() if os.environ.get(name) != text}


@contextmanager
def exported_meanwhile(sourced: Sourced) -> Iterator[None]:
    """Export a config's variables during an import, since libraries read OMP_NUM_THREADS and the like as they load."""
    names = [name for name in sourced.assigned - sourced.unexported if _may_export(name)]
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update({name: sourced.variables[name] for name in names})
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


def _may_export(name: str) -> bool:
    set_by_launcher = re.fullmatch(_LAUNCHER_NAMES, name) and (name in os.environ or not name.startswith("MASTER_"))
    return not (set_by_launcher or is_read_at_start(name) or re.fullmatch(_BOOKKEEPING_NAMES, name))
