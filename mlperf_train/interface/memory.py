"""The terms in which `plan` counts the bytes of a training step."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from mlperf_train.ops.kernels import Kernels

FP32 = 4


@dataclass(frozen=True)
class LowPrecisionBytes:
    """Bytes of a value under FP8 or FP4."""

    stored: float  # In a frozen matrix that is not sharded.
    copied: float  # In the copy of any other matrix, if one waits for the backward pass.
    row: float  # In the input of a trained matrix.
    scratch: float = 0  # While a tensor is being quantized, outside compiled code.


@dataclass(frozen=True)
class Precision:
    kernels: Kernels
    width: int  # Bytes of a value in the compute precision.
    narrow: LowPrecisionBytes | None = None
    one_graph: bool = False  # Whether inductor compiles a block whole, and so chooses what its backward pass keeps.


class Memory(NamedTuple):
    """Bytes at the peak of a step."""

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
