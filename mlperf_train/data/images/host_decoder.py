"""Decode, crop and resize images on the host. Pixels stay uint8, in [height, width, 3]."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mlperf_train.data.images import jpeg, pictures
from mlperf_train.data.images.views import Box, CenterCrop, Cut, Filter, View

MOST_PIXELS = 178_956_970  # Where Pillow, too, takes a file for a decompression bomb.
TOLERANCE = 1  # Levels between `decode_view` and `reference_view`, unless libjpeg has shrunk the image.

_MAY_TURN = (b"Exif\0\0", b"tiff:Orientation")  # The second is XMP's, which Pillow reads too.
_LEFT_TO_FILTER = 3  # libjpeg may shrink an image as long as bicubic then shrinks it this much further.
_FILTER_REACH = 2  # In pixels of the smaller image.


def decode_view(encoded: bytes, view: View, objects: Sequence[Box], seed: int | None, out: Tensor) -> None:
    """The host's decoder. With a seed it stops below the crop. Without, it reads to the end, to see all damage."""
    if header := direct_header(encoded, view):
        height, width = _within_limit(header.height, header.width)
        cut = view.cut(height, width, objects, seed)
        rows = height if seed is None else _rows_needed(view, cut)
        shrink = _shrink(view, height, width)
        if (pixels := jpeg.decode(encoded, header, rows, shrink)) is not None:
            image = torch.from_numpy(pixels)
            if isinstance(view, CenterCrop):
                out.copy_(_centre(image, view, height, width, shrink))
            else:
                out.copy_(_crop(image, view, cut))
            return
    image = decode(encoded, view.as_displayed)
    out.copy_(reference_view(image, view, view.cut(image.shape[0], image.shape[1], objects, seed)))


def direct_header(encoded: bytes, view: View) -> jpeg.Header | None:
    """Of a JPEG whose stored pixels are the ones that `view` wants."""
    header = jpeg.read_header(encoded)
    if header and view.as_displayed and any(encoded.find(mark, 0, header.scan_at) >= 0 for mark in _MAY_TURN):
        with suppress(OSError, ValueError, Image.DecompressionBombError):  # Decoding reports those, by name.
            return None if pictures.turn_of(pictures.open_image(encoded)) is not None else header
    return header


def decode(encoded: bytes, as_displayed: bool = False) -> Tensor:
    """The whole image, of any format and colour mode."""
    image = pictures.open_image(encoded)
    _within_limit(image.height, image.width)
    return torch.from_numpy(np.array(pictures.to_rgb(image, as_displayed)))


def reference_view(image: Tensor, view: View, cut: Cut) -> Tensor:
    """The plain way, from the whole decoded image. Every decoder is held against it."""
    if isinstance(view, CenterCrop):
        return _centre(image, view, image.shape[0], image.shape[1])
    return _crop(image, view, cut)


def _crop(image: Tensor, view: View, cut: Cut) -> Tensor:
    top, left, bottom, right = map(int, cut[:4])
    pixels = _resize(image[top:bottom, left:right], view.filter, size=(view.size, view.size))
    return pixels.flip(1) if cut.flip else pixels


def _centre(image: Tensor, view: CenterCrop, height: int, width: int, shrink: int = 1) -> Tensor:
    """`image` is one of `height` and `width`, shrunk."""
    rows, columns = _within_limit(*(side * view.short_side // min(height, width) for side in (height, width)))
    if shrink == 1:
        resized = _resize(image, view.filter, size=(rows, columns))
    else:  # Its last pixels are fractions, so its size does not give the scale.
        resized = _resize(image, view.filter, scale=(rows * shrink / height + 1e-9, columns * shrink / width + 1e-9))
    top, left = view.margin(rows), view.margin(columns)
    return resized[top : top + view.size, left : left + view.size]


def _resize(
    image: Tensor, mode: Filter, size: tuple[int, int] | None = None, scale: tuple[float, float] | None = None
) -> Tensor:
    planes = image.contiguous()[None].permute(0, 3, 1, 2)  # Channels-last uint8 takes torch's vectorised path.
    return F.interpolate(planes, size, scale, mode, antialias=mode == "bicubic")[0].permute(1, 2, 0)


def _rows_needed(view: View, cut: Cut) -> int:
    """A centre crop is cut after resizing, so its filter reaches past it."""
    reach = _FILTER_REACH * max(1, (cut.bottom - cut.top) / view.size) + 1 if isinstance(view, CenterCrop) else 0
    return math.ceil(cut.bottom + reach)


def _shrink(view: View, height: int, width: int) -> int:
    """Shrinking while decoding averages pixels. Bicubic does that too, but the reference's bilinear does not."""
    if not isinstance(view, CenterCrop) or view.filter != "bicubic":
        return 1
    room = min(height, width) / (view.short_side * _LEFT_TO_FILTER)
    return next((shrink for shrink in (8, 4, 2) if shrink <= room), 1)


def _within_limit(height: int, width: int) -> tuple[int, int]:
    if height * width > MOST_PIXELS:
        raise ValueError(f"it would take {width} x {height} pixels, and the limit is {MOST_PIXELS:,}")
    return height, width
