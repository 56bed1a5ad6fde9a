"""Compare DLRM's input pipeline with a plain sequential read of the same file.

On data that `prepare` has not verified, the pipeline also checks every value; --unverified measures that.
A plain read reuses one buffer, which stays in the processor's cache. No loader that reads ahead can do that, so a
second peer reads into as many buffers as the loader has in flight.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from mlperf_train.backends.select import open_backend
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.prepare import prepare
from mlperf_train.config.load import load_config
from mlperf_train.data.order import training_requests
from mlperf_train.engine.feed import Feed
from mlperf_train.parallel.placement import Placement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--unverified", action="store_true")
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=arguments.folder) as folder:
        assignments = ["DEVICE=cpu", "DGXNGPU=1", "TARGET=0.8", f"DATADIR={folder}", f"NUM_WORKERS={arguments.workers}"]
        settings, path = load_config("dlrm/DGXH100", None, assignments).settings, Path(folder, "train_data.bin")
        synthetic = synthetic_benchmark(settings, replicas=1)[0]
        batch = synthetic.synthetic_batch(settings.batchsize, torch.Generator())["rows"].numpy().tobytes()
        Path(folder, "val_data.bin").write_bytes(batch)
        with path.open("wb") as file:
            file.writelines([batch] * arguments.steps)
            os.fsync(file)
        benchmark = prepare(settings, 1, thorough=False).benchmark
        benchmark = benchmark if arguments.unverified else benchmark.on_verified_data()
        order = benchmark.order(len(benchmark.inputs.train), seed=0)
        buffers = [bytearray(batch) for _ in range(2 * arguments.workers + 2)]

        def plain(count: int) -> None:
            with path.open("rb", buffering=0) as file:
                for step in range(arguments.steps):
                    file.readinto(buffers[step % count])

        def ours() -> None:
            for _ in feed.load(training_requests(order, benchmark.batching, 0, arguments.steps)):
                pass

        reads = {"ours": ours, "plain": lambda: plain(1), "plain, several buffers": lambda: plain(len(buffers))}
        with Feed(benchmark, open_backend(settings, Placement()), benchmark.inputs.train, 1, training=True) as feed:
            ours()  # This allocates the buffers.
            for source in ("disk", "page cache"):
                rounds = [[rates(read, path, source) for read in reads.values()] for _ in range(arguments.rounds)]
                medians = np.median(rounds, axis=0)
                for name, (wall, cpu), shares in zip(reads, medians, medians[0] / medians, strict=True):
                    figures = f"{wall:5.2f} GB/s (ours {shares[0]:.0%}), by CPU time {cpu:5.2f} (ours {shares[1]:.0%})"
                    print(f"{source:<11} {name:<23} {figures}")


def rates(read: Callable[[], None], path: Path, source: str) -> tuple[float, float]:
    """Return GB/s by wall time and by CPU time."""
    if source == "disk":
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    size, wall, cpu = path.stat().st_size / 1e9, time.perf_counter(), time.process_time()
    read()
    return size / (time.perf_counter() - wall), size / (time.process_time() - cpu)


if __name__ == "__main__":
    main()
