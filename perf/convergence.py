"""Compare the samples that small models need to reach their targets in bf16 and in each lower precision.

A GPU uses the real formats. A CPU rounds to them and accumulates in fp32, with the tests' stand-in for Transformer
Engine's kernels. Each run prints a line as it ends. The exit status is 1 if a precision falls outside bf16's spread.
"""

import argparse
import io
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import torch

from mlperf_train import cli
from mlperf_train.backends.cpu import backend as cpu
from mlperf_train.backends.cuda import matmuls
from mlperf_train.mllog.records import Log
from mlperf_train.score import read_log

Texts = dict[str, object]

# llama31/mini's heads and matrices are too small for a GPU's FP8 attention and NVFP4. llama31_wide's are not.
WIDE = {"OVERWRITTEN_NUM_LAYERS": 2, "HIDDEN_SIZE": 128, "NUM_HEADS": 1, "NUM_KV_HEADS": 1, "FFN_SIZE": 256}
WIDE |= {"SEQ_LENGTH": 128, "MINIBS": 4, "MBS": 4, "VAL_MBS": 8, "VAL_SAMPLES": 32}
MODELS: dict[str, tuple[str, Texts]] = {
    "llama31": ("llama31/mini", {}),
    "llama31_wide": ("llama31/mini", WIDE),
    "bert": ("bert/mini", {}),
}
PRECISIONS: dict[str, Texts] = {
    "fp8": {"FP8": 1},
    "fp8+sharding": {"FP8": 1, "SHARDING": "optimizer"},  # As in the shipped configs, gradients are then bf16 too.
    "fp8+head": {"FP8": 1, "FP8_HEAD": 1},
    "fp8+head+attention": {"FP8": 1, "FP8_HEAD": 1, "FP8_ATTENTION": 1, "FP8_RECIPE": "current"},
    "nvfp4+switch": {"FP4": 1, "FP8_RECIPE": "current"},
}
SHARE_IN_FP4 = 349 / 396  # NVIDIA's LoRA entry on 8 GB200 switches after this share of its steps to the target.
BLACKWELL = (10, 0)


class Refused(Exception):
    """The run did not start, for instance because the device lacks the precision."""


@contextmanager
def emulation() -> Iterator[None]:
    """Give the CPU back end a Blackwell's providers, without the size limits that only its kernels have."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import pytest

    from tests.support import te_kernels, te_stand_in
    from tests.support.bf16_units import bf16_units

    with pytest.MonkeyPatch.context() as patch:
        te_stand_in.install(patch, BLACKWELL)
        patch.setattr(cpu, "TorchMatmuls", lambda s, _: matmuls.choose_matmuls(replace(s, compile=False), BLACKWELL))
        patch.setattr(matmuls, "NVFP4", replace(matmuls.NVFP4, alignment=16))
        patch.setattr(te_kernels, "supports_head_size", lambda _: True)
        with bf16_units():
            yield


def train(config: str, settings: Texts) -> Log:
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
        flags = [f"--set={name}={value}" for name, value in (settings | {"LOGDIR": folder, "NEXP": 1}).items()]
        if cli.main(["run", config, *flags]) == 2:
            raise Refused(messages.getvalue().strip().splitlines()[-1])
        return read_log(Path(folder) / "result_0.txt")


def samples_to_target(log: Log) -> float:
    """Interpolate between the last two evaluations, whose interval is as wide as the differences in question."""
    if log.first("run_stop").metadata["status"] != "success":
        return math.inf
    points = [(record.metadata["samples_count"], record.value) for record in log.all("eval_accuracy")]
    if len(points) == 1:
        return points[0][0]
    *_, ((before, worse), (after, better)) = pairwise(points)
    return before + (after - before) * (log.value("quality_target") - worse) / (better - worse)


def compare(model: str, precisions: list[str], seeds: range, device: str) -> bool:
    """Return whether no precision needs more samples, on average, than bf16's slowest seed."""
    config, changes = MODELS[model]
    common = changes | {"DEVICE": device, "PRECISION": "bf16", "NUM_WORKERS": 0, "WARMUP_TRAIN_STEPS": 0}

    def runs(name: str, settings: Texts) -> tuple[list[float], int]:
        found = []
        for seed in seeds:
            with emulation() if device == "cpu" else nullcontext():
                log = train(config, common | settings | {"SEED": seed})
            found.append(samples_to_target(log))
            print(f"{model}, {name}, seed {seed}: {found[-1]:.0f}", file=sys.stderr, flush=True)
        return found, log.value("global_batch_size")

    def report(name: str, found: list[float], verdict: str) -> None:
        spread = f"mean {mean(found):.0f}, from {min(found):.0f} to {max(found):.0f}"
        print(f"{model:<14}{name:<20}{spread:<34}{verdict}", flush=True)

    baseline, batch = runs("bf16", {})
    report("bf16", baseline, f"{len(seeds)} seeds")
    if math.inf in baseline:
        return False
    passed = True
    for name in precisions:
        settings = PRECISIONS[name]
        if "FP8_HEAD" in settings and not config.startswith("llama"):
            continue
        if "FP4" in settings:
            settings = settings | {"FP4_STEPS": round(SHARE_IN_FP4 * mean(baseline) / batch)}
        try:
            found = runs(name, settings)[0]
        except Refused as reason:
            print(f"{model:<14}{name:<20}not measured: {reason}", flush=True)
            continue
        within = mean(found) <= max(baseline)
        report(
            name, found, f"{mean(found) / mean(baseline):.3f} of bf16, {'within' if within else 'OUTSIDE'} its spread"
        )
        passed &= within
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    models = options.models or ["llama31" if options.device == "cpu" else "llama31_wide", "bert"]
    passed = True
    for model in models:
        try:
            passed &= compare(model, options.precisions, range(1, options.seeds + 1), options.device)
        except Refused as reason:
            print(f"{model:<14}not measured: {reason}", flush=True)
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
