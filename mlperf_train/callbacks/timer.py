"""What the callbacks of all libraries share: one log for each training, its samples and its optimizer's values."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mlperf_train.errors import note
from mlperf_train.loop import values
from mlperf_train.loop.log import RunLog
from mlperf_train.loop.torch_ranks import TorchRanks

_OPTIMIZER_VALUES = ("weight_decay", "momentum", "betas", "eps")


class _LibraryRanks(TorchRanks):
    """The library knows which process leads, whatever the launcher's variables say."""

    def __init__(self, writes: bool) -> None:
        self._writes = writes

    @property
    def rank(self) -> int:
        return 0 if self._writes else 1


class Timer:
    """`options` are those of RunLog. `global_batch_size` is optional, and `hyperparameters` add to the derived ones."""

    def __init__(self, logdir: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        if "ranks" in options:
            raise ValueError("a callback takes no ranks; it uses those of its library")
        self._logdir, self._options = logdir, dict(options)
        self.global_batch_size = self._options.pop("global_batch_size", None)
        self._hyperparameters = values.hyperparameter_values(self._options.pop("hyperparameters", None))
        self._new_log(1 if self.global_batch_size is None else self.global_batch_size, {}, False)  # This checks them.
        self._log: RunLog | None = None
        self.is_running = self.is_evaluating = self._has_evaluated = False

    def start(self, batch: int, derived: Mapping[str, Any], leads: bool, continued: bool) -> None:
        """Open a log and start the clock. A `continued` training stops at the target too, but gets no log."""
        if continued and leads:
            note("warning: this training continues an earlier one, so its time is no time to train and gets no log")
        self._log = self._new_log(batch, _loggable(derived), leads and not continued).__enter__()
        self._earlier_samples, self._epoch_samples, self._leads = 0.0, 0.0, leads
        self._log.start()
        self.is_running, self._has_evaluated = True, False

    def begin_epoch(self, samples: float = math.inf) -> None:
        """Give the epoch's size if it is known, so that a short last batch is not counted as a whole one."""
        self._earlier_samples += self._epoch_samples
        self._epoch_samples, self._epoch_size = 0.0, samples

    def count(self, samples: float) -> None:
        self._epoch_samples = min(self._epoch_samples + samples, self._epoch_size)

    def trained(self, loss: Any, epoch: float | None) -> None:
        if self._log and self.is_running:
            self.is_running = not self._log.trained(loss, samples=self._samples, epoch=epoch)

    def evaluating(self, epoch: float | None) -> None:
        if self._log and self.is_running and not self.is_evaluating:
            self._log.evaluating(samples=self._samples, epoch=epoch)
            self.is_evaluating = True

    def evaluated(self, quality: Any) -> None:
        if self._log and self.is_evaluating:
            self.is_running = not self._log.evaluated(quality, samples=self._samples)
            self.is_evaluating, self._has_evaluated = False, True

    def end(self, error: BaseException | None = None) -> None:
        if not self._log:
            return
        if self.is_running and self._leads and not (error or self._has_evaluated):
            note("warning: the training ended before its first evaluation, so the run is aborted")
        log, self._log, self.is_running, self.is_evaluating = self._log, None, False, False
        log.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    @property
    def _samples(self) -> int:
        return round(self._earlier_samples + self._epoch_samples)

    def _new_log(self, batch: int, derived: dict[str, Any], writes: bool) -> RunLog:
        return RunLog(
            self._logdir,
            global_batch_size=batch,
            hyperparameters=derived | self._hyperparameters,
            ranks=_LibraryRanks(writes),
            **self._options,
        )


def optimizer_values(optimizer: Any) -> dict[str, Any]:
    """Read the optimizer itself, which the arguments may not describe. Groups that differ give a list."""
    groups = getattr(optimizer, "param_groups", [])
    while (inner := getattr(optimizer, "optimizer", None)) is not None:  # Accelerate and DeepSpeed wrap it.
        optimizer = inner
    # A schedule has already changed `lr`. One that keeps its peak in `max_lr` starts below it.
    rates = [group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups]
    found = {f"opt_{name}": [group.get(name) for group in groups] for name in _OPTIMIZER_VALUES}
    found["opt_base_learning_rate"] = rates
    distinct = {key: [v for at, v in enumerate(each) if v not in (None, *each[:at])] for key, each in found.items()}
    stated = {key: each[0] if len(each) == 1 else each for key, each in distinct.items() if each}
    return {"opt_name": type(optimizer).__name__.lower(), **stated}


def missing_metric(metric: str, reported: Iterable[str]) -> ValueError:
    return ValueError(f"the evaluation did not report the metric {metric}; it has {', '.join(reported) or 'none'}")


def _loggable(derived: Mapping[str, Any]) -> dict[str, Any]:
    """The user did not choose these, so one that a log cannot hold is no error."""
    kept: dict[str, Any] = {}
    for key, value in derived.items():
        with suppress(ValueError):
            kept |= values.hyperparameter_values({} if value is None else {key: value})
    return kept
