"""The names that users' own code imports. Each loads on first use, so that `RunLog` needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlperf_train.callbacks.lightning import LightningLog as LightningLog
    from mlperf_train.callbacks.trainer import log_trainer as log_trainer
    from mlperf_train.interface.dataset_settings import DatasetSettings as Settings
    from mlperf_train.interface.metric import Metric, WholeSetMetric
    from mlperf_train.interface.own_benchmark import OwnBenchmark as Benchmark
    from mlperf_train.loop.log import RunLog
    from mlperf_train.mllog.ranks import Ranks
    from mlperf_train.rules.facts import Facts

# The callbacks are left out, so that `import *` needs neither of their libraries.
__all__ = ["Benchmark", "Facts", "Metric", "Ranks", "RunLog", "Settings", "WholeSetMetric"]

_PLACES = {
    "Benchmark": "interface.own_benchmark:OwnBenchmark",
    "Facts": "rules.facts:Facts",
    "LightningLog": "callbacks.lightning:LightningLog",
    "Metric": "interface.metric:Metric",
    "Ranks": "mllog.ranks:Ranks",
    "RunLog": "loop.log:RunLog",
    "Settings": "interface.dataset_settings:DatasetSettings",
    "WholeSetMetric": "interface.metric:WholeSetMetric",
    "log_trainer": "callbacks.trainer:log_trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _PLACES[name].partition(":")
    return getattr(import_module(f"mlperf_train.{module}"), attribute)
