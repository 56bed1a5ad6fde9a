"""Build the benchmark that a run would build, assuming the official data and weights where they are missing.

The benchmark's own code then gives the batch, schedule, tier and log keys, so `plan` cannot differ from `run`.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from mlperf_train.commands.plan.findings import PlanFinding, error, warning
from mlperf_train.config.registry import estimator_class
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.estimator import FoundT
from mlperf_train.settings import Settings


class Assumed:
    def __init__(self, settings: Settings, replicas: int) -> None:
        self._settings = settings
        self.findings: list[PlanFinding] = []
        self.guessed = False  # True if the model's shape is unknown. Errors that depend on it become warnings.
        if not (settings.datadir.is_dir() if settings.datadir else settings.mini):
            state = f"={settings.datadir} is not a folder on this machine" if settings.datadir else " is not set"
            self.findings.append(warning("data", f"DATADIR{state}; the job needs it"))
        self.benchmark: Benchmark = estimator_class(settings.family).assume(settings, replicas, self)

    def data(self, find: Callable[[Path], FoundT]) -> FoundT | None:
        if (datadir := self._settings.datadir) and datadir.is_dir():
            try:
                return find(datadir)
            except InputError as fault:
                self.findings.append(warning("data", str(fault)))
        return None

    def weights(self, find: Callable[[str], FoundT], usual_name: str) -> FoundT | None:
        model = self._settings.model_name
        if not model:
            self.findings.append(warning("weights", "MODEL is not set; the job needs it"))
            return None
        if Path(model).exists() or Path(f"{model}.index").exists():
            try:
                return find(model)
            except InputError as fault:
                self.findings.append(error("weights", str(fault)))
                return None
        with suppress(InputError, ValueError):
            if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                return find(str(Path(config).absolute().parent))
        self.guessed = usual_name.lower() not in model.lower()
        if self.guessed or not self._settings.mini:
            message = f"MODEL={model} is not on this machine, so this plan assumes the benchmark's usual model"
            self.findings.append(warning("weights", message))
        return None
