"""Observe every operator. Reject averaging collectives and, in the timed region, float64 and any new call."""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in import require

used = set()  # The names of the kernels that have run since timing started.

_FREE = ("aten._local_scalar_dense", "aten.lift_fresh", "aten.detach", "profiler.")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SEQUENCES, _CONSTANTS = (list, tuple), (int, float, str, torch.dtype)
_HOST = ("/mlperf_train/data/", "/torch/utils/data/", "/bridgetower/retrieval.py")


@torch.library.custom_op("stand_in::ran", mutates_args=())
def ran(result: torch.Tensor, name: str) -> torch.Tensor:
    """Record that a kernel produced `result`. This also works inside a compiled graph."""
    used.add(name)
    return result.clone()


ran.register_fake(lambda result, name: torch.empty_like(result))
ran.register_autograd(lambda context, gradient: (gradient, None))


class Watch(TorchDispatchMode):
    """Identifies a call by its shapes, dtypes and Python numbers, since Gaudi may compile any of them into a graph."""

    def __init__(self):
        super().__init__()
        self.known, self.clock_runs, self.queued = set(), False, None

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if any(kind not in _PLAIN and kind.__name__ != "FakeTensor" for kind in types):
            return NotImplemented  # A DTensor dispatches back here with plain tensors.
        if torch._C._current_graph_task_id() != -1:
            self.queued = "a backward pass"
        result = operator(*arguments, **options or {})
        call = operator, _describe((arguments, tuple((options or {}).items()), result))
        if call not in self.known and not str(operator).startswith(_FREE) and self._on_the_card(call):
            self.known.add(call)
        return result

    def _on_the_card(self, call):
        leaves = set(_leaves(call))
        if "c10d" in str(call[0]):
            require("avg" not in leaves, "Unsupported ReduceOp for HCCL process group")
        if self.clock_runs and _called_from(*_HOST):
            return False
        # DeepSpeed asks for its norms in float64 on every device, and the plugin gives it float32.
        if torch.float64 in leaves and not _called_from("/deepspeed/"):
            require(not self.clock_runs, f"Gaudi has no float64: {call}")
            return False
        require(not self.clock_runs, f"new after the warm-up: {call}")
        return True


def _describe(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, _SEQUENCES):
        return tuple(map(_describe, value))
    return value if isinstance(value, _CONSTANTS) else None


def _leaves(value):
    if isinstance(value, tuple):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _called_from(*folders):
    frame = sys._getframe()
    while frame and not any(folder in frame.f_code.co_filename for folder in folders):
        frame = frame.f_back
    return frame is not None


WATCH = Watch()
