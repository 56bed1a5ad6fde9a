"""Count what one rank does in a training step of each shipped GPU config of BERT and the Llamas. It needs no GPU.

The step is traced uncompiled, on fake tensors and torch's fake process group. Each operator launches at least one
kernel there; compiling fuses most of them, and a CUDA graph launches them all at once. A collective's bytes are those
of its whole tensor, twice for an all-reduce.
"""

import argparse
import sys
from pathlib import Path

from mlperf_train.config.load import shipped_configs

sys.path.insert(0, str(Path(__file__).parents[1]))

from mlperf_train.config.registry import estimator_of
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.layout import Layout
from tests.support.fake_ranks import assumed
from tests.support.step_counts import count_step

FAMILIES = ("bert", "llama_lora", "llama31")


def nvidias_bytes(benchmark: Benchmark, layout: Layout) -> float:
    """Return the bytes of weights and gradients that rank 0 exchanges in a step of NVIDIA's entries.

    They sum 16-bit gradients once in a step, and LoRA's in fp32. Llama 3.1 gathers its blocks in FP8, or in bf16 for
    FP4, and splits the embedding and the head over the TP ranks. Where the optimizer has several copies, each shard's
    sum is all-reduced between them. BERT's is assumed to have one in each node.
    """
    if layout.dp * layout.cp == 1:
        return 0
    family, shape = benchmark.settings.family, benchmark.inputs.shape
    trained = estimator_of(benchmark).trained_parameters() / layout.tp
    if family == "llama_lora":
        return 2 * trained * 4
    copies = layout.shard_size < layout.dp * layout.cp
    if family == "bert":
        return 4 * trained * (1 + copies / layout.shard_size)
    table = shape.vocabulary * shape.hidden / layout.tp
    own_layers = sum(map(len, layout.stages(shape.layers)[:: layout.pp]))
    blocks, tables = (trained - 2 * table) * own_layers / shape.layers, table * (2 if layout.pp == 1 else 1)
    between_copies = 4 * (blocks + tables) / layout.shard_size if copies else 0
    return (4 if benchmark.settings.fp4 else 3) * blocks + 4 * tables + between_copies


def main() -> None:
    usual = [
        name for name in shipped_configs() if name.startswith(FAMILIES) and not ("mini" in name or "Gaudi" in name)
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=usual, help="shipped configs (default: all of those)")
    print(f"{'':<24}{'operators':>10}{'graph':>6}{'syncs':>6}{'GB: activations':>17}{'weights':>9}{'NVIDIA':>8}")
    for name in parser.parse_args().configs:
        benchmark, layout = assumed(name, {})
        counts, graph = count_step(benchmark, layout), "yes" if benchmark.settings.cuda_graphs else "no"
        moved = [counts.pop(f"bytes of {cargo}", 0) / 1e9 for cargo in ("activations", "weights")]
        line = f"{name:<24}{counts.pop('operators'):>10,}{graph:>6}{counts.pop('synchronisations', 0):>6}"
        line += f"{moved[0]:>17.2f}{moved[1]:>9.2f}{nvidias_bytes(benchmark, layout) / 1e9:>8.2f}"
        print(line, "; ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items())), sep="  ", flush=True)


if __name__ == "__main__":
    main()
