"""Count the false alarms of `mlperf-train qualify` on a healthy cluster whose nodes all share this machine's cores.

    python perf/qualify_false_alarms.py [--runs 20] [--nodes 4] [--devices 1] [--busy 2]

Each node is the real command, forked after the imports. To keep a run short, `training` takes only its cheapest
benchmark, and the soak lasts a second. --busy adds processes that compute in bursts.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from mlperf_train.cli import main as mlperf_train
from mlperf_train.commands.qualify import command, workloads
from mlperf_train.commands.qualify.stages import training
from mlperf_train.config.registry import estimator_class, families
from mlperf_train.score.qualification.files import as_json

FORK = multiprocessing.get_context("fork")


def disturb() -> None:
    while True:
        end = time.monotonic() + random.uniform(0, 2)
        while time.monotonic() < end:
            pass
        time.sleep(random.uniform(0, 2))


def node(index: int, options: argparse.Namespace, out: Path) -> None:
    place = {"RANK": index, "WORLD_SIZE": options.nodes, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    place |= {
        "MASTER_ADDR": "127.0.0.1",
        "SLURMD_NODENAME": f"n{index}",
        "DATADIR": out.parent / "data",
        "DEVICE": "cpu",
    }
    os.environ.update({name: str(value) for name, value in place.items()})
    log = os.open(out.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    sys.exit(mlperf_train(["qualify", "--out", str(out), "--devices", str(options.devices), "--minutes", "0.017"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"runs": 20, "nodes": 4, "devices": 1, "busy": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    cheapest = {"bridgetower": ["bridgetower/mini"]}
    workloads.benchmarks()
    for family in families():
        estimator_class(family)
    training.benchmarks = lambda: cheapest
    command.write_qualification = lambda result, folder: (folder / "qualify.json").write_text(as_json(result))
    gc.freeze()
    for _ in range(options.busy):
        FORK.Process(target=disturb, daemon=True).start()
    alarms = repeats = 0
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "data").mkdir()
        Path(scratch, "data/samples").write_bytes(os.urandom(2**26))
        for run in range(options.runs):
            out = Path(scratch, f"run{run}")
            nodes = [FORK.Process(target=node, args=(index, options, out)) for index in range(options.nodes)]
            for process in nodes:
                process.start()
            for process in nodes:
                process.join()
            result, log = json.loads((out / "qualify.json").read_text()), out.with_suffix(".log").read_text()
            alarms, repeats = alarms + (not result["passed"]), repeats + log.count("suspect(s) again")
            verdict = "passed" if result["passed"] else f"FALSE ALARM\n{log}"
            print(
                f"run {run + 1}: {result['seconds']:.0f} s at a load of {os.getloadavg()[0]:.1f}: {verdict}", flush=True
            )
    print(f"{alarms} false alarm(s) in {options.runs} runs; suspects were measured again {repeats} time(s)")
    return int(alarms > options.runs // 20)


if __name__ == "__main__":
    sys.exit(main())
