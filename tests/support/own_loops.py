"""Shared by the tests of users' own loops. It imports no torch, so that a process that needs none starts quickly."""

import runpy
from pathlib import Path

from mlperf_train.api import RunLog
from mlperf_train.mllog.reader import read_log

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
GOAL = {"name": "my_model", "metric": "accuracy", "target": 0.9, "higher_is_better": True}


def new_log(folder, **changes):
    return RunLog(folder, **GOAL | {"global_batch_size": 64} | changes)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def only_log(folder):
    [path] = Path(folder).iterdir()
    log = read_log(path)
    assert path.name == "result_0.txt" and not log.damage
    return log


def ending(folder):
    """Return "success", or the cause and the reason of the abort."""
    log = only_log(folder)
    [stop] = log.all("run_stop")
    assert stop is log.records[-1]
    return "success" if stop.metadata["status"] == "success" else "{cause}: {reason}".format(**stop.metadata)


def evaluated_at(folder):
    return [record.metadata["samples_count"] for record in only_log(folder).all("eval_accuracy")]


def hyperparameters(folder):
    return {record.key: record.value for record in only_log(folder).records if record.metadata.get("hyperparameter")}
