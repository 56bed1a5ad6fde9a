"""Compare the download of one large file with curl followed by md5sum, from the same local server."""

import argparse
import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

OURS = """
import sys
from contextlib import ExitStack
from pathlib import Path
from mlperf_train.download.order import carry_out, make_order
from mlperf_train.interface.sources import Hosted, Source
source = Source("DATADIR", {"file": ""}, Hosted("perf", ""))
with ExitStack() as connections:
    carry_out([make_order(source, Path(sys.argv[1]), connections)])
"""
# Ours also flushes the file to the disk before it renames it. The peer is spared that.
PEER = 'curl -fsS -o "$0/file" "$MLPERF_TRAIN_MIRROR/files/file" && md5sum "$0/file" >/dev/null'


def publish(root: Path, url: str, mebibytes: int) -> None:
    block, digest = os.urandom(1 << 20), hashlib.md5()
    with (root / "files/file").open("wb") as file:
        for _ in range(mebibytes):
            file.write(block)
            digest.update(block)
        os.fsync(file.fileno())
    (root / "metadata/perf.md5").write_text(f"{digest.hexdigest()}  file\n")
    (root / "metadata/perf.uri").write_text(f"{url}/files\n")


def measure(command: list[str], folder: Path) -> tuple[float, float, float]:
    """Return the seconds, CPU seconds and peak MiB of a command that fills `folder`."""
    folder.mkdir()
    began = time.perf_counter()
    process = subprocess.Popen([*command, str(folder)], stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if process.returncode:
        sys.exit(f"{command[0]} failed")
    shutil.rmtree(folder)
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 2048], metavar="MIB")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    commands = {"ours": [sys.executable, "-c", OURS], "curl + md5sum": ["sh", "-c", PEER]}
    with TemporaryDirectory() as scratch:
        for name in ("files", "metadata"):
            Path(scratch, name).mkdir()
        serve = [sys.executable, str(Path(__file__).parents[1] / "tests/support/mirror.py"), scratch]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                os.environ.update(MLPERF_TRAIN_MIRROR=(url := server.stdout.readline().strip()), no_proxy="127.0.0.1")
                for size in options.sizes:
                    publish(Path(scratch), url, size)
                    report(size, commands, options.repeats, Path(scratch, "out"))
            finally:
                server.terminate()


def report(size: int, commands: dict[str, list[str]], repeats: int, folder: Path) -> None:
    rounds = [[measure(command, folder) for command in commands.values()] for _ in range(repeats)]
    rates = []
    for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, cpu, peak = map(statistics.median, zip(*runs, strict=True))
        rates.append(size / seconds)
        print(f"{size:>6} MiB  {name:<14}{rates[-1]:>6.0f} MiB/s {cpu:>6.1f} s of CPU {peak:>5.0f} MiB of memory")
    print(f"{size:>6} MiB  ratio of rates {rates[0] / rates[1]:.2f}")


if __name__ == "__main__":
    main()
