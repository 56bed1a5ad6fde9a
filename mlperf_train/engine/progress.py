"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time

from rich import progress
from rich.console import Console

from mlperf_train.engine.observer import Observer
from mlperf_train.engine.run_spec import RunSpec
from mlperf_train.errors import note

_SECONDS_BETWEEN_LINES = 10


class Progress(Observer):
    def __init__(self, label: str, spec: RunSpec, shown: bool) -> None:
        self._label, self._spec, self._shown = label, spec, shown
        self._step, self._loss, self._rate, self._quality = 0, "-", "-", "-"
        self._last_line = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn(label, markup=False),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (shown and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task(self._status(), total=spec.evaluation_steps[-1])

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def trained(self, step: int, loss: float, learning_rate: float, samples_per_second: float) -> None:
        self._step, self._loss = step, f"{loss:.3f}"
        self._rate = f"{samples_per_second:,.{0 if samples_per_second >= 100 else 2}f}"
        self._show(time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES)

    def evaluated(self, step: int, quality: float) -> None:
        self._quality = f"{quality:.4f}"
        self._show(True)

    def _show(self, line_is_due: bool) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=self._step, description=self._status())
        elif self._shown and line_is_due:
            self._last_line = time.monotonic()
            note(f"{self._label}  {self._status()}")

    def _status(self) -> str:
        spec = self._spec
        target = "" if spec.target is None else f" (target {spec.target:g})"
        return (
            f"step {self._step}/{spec.evaluation_steps[-1]}  loss {self._loss}  {self._rate} samples/s  "
            f"eval {self._quality}{target}"
        )
