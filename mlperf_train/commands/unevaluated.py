"""The folder in which a run's checkpoints wait for offline evaluation. Only rank 0 uses it."""

import json
import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlperf_train.commands.outputs import RunFiles
from mlperf_train.commands.stored_runs import locked
from mlperf_train.errors import InputError, reading
from mlperf_train.host.durable import sync, write_durably
from mlperf_train.host.writing import writing
from mlperf_train.mllog.numbering import log_path

_PREFIX = "unevaluated_"


@dataclass(frozen=True)
class Unevaluated:
    files: RunFiles
    parent: Path | None = None  # The run's folder in CHECKPOINT_DIR. Without one, it lies beside the log.

    @property
    def folder(self) -> Path:
        return (self.parent or self.files.log.parent) / f"{_PREFIX}{self.files.index}"

    @property
    def _record(self) -> Path:
        return self.folder / "trained.json"

    def lock(self, resources: ExitStack) -> bool:
        """Return False if another command has the folder."""
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        with suppress(InputError):
            resources.enter_context(locked(self.folder))
            return True
        return False

    def mark_trained(self, seed: int, identity: dict[str, Any]) -> None:
        with writing(self._record):
            sync(self.files.log)
            write_durably(self._record, json.dumps({"seed": seed, "identity": identity}).encode())

    def trained(self) -> dict[str, Any] | None:
        """Return what `mark_trained` stored, if training has finished."""
        with reading(self._record):
            return json.loads(self._record.read_bytes()) if self._record.exists() else None

    def remove(self) -> None:
        self._record.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def unevaluated_in(logdir: Path) -> list[Unevaluated]:
    numbers = (path.name.removeprefix(_PREFIX) for path in logdir.glob(f"{_PREFIX}*"))
    indexes = sorted(int(number) for number in numbers if number.isdecimal())
    return [Unevaluated(RunFiles(each, log_path(logdir, each), logdir / f"config_{each}.sh")) for each in indexes]
