"""Where a command's logs, resolved configs and weights go. Nothing that exists is overwritten."""

import os
import re
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mlperf_train import __version__
from mlperf_train.errors import InputError
from mlperf_train.settings import Settings

TRIAL_VARIABLE = "MLPERF_TRAIN_TRIAL"
_SAVED = ("*.safetensors", "*config.json", "run_*/*.safetensors")


@dataclass(frozen=True)
class RunFiles:
    index: int
    log: Path
    config: Path

    def discard(self) -> None:
        self.log.unlink(missing_ok=True)
        self.config.unlink(missing_ok=True)


def open_logdir(chosen: Path | None, benchmark: str) -> Path:
    """Unless one is chosen, each command gets a new folder, so that its runs form a set of their own."""
    if chosen:
        make_writable(chosen, "LOGDIR")
        return chosen
    parent = Path("logs", benchmark)
    make_writable(parent, "the log folder")
    for attempt in count():
        folder = parent / (time.strftime("%Y%m%d-%H%M%S") + (f"-{attempt}" if attempt else ""))
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def claim_run_files(logdir: Path, resolved: Settings) -> RunFiles:
    """The number after the highest in use. Creating the log claims it, also against a concurrent command."""
    used = [re.fullmatch(r"(?:result|config)_(\d{1,9})\.\w+", path.name) for path in logdir.iterdir()]
    index = max((int(match[1]) + 1 for match in used if match), default=0)
    files = RunFiles(index, logdir / f"result_{index}.txt", logdir / f"config_{index}.sh")
    try:
        files.log.touch(exist_ok=False)
    except FileExistsError:
        return claim_run_files(logdir, resolved)
    trial = os.environ.get(TRIAL_VARIABLE)
    files.config.write_bytes(
        os.fsencode(
            config_header(__version__, resolved.family, files.log.name, files.config.name)
            + f"export BENCHMARK={resolved.family}\n{resolved.as_shell()}{_signature(trial) if trial else ''}"
        )
    )
    return files


def config_header(version: str, family: str, log_name: str, config_name: str) -> str:
    command = f"mlperf-train run {family} --config {config_name}"
    return f"# Resolved by mlperf-train {version}. To repeat {log_name}:\n#   {command}\n"


def files_of_trial(logdir: Path, trial: str) -> RunFiles | None:
    """Several jobs may write into one folder, so a trial of run.sub signs its resolved config."""
    for config in logdir.glob("config_*.sh"):
        index = config.stem.removeprefix("config_")
        with suppress(FileNotFoundError):  # Another job's, which has just discarded it.
            if index.isdecimal() and config.read_bytes().endswith(os.fsencode(_signature(trial))):
                return RunFiles(int(index), logdir / f"result_{index}.txt", config)
    return None


def _signature(trial: str) -> str:
    return f"# Written by {trial!r}.\n"


def check_save_dir(folder: Path) -> None:
    if taken := next((path for pattern in _SAVED for path in folder.glob(pattern)), None):
        raise InputError(f"SAVE_DIR already holds {taken}, and saved weights are never overwritten")
    make_writable(folder, "SAVE_DIR")


def make_writable(folder: Path, what: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {what} {folder}: {error.strerror}") from error
