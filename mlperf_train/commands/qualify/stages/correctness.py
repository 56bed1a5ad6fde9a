"""Take the same seeded training steps on every device, and multiply matrices whose product is known exactly."""

from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch

from mlperf_train.backends.base import Backend
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.qualify.devices import DEADLINE, Texts, open_device
from mlperf_train.commands.qualify.inspection import Inspection
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.stages.compute import MATMUL_SIZES, size_class
from mlperf_train.commands.qualify.suspects import Fault, Faults, answered, confirm
from mlperf_train.config.registry import estimator_class, estimator_of, families, settings_class
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.score.qualification.result import Threshold
from mlperf_train.settings_parser import parse_settings

_STEPS, _RATE = 3, 1e-3
_FLOORS = {"fp32": 1e-4, "bfloat16": 1e-2}
_REPEAT_FACTOR = 10
_INNER_SIZE = 1024  # Sums of this many products of -1, 0 and 1 stay below 256, up to which bf16 is exact.
_MAJORITY = 3
THRESHOLDS = [
    Threshold(
        "training steps",
        f"{_FLOORS['fp32']:.2%} in fp32 and {_FLOORS['bfloat16']:.0%} in bf16, or {_REPEAT_FACTOR} times the usual "
        "difference between two runs on one device",
        "Some kernels add in no fixed order.",
    ),
    Threshold("exact matmul", "no wrong sum, even once", "Its inputs are small whole numbers, so nothing is rounded."),
]


def exact_check(backend: Backend) -> Callable[[], int]:
    """Return a function that multiplies on the device, and counts the rows whose sums differ from the host's."""
    size, generator = MATMUL_SIZES[size_class(backend)], torch.Generator().manual_seed(0)
    left, right = (
        torch.randint(-1, 2, shape, generator=generator) for shape in ((size, _INNER_SIZE), (_INNER_SIZE, size))
    )
    expected = (left * right.sum(1)).sum(1)
    left, right = (each.to(backend.compute_dtype).to(backend.device) for each in (left, right))
    return lambda: int((torch.mm(left, right).float().sum(1).cpu() != expected).sum())


def _train(backend: Backend, texts: Texts) -> list[float]:
    """Return the losses and the norm of each matrix's change."""
    numbers = []
    for family in (family for family in families() if estimator_class(family).small_model.checks_steps):
        torch.manual_seed(0)
        usual = synthetic_benchmark(parse_settings(settings_class(family), {**texts, "COMPILE": "0"}), replicas=1)[0]
        small = estimator_of(usual).small_copy(backend.kernels.matmuls.alignment)
        stepper, generator = build_stepper(small, backend, World(), Mesh()), torch.Generator().manual_seed(0)
        before = {name: each.to("cpu", copy=True) for name, each in stepper.whole_tensors() if each.ndim > 1}
        for _ in range(_STEPS):
            batches = [
                small.synthetic_batch(small.batching.micro, generator) for _ in range(small.batching.accumulation)
            ]
            numbers.append(backend.read_async(stepper.step(batches, _RATE))())
        numbers += [
            float((each.cpu() - before[name]).norm()) for name, each in stepper.whole_tensors() if name in before
        ]
    return numbers


def measure(placement: Placement, texts: Texts) -> Message:
    backend = open_device(placement, texts)
    wrong_sums = exact_check(backend)()
    return {
        "runs": [_train(backend, texts) for _ in range(2)],
        "wrong_sums": wrong_sums,
        "precision": backend.precision,
    }


def _difference(found: Sequence[float], expected: Sequence[float]) -> float:
    """Return the largest relative difference, which is infinite if a number is not finite."""
    if len(found) != len(expected) or not np.isfinite([found, expected]).all():
        return np.inf
    return float(np.max(np.abs(np.subtract(found, expected)) / np.maximum(np.abs(expected), 1e-12)))


def run(inspection: Inspection) -> None:
    task = inspection.task("correctness", DEADLINE)
    outcomes = inspection.measure(task, inspection.each_device())
    first = answered(outcomes)
    # A device that is known to be wrong has no vote.
    voters = {
        subject: each
        for subject, each in first.items()
        if not each["wrong_sums"] and _difference(*each["runs"]) < np.inf
    }
    runs = [each["runs"][0] for each in voters.values()]
    usual = np.median([each for each in runs if len(each) == len(runs[0])], axis=0).tolist() if runs else []
    tolerance = max(
        [_FLOORS[each["precision"]] for each in first.values()]
        + [_REPEAT_FACTOR * median([_difference(*each["runs"]) for each in voters.values()] or [0])]
    )
    tie = len(runs) == _MAJORITY - 1 and _difference(*runs) > tolerance

    def judge(answer: Message, _: object) -> Faults:
        faults = {}
        if wrong := answer["wrong_sums"]:
            faults["exact"] = Fault(f"{wrong} row(s) of an exact matmul are wrong", 0, wrong)
        if not np.isfinite(answer["runs"]).all():
            faults["steps"] = Fault("its training steps give numbers that are not finite", "finite", "not finite")
        elif usual and (error := max(_difference(each, usual) for each in answer["runs"])) > tolerance / (1 + tie):
            others = "the other device's, and a third is needed to tell which is wrong" if tie else "its peers'"
            text = f"its training steps differ by {error:.2%} from {others}; the limit is {tolerance:.2%}"
            faults["steps"] = Fault(text, tolerance, min(error, 1e9))
        return faults

    latest, blamed = confirm(inspection, task, outcomes, judge), inspection.failed_nodes
    for subject, answer in first.items():  # Noise cannot cause this, so it counts even if it does not recur.
        if (wrong := answer["wrong_sums"]) and not latest[subject]["wrong_sums"] and subject.nodes[0] not in blamed:
            message = f"{wrong} row(s) of an exact matmul were wrong once, and right in a repeat"
            inspection.find("error", subject, message, 0, wrong)
    if len(first) == 1:
        inspection.remarks.append(
            "the training steps have no other device to compare with; `doctor` compares with a CPU"
        )
