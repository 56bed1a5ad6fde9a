"""Count the operators, host synchronisations and collectives of one rank's training step, on fake tensors."""

from collections import Counter

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.fake_ranks import fake_steps

_SYNCHRONISING = ("_local_scalar_dense", "nonzero", "masked_select", "_unique", "equal")
_LAUNCHING_NOTHING = ("empty", "new_empty", "_unsafe_view", "promote_types", "wait_tensor", "_wrap_tensor_autograd")
# The words in an operator's name, and how often the collective moves its largest tensor through a rank.
_COLLECTIVES = {
    "all-reduce": (("allreduce", "all_reduce"), 2),
    "all-gather": (("allgather", "all_gather"), 1),
    "reduce-scatter": (("reduce_scatter",), 1),
    "all-to-all": (("all_to_all", "alltoall"), 1),
    "send": (("send",), 1),
}


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor dispatches again on its local shards.
        name = operator.__name__
        self.counts["synchronisations"] += name.startswith(_SYNCHRONISING)
        result = operator(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
        if "c10d" in operator.namespace:
            # A step exchanges weights and gradients through torch.distributed, and activations otherwise.
            for kind, (words, moves) in _COLLECTIVES.items():
                if any(word in name for word in words):
                    cargo = "weights" if operator.namespace == "c10d" and kind != "send" else "activations"
                    self.counts[f"{kind} of {cargo}"] += 1
                    self.counts[f"bytes of {cargo}"] += moves * max(tensor.nbytes for tensor in tensors)
        elif operator.namespace == "aten" and tensors and not (operator.is_view or name.startswith(_LAUNCHING_NOTHING)):
            self.counts["operators"] += 1
        return result


def count_step(benchmark, layout, rank=0):
    """A long pipeline is traced with one and with two rounds of micro-batches, since each round adds the same."""
    counting, micro_batches = _Counting(), benchmark.batching.accumulation
    with fake_steps(benchmark, layout, rank, counting) as step:

        def counted(count):
            counting.counts = Counter()
            step(count)
            return counting.counts

        step(layout.pp)  # The first step creates the optimizer's state.
        if micro_batches <= 3 * layout.pp:
            return counted(micro_batches)
        one, two = counted(layout.pp), counted(2 * layout.pp)
        return Counter({key: one[key] + (two[key] - one[key]) * (micro_batches // layout.pp - 1) for key in two})
