"""Measure the scorer's CPU time, start-up time and memory, and those of MLCommons' tools in the same run."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
OURS = [str(Path(sys.executable).with_name("mlperf-score"))]
THEIRS = [sys.executable, str(ROOT / "perf/official_scorer.py")]
PARSE_ONLY = "import sys, mlperf_logging.compliance_checker.mlp_parser as p; p.parse_file(sys.argv[1], '5.0.0')"
TEN_LOGS = "v5.0/NVIDIA/results/nyx_n1_ngc25.04_nemo/llama2_70b_lora"
NOISE = b" 3: NCCL INFO Channel 07/0 : 3[3] -> 4[4] via P2P/CUMEM, step 1234, loss 1.2345, 56.7 samples/s\n"
RECORD = b':::MLLOG {"time_ms": 1, "key": "tracked_stats", "value": {"loss": 1.5}, "metadata": {"file": "t.py"}}\n'


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure(command: Sequence[object], folder: Path) -> Cost:
    began = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, wall = os.waitstatus_to_exitcode(status), time.perf_counter() - began
        errors.seek(0)
        if process.returncode not in (0, 1) or b"Traceback" in errors.read():
            raise SystemExit(f"{command} failed, so its timing would mean nothing")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def whole_corpus(corpus: Path, scratch: Path) -> None:
    sets = scratch / "sets.json"
    sets.write_bytes(subprocess.run([*OURS, "--json", corpus], stdout=subprocess.PIPE).stdout)
    before = [measure([*OURS, "check", corpus], scratch).cpu for _ in range(2)]
    theirs = measure([*THEIRS, sets], scratch).cpu
    ours = statistics.median([*before, *(measure([*OURS, "check", corpus], scratch).cpu for _ in range(2))])
    count = len(json.loads(sets.read_bytes())["sets"])
    print(f"Score and check {count} sets, CPU time: ours {ours:.1f} s, official {theirs:.1f} s: 1/{theirs / ours:.1f}")


def cold_start(logs: Path, scratch: Path) -> None:
    start_only = [sys.executable, "-m", "mlperf_logging.result_summarizer", "--help"]
    turns = [(measure([*OURS, logs], scratch).wall, measure(start_only, scratch).wall) for _ in range(11)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"Score ten logs: ours {ours:.2f} s; start the official summarizer: {theirs:.2f} s: 1/{theirs / ours:.1f}")


def large_log(scratch: Path, megabytes: int, newlines: bool) -> None:
    """Time a real log that is padded to `megabytes`, with a record after every 20 kB of other output."""
    path, block = scratch / "result_0.txt", NOISE * 200 + RECORD
    shutil.copy(ROOT / "logs/examples/resnet_mini/result_0.txt", path)
    with path.open("ab") as file:
        for _ in range(megabytes * 10**6 // len(block)):
            file.write(block if newlines else block.replace(b"\n", b"\r"))
    ours = measure([*OURS, path], scratch)
    theirs = measure([sys.executable, "-c", PARSE_ONLY, path], scratch)
    print(
        f"A {megabytes} MB log{'' if newlines else ' without line feeds'}: ours {ours.megabytes:.0f} MB in "
        f"{ours.cpu:.1f} s; the official parser alone {theirs.megabytes:.0f} MB in {theirs.cpu:.1f} s"
    )


def report(corpus: Path, scratch: Path) -> None:
    shutil.copytree(corpus, scratch / "again")
    scoring = measure([*OURS, corpus, scratch / "again"], scratch).wall
    seconds = measure([*OURS, "report", corpus, scratch / "again", "-o", "page.html"], scratch).wall
    page = (scratch / "page.html").read_text()
    size = f"{page.count('<section')} sets, {len(page) / 1e6:.1f} MB"
    print(f"A report on {size}: {seconds:.1f} s; scoring them alone: {scoring:.1f} s: {seconds / scoring:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=ROOT.parent / "shared/corpus", help="holds *.tar.xz")
    archives = sorted(parser.parse_args().corpus.glob("*.tar.xz"))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # These come first, since a child's peak memory starts at this process's.
        for megabytes, newlines in ((100, True), (1000, True), (1000, False)):
            large_log(scratch, megabytes, newlines)
        if not archives:
            print("The comparisons on published logs are skipped: there is no corpus.")
            return
        for archive in archives:
            with tarfile.open(archive) as file:
                file.extractall(scratch / "corpus", filter="data")
        cold_start(scratch / "corpus" / TEN_LOGS, scratch)
        whole_corpus(scratch / "corpus", scratch)
        report(scratch / "corpus", scratch)


if __name__ == "__main__":
    main()
