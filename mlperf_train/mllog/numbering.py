"""Number the logs of a folder."""

import re
from contextlib import suppress
from pathlib import Path


def log_path(logdir: Path, index: int) -> Path:
    return logdir / f"result_{index}.txt"


def claim_index(logdir: Path) -> int:
    """Take the number after the highest in use. Creating the log claims it, even against a concurrent process."""
    while True:
        used = [re.fullmatch(r"(?:result|config)_(\d{1,9})\.\w+", path.name) for path in logdir.iterdir()]
        index = max((int(match[1]) + 1 for match in used if match), default=0)
        with suppress(FileExistsError):
            log_path(logdir, index).touch(exist_ok=False)
            return index
