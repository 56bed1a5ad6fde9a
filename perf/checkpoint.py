"""Compare the pause of a checkpoint with a plain copy to host memory, and with saves that block.

Usage: python perf/checkpoint.py [FOLDER]. The files go to a temporary folder in FOLDER. It uses a GPU if there is one.
"""

import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from mlperf_train.api import Benchmark, Facts, Settings
from mlperf_train.backends.select import open_backend
from mlperf_train.commands.prepare import prepare
from mlperf_train.config.load import load_config
from mlperf_train.data.loader import Batch, all_real
from mlperf_train.engine.checkpoints.saver import Checkpoints, Saver
from mlperf_train.engine.checkpoints.sketch import StartingModel
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.host.durable import sync
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World

WIDTH, LAYERS, ROUNDS = 1024, 32, 5
EVERY = 10_000  # No save comes near its deadline.


class StackSettings(Settings):
    facts = Facts("stack", metric="error", higher_is_better=False, target=0, runs=1)


class Stack(Benchmark):
    def datasets(self) -> tuple[TensorDataset, TensorDataset]:
        return TensorDataset(torch.randn(64, WIDTH)), TensorDataset(torch.randn(64, WIDTH))

    def model(self) -> nn.Module:
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def sample_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch["inputs"]).float().square().mean(1)

    sample_metrics = sample_losses


SETTINGS, BENCHMARK = StackSettings, Stack


def measure(folder: Path) -> tuple[int, dict[str, list[float]]]:
    settings, world = load_config(__file__, None, ["NUM_WORKERS=0"]).settings, World()
    benchmark, backend = prepare(settings, 1, thorough=False).benchmark, open_backend(settings, Placement())
    stepper, seconds = build_stepper(benchmark, backend, world, Mesh()), defaultdict(list)
    batch = all_real(benchmark.synthetic_batch(settings.batchsize, torch.Generator()), settings.batchsize)

    def timed(name: str, work: Callable[..., object], *arguments: object) -> None:
        began = time.perf_counter()
        work(*arguments)
        backend.synchronize()
        seconds[name].append(time.perf_counter() - began)

    def torch_save() -> None:
        torch.save(tensors, folder / "peer.pt")
        sync(folder / "peer.pt")

    def copy() -> None:
        for name, tensor in tensors.items():
            host[name].copy_(tensor, non_blocking=True)

    stepper.step([batch], 1e-4)
    state = (each for weight, kept in stepper.optimizer.state.items() for each in (weight, *kept.values()))
    tensors = {str(number): each.detach() for number, each in enumerate(state)}
    host = {name: torch.zeros(each.shape, pin_memory=backend.pins_memory) for name, each in tensors.items()}
    for _ in range(ROUNDS):
        timed("plain copy to the host", copy)
        timed("torch.save, synced", torch_save)
        timed("dcp.save", lambda: dcp.save(tensors, checkpoint_id=folder / "peer", no_dist=True))
        timed("a step", stepper.step, [batch], 1e-4)
        model = StartingModel(benchmark, stepper)
        with Saver(Checkpoints(folder, EVERY), stepper, backend, world, Mesh().layout, model) as saver:
            saver.prepare()
            timed("our pause", saver.start, 1)
            while not (finished := saver.poll(1)):
                timed("a step during our write", stepper.step, [batch], 1e-4)
            seconds["our write, in the background"].append(finished.write_seconds)
    return sum(each.nbytes for each in tensors.values()), seconds


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        size, seconds = measure(Path(folder))
    print(f"{size / 1e6:.0f} MB of weights and AdamW's state; medians of {ROUNDS} rounds")
    print(f"{'':<30}{'ms':>9}{'x the copy':>12}")
    copy = median(seconds["plain copy to the host"])
    for name, values in seconds.items():
        print(f"{name:<30}{1000 * median(values):>9.1f}{median(values) / copy:>12.2f}")


if __name__ == "__main__":
    main()
