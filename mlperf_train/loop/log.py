"""The log of a user's own loop. It checks the user's calls, and passes them to the writer that the engine uses."""

import math
import os
import platform
import re
import sys
import tempfile
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any, SupportsFloat, SupportsInt

from mlperf_train import __version__
from mlperf_train.errors import note
from mlperf_train.loop import values
from mlperf_train.loop.ranks import DetectedRanks
from mlperf_train.mllog.ranks import Ranks
from mlperf_train.mllog.run_log import RunLog as Writer

_FRAMEWORKS = ("torch", "jax", "tensorflow", "transformers", "lightning", "pytorch_lightning", "deepspeed")
_SEED = re.compile(r"(.*[_.])?seed")  # The runs of a set differ in these, and in no hyperparameter.


class _Stage(Enum):
    """Each value says why a call that needs another stage is refused."""

    NEW = "outside its `with` block; write `with RunLog(...) as log:`"
    INITIALISING = "before start(), which starts the clock"
    TRAINING = "after start(); a run starts once"
    EVALUATING = "between evaluating() and its evaluated()"
    OVER = "after the run was over; leave the loop once evaluated() or trained() returns True"
    CLOSED = "after its `with` block ended; each run needs a new RunLog"


class RunLog:
    """Time one run of your own loop to its target, in the next free `result_<i>.txt` of `logdir`.

    Every rank makes the same calls, and only rank 0 writes. A run that leaves the `with` block short of its target is
    logged as aborted. `runs` is how many runs make a score. `submission` may hold `division`, `org`, `platform` and
    `status`. `cache_clear` states that you dropped the page cache. `ranks` replaces the detection of ranks and devices.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        *,
        name: str,
        metric: str,
        target: float,
        higher_is_better: bool,
        global_batch_size: int,
        runs: int | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        submission: Mapping[str, str] | None = None,
        cache_clear: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        if not (isinstance(logdir, str | os.PathLike) and os.fspath(logdir)):
            raise ValueError(f"logdir must be the path of a folder, not {logdir!r}")
        if not isinstance(ranks, Ranks | None):
            raise ValueError(f"ranks must be an instance of mlperf_train.api.Ranks, not {ranks!r}")
        self._logdir = Path(logdir).expanduser().absolute()  # The program may change its folder before start().
        self._ranks = ranks or DetectedRanks()
        given = values.hyperparameter_values(hyperparameters)
        self._seeds = {key: given.pop(key) for key in list(given) if _SEED.fullmatch(key)}
        self._facts = facts = values.goal(name, metric, target, higher_is_better, runs, has_recipe=bool(given))
        self._log = Writer(
            self._logdir,
            name=name,
            metric=facts.metric,
            target=facts.target,
            higher_is_better=facts.higher_is_better,
            runs=facts.runs,
            global_batch_size=values.whole("global_batch_size", global_batch_size, 1),
            hyperparameters=given,
            submission=values.submission_fields(submission),
            cache_clear=values.flag("cache_clear", cache_clear),
            ranks=self._ranks,
        )
        self._stage, self._samples, self._has_evaluated = _Stage.NEW, 0, False

    @property
    def path(self) -> Path | None:
        """The log, from `start` on. It is None on every rank but rank 0."""
        return self._log.path

    @property
    def reached(self) -> bool:
        """Whether an evaluation has reached the target."""
        return self._log.reached

    def __enter__(self) -> "RunLog":
        if self._stage is not _Stage.NEW:
            raise RuntimeError("this RunLog has been used already; each run needs a new RunLog")
        if self._ranks.rank == 0:  # A folder that cannot be written must not cost the time to build the model.
            self._logdir.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._logdir).close()
        self._log.__enter__()
        self._stage, self._process = _Stage.INITIALISING, os.getpid()
        for key, seed in self._seeds.items():
            self._log.write(key, seed)
        return self

    def __exit__(self, *error: Any) -> None:
        self._stage = _Stage.CLOSED
        self._log.__exit__(*error)

    def start(self) -> None:
        """Start the clock. Build the model before this, and read no data until after it."""
        self._require("start", _Stage.INITIALISING)
        if isinstance(self._ranks, DetectedRanks) and self._ranks.launched_as()[1]:
            note(
                "warning: this process writes no log, because it has {}={}. ".format(*self._ranks.launched_as())
                + "If it trains alone, pass ranks=Ranks() to RunLog."
            )
        self._log.write("software", _software())
        self._log.start()
        self._stage = _Stage.TRAINING

    def trained(self, loss: SupportsFloat, *, samples: SupportsInt, epoch: SupportsFloat | None = None) -> bool:
        """Log the training loss, as often as you like. Return whether the run is over, as it is if the loss is NaN."""
        self._require("trained", _Stage.TRAINING)
        if self._log.trained(self._of_this_rank("loss", loss), **self._position(samples, epoch)):
            self._stage = _Stage.OVER
        return self._stage is _Stage.OVER

    def evaluating(self, *, samples: SupportsInt, epoch: SupportsFloat | None = None) -> None:
        """Mark the start of an evaluation. Without this call, its time is logged as training."""
        self._require("evaluating", _Stage.TRAINING)
        position = self._position(samples, epoch)
        if not self._has_evaluated and (devices := self._ranks.devices()):  # By now they are certainly in use.
            self._log.write("devices", values.as_json("the result of Ranks.devices()", devices))
        self._log.evaluating(**position)
        self._stage, self._has_evaluated = _Stage.EVALUATING, True

    def evaluated(self, quality: SupportsFloat, *, samples: SupportsInt, epoch: SupportsFloat | None = None) -> bool:
        """Log an evaluation, and return whether the run is over. `samples` counts all ranks' training since `start`."""
        self._require("evaluated", _Stage.TRAINING, _Stage.EVALUATING)
        value = self._of_this_rank("quality", quality)
        if self._stage is _Stage.TRAINING:
            self.evaluating(samples=samples, epoch=epoch)
        elif values.whole("samples", samples, 0) != self._samples:
            raise ValueError(f"evaluated() has samples={samples}, and its evaluating() had {self._samples}")
        self._stage = _Stage.OVER if self._log.evaluated(value) else _Stage.TRAINING
        return self._stage is _Stage.OVER

    def write(self, key: str, value: Any = None, **metadata: Any) -> None:
        """Add a record of your own. `hyperparameter=True` marks a hyperparameter that was not known earlier."""
        self._require("write", _Stage.INITIALISING, _Stage.TRAINING, _Stage.EVALUATING)
        value = values.as_json(f"the value of {values.own_key(key)}", value, nan_as_null=True)
        self._log.write(key, value, **values.as_json(f"the metadata of {key}", metadata, nan_as_null=True))

    def _require(self, call: str, *stages: _Stage) -> None:
        if self._stage not in stages:
            raise RuntimeError(f"RunLog.{call}() was called {self._stage.value}")
        if os.getpid() != self._process:
            raise RuntimeError(f"RunLog.{call}() was called in a child process; each rank needs its own `with` block")

    def _of_this_rank(self, what: str, value: Any) -> float:
        """Only rank 0's value counts, so the others may pass None."""
        if value is None and self.path is None and self._is_told_by_rank_0():
            return math.nan
        return float(values.number(what, value))

    def _is_told_by_rank_0(self) -> bool:
        return not (isinstance(self._ranks, DetectedRanks) and self._ranks.launched_as()[0])

    def _position(self, samples: Any, epoch: Any) -> dict[str, Any]:
        facts, count = self._facts, values.whole("samples", samples, 0)
        if count < self._samples:
            raise ValueError(f"samples went back from {self._samples} to {count}; count them all since start()")
        if epoch is None and facts.counts_epochs:
            raise ValueError(f"MLPerf counts {facts.official_name} in epochs, so pass epoch= as well as samples=")
        self._samples = count
        if epoch is None or (facts.is_built_in and not facts.counts_epochs):  # There, epoch_num holds the samples.
            return {"samples": count}
        return {"samples": count, "epoch": values.finite("epoch", epoch, 0)}


def _software() -> dict[str, str]:
    """The key `mlperf_train` is left out, since it tells the scorer that our code did the training."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _FRAMEWORKS}
    versions = {name: str(version) for name, version in loaded.items() if version}
    return {"RunLog": __version__, "Python": platform.python_version(), **versions}
