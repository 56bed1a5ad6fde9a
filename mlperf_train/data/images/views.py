"""The part of an image that a model sees. All decoders take their crops from here, so their batches match."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

Box = tuple[float, float, float, float]  # Top, left, bottom, right.
# Bilinear is not antialiased, as in TensorFlow. Bicubic is antialiased, as in Pillow.
Filter = Literal["bilinear", "bicubic"]

_WHOLE_IMAGE: Box = (0, 0, 1, 1)
_CROP_ATTEMPTS = 100
_ASPECT_RATIOS = (0.75, 1.33)
_OBJECT_COVERED = 0.1


class Cut(NamedTuple):
    """The window that becomes the view, in pixels of the stored image."""

    top: float
    left: float
    bottom: float
    right: float
    flip: bool = False


@dataclass(frozen=True)
class View(ABC):
    size: int  # The side of the square that the model gets.
    filter: Filter
    as_displayed: bool = field(default=False, kw_only=True)  # Apply the EXIF rotation and remove transparency.

    @abstractmethod
    def cut(self, height: int, width: int, objects: Sequence[Box], seed: int | None) -> Cut: ...


@dataclass(frozen=True)
class CenterCrop(View):
    """The middle of the image, as if it had first been resized to this short side."""

    short_side: int

    def cut(self, height: int, width: int, objects: Sequence[Box], seed: int | None) -> Cut:
        def span(side: int) -> tuple[float, float]:
            resized = side * self.short_side // min(height, width)
            start = self.margin(resized)
            return start * side / resized, (start + self.size) * side / resized

        (top, bottom), (left, right) = span(height), span(width)
        return Cut(top, left, bottom, right)

    def margin(self, resized: int) -> int:
        """Return the crop's offset, rounded like TensorFlow for bilinear and like torchvision for bicubic."""
        return round((resized - self.size) / 2) if self.filter == "bicubic" else (resized - self.size) // 2


@dataclass(frozen=True)
class RandomCrop(View):
    min_area: float
    flips: bool

    def cut(self, height: int, width: int, objects: Sequence[Box], seed: int | None) -> Cut:
        rng = Random(seed)
        top, left, bottom, right = random_crop(height, width, self.min_area, objects, rng)
        return Cut(top, left, bottom, right, self.flips and rng.random() < 0.5)


@dataclass(frozen=True)
class Stretch(View):
    """The whole image, whatever its aspect ratio."""

    flips: bool

    def cut(self, height: int, width: int, objects: Sequence[Box], seed: int | None) -> Cut:
        return Cut(0, 0, height, width, self.flips and seed is not None and Random(seed).random() < 0.5)


def random_crop(height: int, width: int, min_area: float, objects: Sequence[Box], rng: Random) -> tuple[int, ...]:
    """Draw a crop like TensorFlow's `sample_distorted_bounding_box`: uniform in height, unlike torchvision's.

    `objects` are boxes in fractions of the image, and the crop must cover a tenth of one of them.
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
