"""Present any module as one `Stage`, so that FSDP and ZeRO can shard it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.errors import InputError
from mlperf_train.interface.splittable import Stage
from mlperf_train.weights.slices import ParameterSlices, Slice

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
Forward = Callable[[nn.Module, Batch, bool], tuple[Tensor, ...]]


def checked_model(model: Any, sharding: str) -> nn.Module:
    """Return the model with fp32 weights, in which it trains whatever the precision of a published one."""
    if not (isinstance(model, nn.Module) and any(each.requires_grad for each in model.parameters())):
        raise InputError("`model` must return a torch module that has weights to train")
    for name, each in model.named_parameters():
        if nn.parameter.is_lazy(each):
            raise InputError(f"{name} has no shape yet: call the model once before `model` returns it")
        if sharding == "fsdp" and not each.ndim:
            raise InputError(f"FSDP cannot shard the scalar {name}. Give it the shape (1,).")
    return nn.Module.float(model)


class WholeModel(Stage):
    """Unlike our own stages, it starts on the host with its weights, since we do not know how to initialise them."""

    is_last = True
    needs_fp32_weights = True

    def __init__(self, model: nn.Module, forward: Forward, backend: Backend | None, keeps_frozen: bool) -> None:
        """With `keeps_frozen`, it copies the frozen weights before they are sharded, so that they can be saved."""
        super().__init__()
        self.model, self._forward, self._backend = model, forward, backend
        frozen = ((name, each) for name, each in model.named_parameters() if keeps_frozen and not each.requires_grad)
        self._frozen = {name: each.detach().to("cpu", copy=True) for name, each in frozen}
        self._in_eval_mode = list(_held_in_eval_mode(model))
        self.train()

    def train(self, mode: bool = True) -> "WholeModel":
        super().train(mode)
        for module in self._in_eval_mode:
            module.eval()
        return self

    @property
    def blocks(self) -> list[nn.Module]:
        """The layers of the model's lists and sequences. One with tied weights stays with the rest of the model."""
        uses = Counter(each for _, each in self.model.named_parameters(remove_duplicate=False))
        return [layer for layer in _layers(self.model) if {uses[each] for each in layer.parameters()} == {1}]

    def load_order(self) -> list[nn.Module]:
        return [self.model]

    def load(self, module: nn.Module, compact: bool) -> None:
        module.to(self._backend.device if self._backend else "cpu")

    def materialize(self, device: torch.device, compact: bool) -> None:
        self.load(self.model, compact)

    def parameter_slices(self) -> list[ParameterSlices]:
        return [
            ParameterSlices(each, [Slice(name, range(len(each) if each.ndim else 1), None)], split=False)
            for name, each in self.model.named_parameters()
        ]

    def untrained_tensors(self) -> dict[str, Tensor]:
        return self._frozen | dict(self.model.named_buffers())

    def input_shape(self, batch: Batch) -> tuple[int, ...]:
        return ()

    def forward(self, batch: Batch, x: Tensor | None = None) -> tuple[Tensor, ...]:
        with self._backend.autocast() if self._backend else nullcontext():  # DeepSpeed turns the stepper's off.
            return self._forward(self.model, batch, self.training)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """A single operation is no layer. It may return a view, and FSDP's hook is lost if the next one is in place."""
    for child in module.children():
        is_callable = type(child).forward not in (nn.Module.forward, nn.Sequential.forward)
        if isinstance(module, _CONTAINERS) and is_callable and any(True for _ in child.children()):
            yield child
        else:
            yield from _layers(child)


def _held_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the single operations and the frozen parts that are in eval mode, inside a part that is not.

    Any other part is taken to be in eval mode only because it was loaded so, as transformers' models are.
    """
    for child in module.children() if module.training else ():
        is_single = not any(True for _ in child.children())
        if not child.training and (is_single or not any(each.requires_grad for each in child.parameters())):
            yield child
        else:
            yield from _held_in_eval_mode(child)
