"""Build the benchmark that a run would build, assuming the official data and weights where they are missing.

The benchmark's own code then gives the batch, schedule, tier and log keys, so `plan` cannot differ from `run`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from mlperf_train.commands.plan.findings import PlanFinding, error, warning
from mlperf_train.commands.prepare import converted
from mlperf_train.config.registry import benchmark_class, estimator_class
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.estimator import FoundT
from mlperf_train.settings import CheckpointSettings, Settings


class Assumed:
    def __init__(self, settings: Settings, replicas: int) -> None:
        self._settings = settings
        self.findings: list[PlanFinding] = []
        self.guessed = False  # True if the model's shape is unknown. Errors that depend on it become warnings.
        if not (settings.datadir.is_dir() if settings.datadir else settings.mini or not settings.facts.is_built_in):
            state = f"={settings.datadir} is not a folder on this machine" if settings.datadir else " is not set"
            self.findings.append(warning("data", f"DATADIR{state}; the job needs it"))
        kind, estimator = benchmark_class(settings.family), estimator_class(settings.family)
        assumed = estimator.assume(settings, replicas, self)
        self.benchmark: Benchmark = assumed or kind(settings, kind.find_inputs(settings, settings.datadir), replicas)

    def data(self, find: Callable[[Path], FoundT]) -> FoundT | None:
        if (datadir := self._settings.datadir) and datadir.is_dir():
            with suppress(InputError):  # `plan` reports the fault itself, and `bench` needs no data.
                return find(converted(with_local_model(self._settings), datadir, build=False)[0] or datadir)
        return None

    def weights(self, find: Callable[[str], FoundT], usual_name: str) -> FoundT | None:
        model = self._settings.model_name
        if not model:
            self.findings.append(warning("weights", "MODEL is not set; the job needs it"))
            return None
        if _is_path(model):
            try:
                return find(model)
            except InputError as fault:
                self.findings.append(error("weights", str(fault)))
                return None
        with suppress(InputError, ValueError):
            if folder := _in_hub_cache(model):
                return find(folder)
        self.guessed = usual_name.lower() not in model.lower()
        if self.guessed or not self._settings.mini:
            message = f"MODEL={model} is not on this machine, so this plan assumes the benchmark's usual model"
            self.findings.append(warning("weights", message))
        return None


def with_local_model(settings: Settings) -> Settings:
    """Replace a name on the Hub by its folder in the cache, or else by nothing, so that no request is made."""
    if isinstance(settings, CheckpointSettings) and settings.model and not _is_path(settings.model):
        return replace(settings, model=_in_hub_cache(settings.model))
    return settings


def _is_path(model: str) -> bool:
    return Path(model).exists() or Path(f"{model}.index").exists()


def _in_hub_cache(model: str) -> str:
    with suppress(ValueError):
        if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            return str(Path(config).absolute().parent)
    return ""
