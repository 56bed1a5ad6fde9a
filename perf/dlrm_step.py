"""Compare DLRM's tables, and its whole training step, with plain torch and, if it is installed, with TorchRec.

The model is the official one with its large tables cut, and the indices are uniform. All contenders compute in one
precision, and take turns in one process. On a CPU with one thread the times are CPU time, and otherwise wall time.

TorchRec asks for a CUDA build of FBGEMM and an old torchmetrics, so install it apart and put FOLDER on PYTHONPATH:
    pip install --no-deps --target FOLDER torchrec fbgemm-gpu-cpu tensordict 'pyvers<0.3' pyre-extensions typing-inspect
It also imports cloudpickle, torchmetrics and tqdm. For a GPU, take fbgemm-gpu in place of fbgemm-gpu-cpu.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.dlrm.benchmark import EPSILON, DlrmBenchmark
from mlperf_train.benchmarks.dlrm.model import DlrmShape, Network
from mlperf_train.commands.bench.synthetic import synthetic_batches, synthetic_benchmark
from mlperf_train.config.load import load_config
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.local_modules import LocalModulesStepper
from mlperf_train.engine.warm_up import warm_up
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World

RATE = 0.004
Steps = dict[str, Callable[[Batch], object]]


def ours(benchmark: DlrmBenchmark, backend: Backend, gradient: Tensor) -> Steps:
    stepper, rate = LocalModulesStepper(benchmark, backend, World()), torch.tensor(RATE, device=backend.device)
    warm_up(benchmark, stepper, backend, evaluates=False)
    tables, rounded = stepper.model.tables, gradient.to(backend.compute_dtype)

    def only_tables(batch: Batch) -> None:
        tables(backend.upload(batch)["rows"][:, 1 + benchmark.shape.dense :]).backward(rounded)
        tables.update(1.0, rate, {"epsilon": EPSILON})

    return {"tables": only_tables, "step": lambda batch: stepper.step([batch], RATE)}


def peer(backend: Backend, sums: Callable, logits: Callable, parameters: list[Tensor], gradient: Tensor) -> Steps:
    optimizer = torch.optim.Adagrad(parameters, RATE, eps=EPSILON)

    def only_tables(batch: Batch) -> None:
        sums(backend.upload(batch)).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    def step(batch: Batch) -> None:
        batch = backend.upload(batch)
        with backend.autocast():
            loss = F.binary_cross_entropy_with_logits(logits(batch).float().flatten(), batch["labels"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"tables": only_tables, "step": step}


def bags_of(batch: Batch, shape: DlrmShape) -> tuple[Tensor, ...]:
    return batch["rows"][:, 1 + shape.dense :].long().split(shape.lookups, 1)


def plain_torch(benchmark: DlrmBenchmark, backend: Backend, gradient: Tensor) -> Steps:
    shape, network = benchmark.shape, Network(benchmark.shape).to(backend.device)
    tables = [nn.EmbeddingBag(rows, shape.width, mode="sum", sparse=True, device=backend.device) for rows in shape.rows]
    for table in tables:
        nn.init.uniform_(table.weight, -(len(table.weight) ** -0.5), len(table.weight) ** -0.5)

    def sums(batch: Batch) -> Tensor:
        return torch.cat([table(bag) for table, bag in zip(tables, bags_of(batch, shape), strict=True)], 1)

    parameters = [*network.parameters(), *(table.weight for table in tables)]
    return peer(backend, sums, lambda batch: network(batch["dense"], sums(batch)), parameters, gradient)


def with_torchrec(benchmark: DlrmBenchmark, backend: Backend, gradient: Tensor) -> Steps:
    """Its DLRM_DCN on FBGEMM's tables, which apply exact Adagrad in the backward pass, as in the reference."""
    from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.models.dlrm import DLRM_DCN
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    shape, width, names = benchmark.shape, benchmark.shape.width, list(map(str, range(len(benchmark.shape.rows))))
    configs = [EmbeddingBagConfig(rows, width, f"t{n}", feature_names=[str(n)]) for n, rows in enumerate(shape.rows)]
    tables = FusedEmbeddingBagCollection(
        configs, torch.optim.Adagrad, {"lr": RATE, "eps": EPSILON}, device=backend.device
    )
    bottom, top = [4 * width, 2 * width, width], [8 * width, 8 * width, 4 * width, 2 * width, 1]
    model = DLRM_DCN(tables, shape.dense, bottom, top, 3, 4 * width, backend.device)
    dense = [each for name, each in model.named_parameters() if not name.startswith("sparse_arch")]
    model.inter_arch.to(backend.device)
    lengths = torch.tensor(shape.lookups, device=backend.device).repeat_interleave(len(gradient))

    def features(batch: Batch) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(names, torch.cat([bag.flatten() for bag in bags_of(batch, shape)]), lengths=lengths)

    return peer(
        backend, lambda b: tables(features(b)).values(), lambda b: model(b["dense"], features(b)), dense, gradient
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rows", type=int, help="the most rows of a table")
    arguments = parser.parse_args()
    batch, rows, repeats = (2048, 200_000, 1) if arguments.device == "cpu" else (6912, 1_000_000, 20)
    batch, rows = arguments.batch or batch, arguments.rows or rows
    assignments = [f"DEVICE={arguments.device}", f"PRECISION={arguments.precision}", "DGXNGPU=1"]
    settings = load_config(
        "dlrm/DGXH100", None, [*assignments, f"BATCHSIZE={batch}", f"MAX_TABLE_ROWS={rows}"]
    ).settings
    benchmark, backend = synthetic_benchmark(settings, replicas=1)[0], open_backend(settings, Placement())
    gradient = 1e-4 * torch.randn(batch, len(benchmark.shape.rows) * benchmark.shape.width, device=backend.device)
    builders = {"ours": ours, "plain torch": plain_torch}
    if find_spec("torchrec"):
        builders["TorchRec"] = with_torchrec
    else:
        print("TorchRec is not measured, since it is not installed; --help says how to install it")
    contenders = {name: build(benchmark, backend, gradient) for name, build in builders.items()}
    batches = cycle(synthetic_batches(benchmark, backend, seed=0))
    clock = time.process_time if arguments.device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    print(f"{backend.describe()}, {backend.precision}, batch {batch}, tables of at most {rows:,} rows")
    for part in ("tables", "step"):
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 + arguments.rounds):
            for name, steps in contenders.items():
                began = clock()
                for _ in range(repeats):
                    steps[part](next(batches))
                backend.synchronize()
                rates[name].append(repeats * batch / (clock() - began))
        medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
        for name, rate in medians.items():
            print(f"{part:<7} {name:<12} {rate:>12,.0f} samples/s   ours is {medians['ours'] / rate:.2f}x")


if __name__ == "__main__":
    main()
