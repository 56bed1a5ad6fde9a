"""`mlperf-train sweep --slurm` on a real Slurm."""

import json
import os
from pathlib import Path

import pytest

from mlperf_train.cli import main
from mlperf_train.score import read_log
from tests.support.helpers import flags
from tests.support.slurm_cluster import running_cluster, wait_for

pytestmark = pytest.mark.slow


def test_each_point_is_a_task_on_its_own_nodes(tiny, tmp_path, monkeypatch, capsys):
    (tmp_path / "my 100% work").mkdir()
    monkeypatch.chdir(tmp_path / "my 100% work")
    settings = tiny["resnet"] | {"TARGET": 0.01, "BATCHSIZE": 3, "WARMUP_TRAIN_STEPS": 0, "SAVE_DIR": "weights"}
    command = ["sweep", "resnet/mini", "--vary", "DGXNNODES=1,2", "--runs", "1", *flags(settings), "--json"]

    def sweep(flag, status=0):
        assert main([*command, flag]) == status
        return json.loads(capsys.readouterr().out or "null")

    with running_cluster() as cluster:
        os.environ.update(cluster.environment)
        sweep("--slurm=--partition=missing", status=2)
        submitted = sweep("--slurm=--comment 'two words'")
        arrays, folder = submitted["arrays"], Path(submitted["folder"])
        assert [(each["nodes"], each["points"]) for each in arrays] == [(1, ["DGXNNODES=1"]), (2, ["DGXNNODES=2"])]
        wait_for(lambda: not cluster.call("squeue", "-h"), cluster.daemon_logs)
        outputs = [path.read_text() for path in folder.glob("slurm-*.out")]
        jobs = [cluster.describe(each["job"]) for each in arrays]
        assert [(job["JobState"], job["TimeLimit"]) for job in jobs] == [("COMPLETED", "00:25:00")] * 2, outputs
        assert all("run 1/1  step" in output for output in outputs)
        ranking = sweep("--slurm")  # Nothing is left to submit.
    assert ranking == sweep("--no-train") and [each["rank"] for each in ranking["points"]] == [1, 2]
    for nodes in (1, 2):
        log = read_log(folder / f"DGXNNODES={nodes}/result_0.txt")
        assert (log.value("seed"), log.value("devices")["count"], log.value("cache_clear")) == (7, nodes, True)
        assert list(Path(f"weights/DGXNNODES={nodes}/run_0").glob("*.safetensors")) and len(outputs) == 2
