"""Read the tensors of a PyTorch Lightning checkpoint, without importing or running anything that it names."""

import pickle

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from mlperf_train.errors import InputError
from mlperf_train.weights.checkpoint import TorchFile


class _Inert:
    """Takes the place of every class and function that torch does not trust, such as a trainer's callbacks."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class LightningFile(TorchFile):
    def _state(self) -> dict[str, Tensor]:
        with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(self.path)]):
            try:
                content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
            except pickle.UnpicklingError:
                raise InputError(f"{self.path} holds objects that are not safe to load") from None
        state = content.get("state_dict", content)
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
