"""Read, score and check MLPerf logs. These names are the package's Python API; see docs/score.md."""

from mlperf_train.errors import InputError
from mlperf_train.mllog.reader import read_log
from mlperf_train.mllog.records import Interruption, Log, Record
from mlperf_train.rules.findings import Finding
from mlperf_train.rules.goals import Goal
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.runs import Run
from mlperf_train.score.sets import check, score

__all__ = [
    "Finding",
    "Goal",
    "InputError",
    "Interruption",
    "Log",
    "Record",
    "ResultSet",
    "Run",
    "check",
    "read_log",
    "score",
]
