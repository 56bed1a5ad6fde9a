"""Keep one of Transformer Engine's quantized tensors in host memory, in its own format."""

import torch
from torch import Tensor


class Parked:
    """The library holds the values and the block scales in attributes, as tensors of bytes."""

    def __init__(self, quantized: Tensor, pinned: bool) -> None:
        """Pinned memory uploads faster, but torch never returns it to the system."""
        self._device, self._shell = quantized.device, quantized.detach()
        self._parts = {
            name: torch.empty_like(part, device="cpu", pin_memory=pinned and part.is_cuda).copy_(part)
            for name, part in vars(self._shell).items()
            if isinstance(part, Tensor) and part.dtype == torch.uint8
        }
        vars(self._shell).update(self._parts)

    def on_device(self) -> Tensor:
        """Return a copy on the original device, without waiting for the upload."""
        vars(self._shell).update({name: part.to(self._device, non_blocking=True) for name, part in self._parts.items()})
        quantized = self._shell.detach()
        vars(self._shell).update(self._parts)
        return quantized
