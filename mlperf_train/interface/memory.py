"""The types with which an `Estimator` counts the bytes of a training step."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from mlperf_train.ops.kernels import Kernels

FP32 = 4


@dataclass(frozen=True)
class LowPrecisionBytes:
    """The bytes that one value takes under FP8 or FP4, in each place where it is kept."""

    frozen: float  # In a frozen matrix that is not sharded.
    weight_copy: float  # In the quantized copy of any other matrix, if backward needs one.
    activation: float  # In the saved input of a trained matrix.
    scratch: float = 0  # In temporary tensors, while uncompiled code quantizes.


@dataclass(frozen=True)
class Precision:
    kernels: Kernels
    width: int  # The bytes of a value in the compute precision.
    low: LowPrecisionBytes | None = None
    one_graph: bool = False  # Whether Inductor compiles a whole block, and so chooses what is saved for backward.


class Memory(NamedTuple):
    """The bytes in use at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    working: float  # Gathered and cast weights, communication buffers, logits, and the block being computed.

    @property
    def gib(self) -> float:
        return sum(self) / 2**30


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
