"""Decode, crop and resize images as the ResNet reference does. Pixels stay uint8, in [height, width, 3]."""

import io
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mlperf_train.data.views import Box, CenterCrop, Cut, Filter, View

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def decode(encoded: bytes) -> Tensor:
    """Any format and colour mode, by content: ImageNet has grey, CMYK and PNG files named .JPEG."""
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image") from None
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))


def decode_view(encoded: bytes, view: View, objects: Sequence[Box], seed: int | None, out: Tensor) -> None:
    """The host's decoder."""
    image = decode(encoded)
    out.copy_(reference_view(image, view, view.cut(image.shape[0], image.shape[1], objects, seed)))


def reference_view(image: Tensor, view: View, cut: Cut) -> Tensor:
    """The plain way, from the whole decoded image. Every decoder is held against it."""
    if isinstance(view, CenterCrop):
        height, width = (side * view.short_side // min(image.shape[:2]) for side in image.shape[:2])
        top, left = (height - view.size) // 2, (width - view.size) // 2
        return _resize(image, height, width, view.filter)[top : top + view.size, left : left + view.size]
    top, left, bottom, right = map(int, cut[:4])
    pixels = _resize(image[top:bottom, left:right], view.size, view.size, view.filter)
    return pixels.flip(1) if cut.flip else pixels


def _resize(image: Tensor, height: int, width: int, mode: Filter) -> Tensor:
    planes = image.contiguous()[None].permute(0, 3, 1, 2)  # Channels-last uint8 takes torch's vectorised path.
    return F.interpolate(planes, (height, width), mode=mode, antialias=mode == "bicubic")[0].permute(1, 2, 0)
