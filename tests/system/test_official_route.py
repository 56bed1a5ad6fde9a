"""The commands of docs/official.md lead from empty folders to a packed result, with a local mirror and a real Slurm."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT
from tests.support.mirror import serving
from tests.support.mirrored import publish_bert, publish_c4
from tests.support.slurm_cluster import running_cluster
from tests.test_docs import shell_blocks

pytestmark = pytest.mark.slow

(_, SOURCE), ROUTE, ARRAY = shell_blocks("docs/official.md")
ON_ONE_CPU = {"DGXNGPU": 1, "FP8": 0, "NEXP": 3, "WARMUP_TRAIN_STEPS": 0, "MLPERF_SUBMITTER": "Acme", "WALLTIME": 30}


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.mark.parametrize("family", ["llama31", "bert"])
def test_from_empty_folders_to_a_packed_result(cluster, tiny, tmp_path, ask, family):
    settings = tiny[family] | ON_ONE_CPU | {"DATADIR": tmp_path / "data", "LOGDIR": tmp_path / "logs", "TARGET": 9}
    source, commands = SOURCE, [*ROUTE[:-1], f"{ROUTE[-1]} --rehearsal"]  # Small files are never official.
    for folder in ("configs", "slurm"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    with serving(tmp_path / "server") as mirror:
        if family == "bert":
            publish_bert(mirror, tmp_path / "scratch")
            source, settings = "source configs/bert/config_DGXB200.sh", settings | {"MODEL": tmp_path / "model"}
            settings |= {"TARGET": 1e-9, "PACKED_ROWS": 0}
            commands = [f"{commands[0]} --no-build", *(line.replace("0-7", "0-1") for line in ARRAY), *commands[1:]]
        else:
            publish_c4(mirror, tiny[family]["DATADIR"])
        exports = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in settings.items())
        environment = cluster.environment | {"MLPERF_TRAIN_MIRROR": mirror.url, "no_proxy": "127.0.0.1"}
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        script = "\n".join([source, f"export {exports}", "set -e", *commands])
        done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    jobs = "".join(path.read_text() for path in tmp_path.glob("slurm-*.out"))
    assert done.returncode == 0 and "time to train" in done.stdout, done.stdout + done.stderr + jobs

    tree = tmp_path / "Acme"
    assert ask("check", "--strict", tree).status == 1
    [system] = tree.glob("systems/*.json")
    system.write_text(json.dumps({name: text or "none" for name, text in json.loads(system.read_text()).items()}))
    checked = ask("check", "--strict", tree, "--json")
    [result] = checked.json["sets"]
    assert checked.status == 0, result["findings"]
    assert (result["benchmark"], result["rehearsal"], len(result["runs"])) == (f"{family}_custom", True, 3)
