"""What CHECKPOINT_DIR records of a command's runs. Each of our names in that folder starts with mlperf-train."""

import errno
import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from mlperf_train.commands.outputs import make_writable
from mlperf_train.errors import InputError, note, reading
from mlperf_train.host.durable import sync, write_durably
from mlperf_train.host.writing import writing

NUMBER_VARIABLE = "MLPERF_TRAIN_TRIAL_NUMBER"  # A Slurm job starts one command for each of its runs.
_FORMAT = 1
_PREFIX, _RECORD = "mlperf-train-run-", "run.json"
_LOGDIR = "mlperf-train-logdir"  # run.sub reads it too.


class _Version(msgspec.Struct):
    format: int


class StoredRun(_Version, kw_only=True):
    format: int = _FORMAT
    name: str  # It marks the run's resolved config, and so finds its log.
    seed: int
    identity: dict[str, Any]
    owes_weights: bool = False  # Whether SAVE_DIR is set and does not have them yet.
    weights_draft: str | None = None
    is_finished: bool = False


def run_folder(checkpoint_dir: Path, number: int) -> Path:
    """Runs are numbered from 1."""
    return checkpoint_dir / f"{_PREFIX}{number}"


def stored_runs(checkpoint_dir: Path) -> dict[int, StoredRun]:
    runs = {}
    for path in checkpoint_dir.glob(f"{_PREFIX}*/{_RECORD}"):
        if (number := path.parent.name.removeprefix(_PREFIX)).isdecimal():
            with reading(path):
                if (version := msgspec.json.decode(text := path.read_bytes(), type=_Version).format) != _FORMAT:
                    raise InputError(
                        f"{path} has format {version}, and this release reads {_FORMAT}: upgrade mlperf-train"
                    )
                runs[int(number)] = msgspec.json.decode(text, type=StoredRun)
    return dict(sorted(runs.items()))


def store_run(checkpoint_dir: Path, number: int, run: StoredRun) -> None:
    with writing(f"to CHECKPOINT_DIR {checkpoint_dir}"):
        (folder := run_folder(checkpoint_dir, number)).mkdir(exist_ok=True)
        write_durably(folder / _RECORD, msgspec.json.encode(run))
        sync(checkpoint_dir)


def stored_logdir(checkpoint_dir: Path) -> Path | None:
    path = checkpoint_dir / _LOGDIR
    return Path(os.fsdecode(path.read_bytes().removesuffix(b"\n"))) if path.exists() else None


def store_logdir(checkpoint_dir: Path, logdir: Path) -> None:
    with writing(f"to CHECKPOINT_DIR {checkpoint_dir}"):
        write_durably(checkpoint_dir / _LOGDIR, os.fsencode(f"{logdir.absolute()}\n"))


@contextmanager
def locked(checkpoint_dir: Path) -> Iterator[None]:
    """Unlike `flock`, this kind of lock is not inherited by the loader's workers, which may outlive a killed rank."""
    make_writable(checkpoint_dir, "CHECKPOINT_DIR")
    with (checkpoint_dir / "mlperf-train-lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(f"another command is using CHECKPOINT_DIR {checkpoint_dir}") from None
            note(
                f"warning: {checkpoint_dir} has no locks ({error.strerror}), so start only one command on it at a time"
            )
        yield


def ended_by_itself(run_stop: Mapping[str, object]) -> bool:
    """Return whether the run reached a result of its own, which a repeat must not replace."""
    if run_stop.get("status") == "success":
        return True
    if cause := run_stop.get("cause"):
        return cause in ("target_missed", "diverged")
    # An older log has no cause, so the text of its reason decides.
    return str(run_stop.get("reason")).startswith(("target missed", "the loss is", "the evaluation gives"))
