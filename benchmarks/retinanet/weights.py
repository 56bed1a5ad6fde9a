"""Find and load the backbone's checkpoint."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mlperf_train.benchmarks.retinanet.backbone import ResNeXt
from mlperf_train.benchmarks.retinanet.model import RetinaNet
from mlperf_train.benchmarks.retinanet.shape import RetinaNetShape
from mlperf_train.benchmarks.retinanet.sources import BACKBONE, BACKBONE_SHA256
from mlperf_train.errors import reading
from mlperf_train.ops.kernels import Kernels
from mlperf_train.weights.checkpoint import Checkpoint, TorchFile
from mlperf_train.weights.find import find_checkpoint

ADVICE = (
    f"The backbone starts from torchvision's {BACKBONE}, which `mlperf-train prepare --download` fetches into the "
    "folder MODEL. To start from random weights, set TRAINABLE_BACKBONE_LAYERS=5 and no MODEL."
)
_TORCH_HOME_FOLDERS = ("", "checkpoints/", "hub/checkpoints/")


def find_backbone(model: str, shape: RetinaNetShape) -> Checkpoint:
    place = Path(model)
    in_folder = (place.glob(inner + name) for name in (BACKBONE, "resnext*.pth") for inner in _TORCH_HOME_FOLDERS)
    files = [file for found in in_folder for file in sorted(found)] if model and place.is_dir() else [place]
    if files and files[0].suffix == ".pth" and files[0].is_file():
        checkpoint = Checkpoint(files[0], [TorchFile(files[0])])
    else:
        checkpoint = find_checkpoint(model, ADVICE)
    checkpoint.check(skeleton(shape).state_dict(), lambda name: name.startswith("fc.") or "num_batches" in name)
    return checkpoint


def skeleton(shape: RetinaNetShape) -> ResNeXt:
    with torch.device("meta"):
        return ResNeXt(shape, Kernels())


def at_full_width(tensors: dict[str, Tensor], shape: RetinaNetShape) -> dict[str, Tensor]:
    """Add channels of zeros to a narrow backbone. That changes no result, and torchvision has only one width."""
    with torch.device("meta"):
        full = RetinaNet(replace(shape, stem=RetinaNetShape().stem), Kernels()).state_dict()
    padded = {name: torch.zeros(tensor.shape) for name, tensor in full.items()}
    for name, tensor in tensors.items():
        padded[name][tuple(map(slice, tensor.shape))] = tensor.cpu()
    return padded


def is_official(checkpoint: Checkpoint) -> bool:
    """Judge by the content, since torchvision's default for this network is a later checkpoint of the same shapes."""
    with reading(path := checkpoint.files[0].path):
        return hashlib.sha256(path.read_bytes()).hexdigest().startswith(BACKBONE_SHA256)
