"""Write the shell lines that submit a planned job, and check its time limits against the expected run time."""

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlperf_train.config.load import Config
from mlperf_train.config.registry import address_of
from mlperf_train.config.shell import Sourced, source
from mlperf_train.errors import InputError

_RUN_SUB = Path(__file__).parents[2] / "slurm" / "run.sub"
_SPARE_MINUTES = 5  # This is added once for the job's start-up and once for each run's.
_MARGIN = 3  # Runs vary, the estimate omits evaluation, and most published rates use a lower precision.


class Submission:
    def __init__(self, config: Config, file: Path | None, assignments: Sequence[str]) -> None:
        settings = config.settings
        sourced = source(file, os.environ) if file else Sourced(dict(os.environ))
        self._settings, self._file = settings, file
        # The job reads only its environment, where two names for one setting would conflict.
        self._superseded = sorted(set(config.superseded) & sourced.variables.keys())
        self._variables = {name: text for name, text in sourced.variables.items() if name not in self._superseded}
        helpers = sourced.used - {*settings.names()}  # The config only computes with these, so they need no export.
        self._unexported = sorted((sourced.unexported - helpers) & self._variables.keys())
        self._exports = {name.strip(): value for name, _, value in (each.partition("=") for each in assignments)}
        if self._variables.get("BENCHMARK") != (address := address_of(settings.family)):
            self._exports["BENCHMARK"] = address
        for name, count in {"DGXNNODES": settings.dgxnnodes, "DGXNGPU": settings.dgxngpu}.items():
            if not self._variables.get(name):  # run.sub has no default for them.
                self._exports.setdefault(name, str(count))
        self.run_limit = self._minutes("WALLTIME_RUNANDTIME") or self._minutes("WALLTIME_MINUTES")

    def setup(self) -> list[str]:
        """Return the lines that export the planned settings, since run.sub reads only the environment."""
        lines = [shlex.join(["source", str(self._file.absolute())])] if self._file else []
        lines += [f"unset {' '.join(self._superseded)}"] * bool(self._superseded)
        exports = [name for name in self._unexported if name not in self._exports]
        exports += [f"{name}={shlex.quote(value)}" for name, value in self._exports.items()]
        return lines + [f"export {' '.join(exports)}"] * bool(exports)

    def sbatch(self, run_minutes: float | None) -> str:
        limit = self._job_limit()
        if not limit and (one_run := self.run_limit or (run_minutes and math.ceil(_MARGIN * run_minutes))):
            limit = str(_SPARE_MINUTES + self._settings.nexp * (one_run + _SPARE_MINUTES))
        return shlex.join(["sbatch", "-N", str(self._settings.dgxnnodes), *["-t", limit] * bool(limit), str(_RUN_SUB)])

    def overruns(self, run_minutes: float) -> Iterator[str]:
        limit, runs = self._job_limit(), self._settings.nexp
        if self.run_limit and self.run_limit < run_minutes:
            yield f"WALLTIME_RUNANDTIME={self.run_limit} is less than the {run_minutes:,.0f} minutes of one run"
        elif limit.isdecimal() and 0 < int(limit) < runs * run_minutes:
            yield f"WALLTIME={limit} is less than the {runs * run_minutes:,.0f} minutes of {runs} run(s)"

    def _job_limit(self) -> str:
        """Return WALLTIME, in any form that sbatch accepts. A config derives it from NEXP, so a new NEXP voids it."""
        return "" if "NEXP" in self._exports and self.run_limit else self._variables.get("WALLTIME", "").strip()

    def _minutes(self, name: str) -> int | None:
        text = self._variables.get(name, "")
        if text and not (text.isdecimal() and len(text) < 10):
            raise InputError(f"{name}={text} must be a whole number of minutes")
        return int(text) if text else None
