"""Compare DLRM's input pipeline with a plain sequential read of the same file.

On data that `prepare` has not verified, the pipeline also checks every value; --unverified measures that.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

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
        benchmark, buffer = prepare(settings, 1, thorough=False).benchmark, bytearray(len(batch))
        benchmark = benchmark if arguments.unverified else benchmark.on_verified_data()
        order = benchmark.order(len(benchmark.inputs.train), seed=0)

        def plain() -> None:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

        def ours() -> None:
            for _ in feed.load(training_requests(order, benchmark.batching, 0, arguments.steps)):
                pass

        with Feed(benchmark, open_backend(settings, Placement()), benchmark.inputs.train, 1, training=True) as feed:
            for source in ("disk", "page cache"):
                times: dict[str, list[tuple[float, float]]] = {"plain": [], "ours": []}
                for read in (plain, ours) * arguments.rounds:
                    if source == "disk":
                        with path.open("rb") as file:
                            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    wall, cpu = time.perf_counter(), time.process_time()
                    read()
                    times[read.__name__].append((time.perf_counter() - wall, time.process_time() - cpu))
                for number, clock in enumerate(("wall time", "CPU time")):
                    seconds = (statistics.median(pair[number] for pair in each) for each in times.values())
                    theirs, own = (path.stat().st_size / each / 1e9 for each in seconds)
                    print(f"from the {source}, by {clock}: {own:.2f} GB/s, {own / theirs:.0%} of a plain {theirs:.2f}")


if __name__ == "__main__":
    main()
