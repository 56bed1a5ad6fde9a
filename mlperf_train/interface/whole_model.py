"""Present any module as one `Stage`, so that FSDP and ZeRO can shard it."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from mlperf_train.data.loader import Batch
from mlperf_train.interface.splittable import Stage
from mlperf_train.weights.slices import ParameterSlices, Slice

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
Forward = Callable[[nn.Module, Batch], tuple[Tensor, ...]]


class WholeModel(Stage):
    """Unlike our own stages, it starts on the host with its weights, since we do not know how to initialise them."""

    is_last = True

    def __init__(self, model: nn.Module, forward: Forward, device: torch.device, keeps_frozen: bool = False) -> None:
        """With `keeps_frozen`, it copies the frozen weights before they are sharded, so that they can be saved."""
        super().__init__()
        self.model, self._forward, self._device = model, forward, device
        frozen = ((name, each) for name, each in model.named_parameters() if keeps_frozen and not each.requires_grad)
        self._frozen = {name: each.detach().to("cpu", copy=True) for name, each in frozen}

    @property
    def blocks(self) -> list[nn.Module]:
        """The layers of the model's lists and sequences. One with tied weights stays with the rest of the model."""
        uses = Counter(each for _, each in self.model.named_parameters(remove_duplicate=False))
        return [layer for layer in _layers(self.model) if {uses[each] for each in layer.parameters()} == {1}]

    def load_order(self) -> list[nn.Module]:
        return [self.model]

    def load(self, module: nn.Module, compact: bool) -> None:
        module.to(self._device)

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
        return self._forward(self.model, batch)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, (*_CONTAINERS, nn.Sequential)) and not isinstance(child, (*_CONTAINERS, nn.Sequential)):
            yield child
        else:
            yield from _layers(child)
