"""Time the benchmark that `mlperf-train new` writes against a plain torch loop, and with a worker or TensorBoard.

python perf/own_benchmark.py
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import DataLoader

from mlperf_train.cli import main as train
from mlperf_train.commands.new.command import write_package
from mlperf_train.config.load import load_config
from mlperf_train.score import read_log

FILE, EPOCHS, ROUNDS = "spirals/spirals_benchmark.py", 8, 15


def plain_loop(workers: int) -> float:
    settings = load_config(FILE).settings
    own = settings.defined_by(settings)
    model, samples = own.model(), own.datasets()[0]
    optimizer, rates = own.build_optimizer(model), []
    loader = DataLoader(samples, settings.batchsize, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(EPOCHS):
        began = time.perf_counter()
        for inputs, targets in loader:
            own.sample_losses(model, {"inputs": inputs, "targets": targets}).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        rates.append(len(samples) / (time.perf_counter() - began))
    return median(rates)


def engine(setting: str = "NUM_WORKERS=") -> float:
    settings, logdir = ["DEVICE=cpu", "TARGET=2", f"NUMEPOCHS={EPOCHS}", setting], Path(tempfile.mkdtemp(dir="."))
    train(["run", FILE, "--runs", "1", "--logdir", str(logdir), *(f"--set={each}" for each in settings)])
    blocks = read_log(logdir / "result_0.txt").all("tracked_stats")
    return median(block.value["throughput"] for block in blocks)


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_package("spirals")
        contenders = {
            "plain loop": partial(plain_loop, 0),
            "plain loop, one worker": partial(plain_loop, 1),
            "engine": engine,
            "engine, one worker": partial(engine, "NUM_WORKERS=1"),
            "engine, TensorBoard": partial(engine, "TENSORBOARD=1"),
        }
        # A run lasts under a second, so the contenders take turns, and each ratio is of one round.
        rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    for name in contenders:
        rate, ratios = median(each[name] for each in rounds), [each[name] / each["plain loop"] for each in rounds]
        print(f"{name:<24}{rate:>8,.0f} samples/s  {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
