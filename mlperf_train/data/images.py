"""Decode, crop and resize images as the ResNet reference does. Pixels stay uint8, in [height, width, 3]."""

import io
import math
from collections.abc import Sequence
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Box = tuple[float, float, float, float]  # Top, left, bottom, right.

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_WHOLE_IMAGE: Box = (0, 0, 1, 1)
_CROP_ATTEMPTS = 100
_ASPECT_RATIOS = (0.75, 1.33)
_OBJECT_COVERED = 0.1
_EVALUATION_MARGIN = 256 / 224


def decode(encoded: bytes) -> Tensor:
    """Any format and colour mode, by content: ImageNet has grey, CMYK and PNG files named .JPEG."""
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image") from None
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))


def training_view(image: Tensor, size: int, min_area: float, flip: bool, objects: Sequence[Box], rng: Random) -> Tensor:
    top, left, bottom, right = random_crop(image.shape[0], image.shape[1], min_area, objects, rng)
    view = _resize(image[top:bottom, left:right], size, size)
    return view.flip(1) if flip and rng.random() < 0.5 else view


def evaluation_view(image: Tensor, size: int) -> Tensor:
    short_side, scaled = min(image.shape[:2]), round(size * _EVALUATION_MARGIN)
    height, width = (side * scaled // short_side for side in image.shape[:2])
    top, left = (height - size) // 2, (width - size) // 2
    return _resize(image, height, width)[top : top + size, left : left + size]


def random_crop(height: int, width: int, min_area: float, objects: Sequence[Box], rng: Random) -> tuple[int, ...]:
    """The distribution of TensorFlow's `sample_distorted_bounding_box`: uniform in height, where torchvision's is
    uniform in area. `objects` are in fractions of the image, and the crop must cover a tenth of one.
    """
    boxes = [(t * height, le * width, b * height, r * width) for t, le, b, r in objects or [_WHOLE_IMAGE]]
    for _ in range(_CROP_ATTEMPTS):
        aspect = rng.uniform(*_ASPECT_RATIOS)
        tallest = min(height, int((width + 0.499) / aspect))
        shortest = min(tallest, round(math.sqrt(min_area * height * width / aspect)))
        crop_height = rng.randint(shortest, tallest)
        crop_width = round(crop_height * aspect)
        if crop_height * crop_width < max(1, min_area * height * width):
            continue
        top, left = rng.randint(0, height - crop_height), rng.randint(0, width - crop_width)
        crop = (top, left, top + crop_height, left + crop_width)
        if any(_overlap(crop, box) >= _OBJECT_COVERED * _overlap(box, box) > 0 for box in boxes):
            return crop
    return 0, 0, height, width


def _overlap(a: Box, b: Box) -> float:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def _resize(image: Tensor, height: int, width: int) -> Tensor:
    planes = image.contiguous()[None].permute(0, 3, 1, 2)  # Channels-last uint8 takes torch's vectorised path.
    return F.interpolate(planes, (height, width), mode="bilinear", antialias=False)[0].permute(1, 2, 0)
