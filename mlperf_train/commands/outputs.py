"""Where a command's logs, resolved configs and weights go. Nothing that exists is overwritten."""

import errno
import os
import re
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mlperf_train import __version__
from mlperf_train.config.resolved import config_header
from mlperf_train.errors import InputError
from mlperf_train.host.writing import move_content, write_file
from mlperf_train.settings import Settings

TRIAL_VARIABLE = "MLPERF_TRAIN_TRIAL"
_SAVED = ("*.safetensors", "*config.json", "run_*/*.safetensors")
_MOVING_IN = ".mlperf-moving-in"


@dataclass(frozen=True)
class RunFiles:
    index: int
    log: Path
    config: Path

    def discard(self) -> None:
        self.config.unlink(missing_ok=True)
        self.log.unlink(missing_ok=True)  # Last, since that frees the number for another command.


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
    text = config_header(__version__, resolved.family, files.log.name, files.config.name)
    text += f"export BENCHMARK={resolved.family}\n{resolved.as_shell()}{_signature(trial) if trial else ''}"
    try:
        write_file(files.config, os.fsencode(text))
    except InputError:
        files.discard()
        raise
    return files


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
    if taken := _saved_in(folder):
        raise InputError(f"SAVE_DIR already holds {taken}, and saved weights are never overwritten")
    make_writable(folder, "SAVE_DIR")


def settle_weights(draft: Path, save_dir: Path, index: int, alone: bool) -> Path:
    """Give finished weights a place that no other run has taken. Those of a run that is `alone` try SAVE_DIR itself."""
    if alone and _move_in(draft, save_dir):
        return save_dir
    for attempt in count():
        try:
            return draft.rename(save_dir / (f"run_{index}" + (f"-{attempt}" if attempt else "")))
        except OSError as error:  # Renaming a folder replaces nothing but an empty folder.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
    raise AssertionError


def _move_in(draft: Path, folder: Path) -> bool:
    """Several files cannot move at once, so a command first claims the folder. mkdir is atomic on every file system."""
    try:
        (folder / _MOVING_IN).mkdir()
    except FileExistsError:
        return False
    try:
        if _saved_in(folder) or any(os.path.lexists(folder / part.name) for part in draft.iterdir()):
            return False
        move_content(draft, folder)
        return True
    finally:
        (folder / _MOVING_IN).rmdir()


def _saved_in(folder: Path) -> Path | None:
    return next((path for pattern in _SAVED for path in folder.glob(pattern)), None)


def make_writable(folder: Path, what: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {what} {folder}: {error.strerror}") from error
