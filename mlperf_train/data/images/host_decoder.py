"""Decode, crop and resize images on the host. Pixels stay uint8, in [height, width, 3]."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mlperf_train.data.images import jpeg, jpeg_crop, pillow
from mlperf_train.data.images.views import Box, CenterCrop, Cut, Filter, View

MAX_PIXELS = 178_956_970  # Pillow treats a larger image as a decompression bomb.
TOLERANCE = 1  # The most that a pixel of `decode_view` and `reference_view` may differ, unless libjpeg downscaled.

_ORIENTATION_MARKS = (b"Exif\0\0", b"tiff:Orientation")  # The second is the XMP tag, which Pillow also reads.
_MIN_BICUBIC_FACTOR = 3  # libjpeg may downscale only while bicubic still has to downscale by this factor.
_FILTER_RADIUS = 2  # In pixels of the smaller image.


def decode_view(encoded: bytes, view: View, objects: Sequence[Box], seed: int | None, out: Tensor) -> None:
    """Decode the view into `out`. A seeded call stops below the crop, and others read on to detect all damage."""
    header = direct_header(encoded, view)
    pixels = _jpeg_view(encoded, header, view, objects, seed) if header else None
    if pixels is None:
        image = decode(encoded, view.as_displayed)
        pixels = reference_view(image, view, view.cut(image.shape[0], image.shape[1], objects, seed))
    out.copy_(pixels)


def direct_header(encoded: bytes, view: View) -> jpeg.Header | None:
    """Return the header if the file is a JPEG that needs no rotation for `view`, and otherwise None."""
    header = jpeg.read_header(encoded)
    if header and view.as_displayed and any(encoded.find(mark, 0, header.scan_at) >= 0 for mark in _ORIENTATION_MARKS):
        with suppress(OSError, ValueError, Image.DecompressionBombError):  # Decoding reports these errors.
            return None if pillow.exif_transpose(pillow.open_image(encoded)) is not None else header
    return header


def decode(encoded: bytes, as_displayed: bool = False) -> Tensor:
    """Decode the whole image, in any format and colour mode."""
    image = pillow.open_image(encoded)
    _within_limit(image.height, image.width)
    return torch.from_numpy(np.array(pillow.to_rgb(image, as_displayed)))


def reference_view(image: Tensor, view: View, cut: Cut) -> Tensor:
    """Compute the view from the whole decoded image. Every decoder is compared with this."""
    if isinstance(view, CenterCrop):
        return _centre(image, view, image.shape[0], image.shape[1])
    return _crop(image, view, cut)


def _jpeg_view(
    encoded: bytes, header: jpeg.Header, view: View, objects: Sequence[Box], seed: int | None
) -> Tensor | None:
    """Return None for an unusual file, which is left to Pillow."""
    height, width = _within_limit(header.height, header.width)
    cut = view.cut(height, width, objects, seed)
    only_the_crop = seed is not None and not isinstance(view, CenterCrop)
    if only_the_crop and (pixels := jpeg_crop.decode(encoded, header, cut)) is not None:
        return _fitted(torch.from_numpy(pixels), view, cut.flip)
    rows = height if seed is None else _rows_needed(view, cut)
    shrink = _shrink(view, height, width)
    if (pixels := jpeg.decode(encoded, header, rows, shrink)) is None:
        return None
    image = torch.from_numpy(pixels)
    return _centre(image, view, height, width, shrink) if isinstance(view, CenterCrop) else _crop(image, view, cut)


def _crop(image: Tensor, view: View, cut: Cut) -> Tensor:
    top, left, bottom, right = map(int, cut[:4])
    return _fitted(image[top:bottom, left:right], view, cut.flip)


def _fitted(crop: Tensor, view: View, flip: bool) -> Tensor:
    pixels = _resize(crop, view.filter, size=(view.size, view.size))
    return pixels.flip(1) if flip else pixels


def _centre(image: Tensor, view: CenterCrop, height: int, width: int, shrink: int = 1) -> Tensor:
    """Resize and centre-crop `image`, which was `height` x `width` before it was downscaled by `shrink`."""
    rows, columns = _within_limit(*(side * view.short_side // min(height, width) for side in (height, width)))
    if shrink == 1:
        resized = _resize(image, view.filter, size=(rows, columns))
    else:  # The last row and column are partial pixels, so the scale cannot be derived from the size.
        resized = _resize(image, view.filter, scale=(rows * shrink / height + 1e-9, columns * shrink / width + 1e-9))
    top, left = view.margin(rows), view.margin(columns)
    return resized[top : top + view.size, left : left + view.size]


def _resize(
    image: Tensor, mode: Filter, size: tuple[int, int] | None = None, scale: tuple[float, float] | None = None
) -> Tensor:
    planes = image.contiguous()[None].permute(0, 3, 1, 2)  # Channels-last uint8 takes torch's vectorised path.
    return F.interpolate(planes, size, scale, mode, antialias=mode == "bicubic")[0].permute(1, 2, 0)


def _rows_needed(view: View, cut: Cut) -> int:
    """Return how many rows to decode. A centre crop is cut after resizing, so its filter reads beyond the crop."""
    reach = _FILTER_RADIUS * max(1, (cut.bottom - cut.top) / view.size) + 1 if isinstance(view, CenterCrop) else 0
    return math.ceil(cut.bottom + reach)


def _shrink(view: View, height: int, width: int) -> int:
    """Return libjpeg's downscaling factor. It averages pixels, which suits bicubic but not aliased bilinear."""
    if not isinstance(view, CenterCrop) or view.filter != "bicubic":
        return 1
    room = min(height, width) / (view.short_side * _MIN_BICUBIC_FACTOR)
    return next((shrink for shrink in (8, 4, 2) if shrink <= room), 1)


def _within_limit(height: int, width: int) -> tuple[int, int]:
    if height * width > MAX_PIXELS:
        raise ValueError(f"it would take {width} x {height} pixels, but the limit is {MAX_PIXELS:,}")
    return height, width
