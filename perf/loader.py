"""Compare `bench resnet --part input` with torchvision's ImageFolder pipeline, on the same photographs and cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from photograph_folders import write_class_folders
from torchvision import datasets, transforms

BATCH = 64
BATCHES_FOR_EACH_WORKER = 24
PHOTOGRAPHS = 2000


def ours(folder: Path, workers: int, steps: int) -> dict:
    command = [sys.executable, "-m", "mlperf_train", "bench", "resnet", "--part", "input", "--no-model", "--json"]
    command += [f"--set={each}" for each in (f"DATADIR={folder}", f"BATCHSIZE={BATCH}", "DEVICE=cpu")]
    command += [f"--workers={workers}", f"--steps={steps}"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["loaders"][0]


def stock(folder: Path, workers: int, steps: int) -> float:
    """Return images/s, timed like ours: from the first request to the last batch, with the workers already started."""
    augment = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    images = datasets.ImageFolder(folder / "train", transforms.Compose([*augment, normalise]))
    order = torch.randint(len(images), (steps, BATCH)).tolist()
    requests = list(islice(order, workers))
    loader = torch.utils.data.DataLoader(images, batch_sampler=requests, num_workers=workers, persistent_workers=True)
    list(loader)
    requests[:] = order
    began = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="default: one for each core")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    workers, steps = arguments.workers, BATCHES_FOR_EACH_WORKER * arguments.workers
    with TemporaryDirectory() as scratch:
        few, many = (write_class_folders(Path(scratch, str(count)), count) for count in (PHOTOGRAPHS, 10 * PHOTOGRAPHS))
        turns = [
            (ours(few, workers, steps)["samples_per_second"], stock(few, workers, steps))
            for _ in range(arguments.rounds)
        ]
        ratios, (our_rate, stock_rate) = [a / b for a, b in turns], map(statistics.median, zip(*turns, strict=True))
        print(f"500 x 375 photographs to 224 x 224 crops, {workers} workers; medians of {len(turns)} turns")
        print(f"  ours         {our_rate:8,.0f} images/s\n  ImageFolder  {stock_rate:8,.0f} images/s", end="  ")
        print(f"ours is {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        for folder in (few, many):
            memory = ours(folder, workers, int(folder.name) // BATCH)["host_memory_gib"]
            print(f"  host memory after an epoch of {int(folder.name):,} images: {memory:.3f} GiB")


if __name__ == "__main__":
    main()
