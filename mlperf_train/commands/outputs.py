"""Choose where a command's logs, resolved configs and weights go. Nothing that exists is overwritten."""

import errno
import os
import shlex
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mlperf_train import __version__
from mlperf_train.config.registry import address_of
from mlperf_train.config.resolved import config_header
from mlperf_train.errors import InputError
from mlperf_train.host.writing import move_content, write_file, writing
from mlperf_train.mllog.numbering import claim_index, log_path
from mlperf_train.settings import Settings

TRIAL_VARIABLE = "MLPERF_TRAIN_TRIAL"
_SAVED = ("*.safetensors", "*config.json", "run_*/*.safetensors")
_LOCK = ".mlperf-moving-in"


@dataclass(frozen=True)
class RunFiles:
    index: int
    log: Path
    config: Path

    def discard(self) -> None:
        self.config.unlink(missing_ok=True)
        self.log.unlink(missing_ok=True)  # Removing the log frees its number for another command.


def open_logdir(chosen: Path | None, benchmark: str) -> Path:
    """Without LOGDIR, each command gets a new folder, so that its runs are scored as a set of their own."""
    if chosen:
        make_writable(chosen, "LOGDIR")
        return chosen
    parent = Path("logs", benchmark)
    make_writable(parent, "the log folder")
    for attempt in count():
        folder = parent / (time.strftime("%Y%m%d-%H%M%S") + (f"-{attempt}" if attempt else ""))
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
    raise AssertionError


def claim_run_files(logdir: Path, resolved: Settings, name: str | None = None) -> RunFiles:
    """Take the next free number, and write the run's resolved config. `files_of_trial` finds them again by `name`."""
    index = claim_index(logdir)
    files = RunFiles(index, log_path(logdir, index), logdir / f"config_{index}.sh")
    trial = name or os.environ.get(TRIAL_VARIABLE)
    address = shlex.quote(address_of(resolved.family))
    text = config_header(__version__, address, files.log.name, files.config.name)
    text += f"export BENCHMARK={address}\n{resolved.as_shell()}{_signature(trial) if trial else ''}"
    try:
        write_file(files.config, os.fsencode(text))
    except InputError:
        files.discard()
        raise
    return files


def sign_for_trial(files: RunFiles) -> None:
    """Let the present trial of a job, if any, take over another's run."""
    if trial := os.environ.get(TRIAL_VARIABLE):
        write_file(files.config, files.config.read_bytes() + os.fsencode(_signature(trial)))


def files_of_trial(logdir: Path, trial: str) -> RunFiles | None:
    """Find a run's files by the comment that ends its resolved config, since commands may share a folder."""
    for config in logdir.glob("config_*.sh"):
        index = config.stem.removeprefix("config_")
        with suppress(FileNotFoundError):  # Another job has just discarded its config.
            if index.isdecimal() and config.read_bytes().endswith(os.fsencode(_signature(trial))):
                return RunFiles(int(index), log_path(logdir, int(index)), config)
    return None


def _signature(trial: str) -> str:
    return f"# Written by {trial!r}.\n"


def check_save_dir(folder: Path, resumes: bool = False) -> None:
    """A command that resumes may have saved the weights of its earlier runs there."""
    if not resumes and (taken := _saved_in(folder)):
        raise InputError(f"SAVE_DIR already holds {taken}, and saved weights are never overwritten")
    make_writable(folder, "SAVE_DIR")


def place_weights(draft: Path, save_dir: Path, index: int, only_run: bool) -> Path:
    """Move finished weights to an unused folder. A command's only run saves into SAVE_DIR itself, if that is free."""
    if only_run and _move_in(draft, save_dir):
        return save_dir
    for attempt in count():
        try:
            return draft.rename(save_dir / (f"run_{index}" + (f"-{attempt}" if attempt else "")))
        except OSError as error:  # A rename can replace only an empty folder.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
    raise AssertionError


def _move_in(draft: Path, folder: Path) -> bool:
    """Move the draft's files into `folder`, under a lock. The lock is a folder, since mkdir is atomic even on NFS."""
    try:
        (folder / _LOCK).mkdir()
    except FileExistsError:
        return False
    try:
        if _saved_in(folder) or any(os.path.lexists(folder / part.name) for part in draft.iterdir()):
            return False
        move_content(draft, folder)
        return True
    finally:
        (folder / _LOCK).rmdir()


def _saved_in(folder: Path) -> Path | None:
    return next((path for pattern in _SAVED for path in folder.glob(pattern)), None)


def make_writable(folder: Path, what: str) -> None:
    with writing(f"to {what} {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
