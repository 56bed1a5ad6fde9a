"""The mini's data: handwritten digits at several sizes on small canvases, as JPEG files with COCO annotations."""

import json
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageOps

from mlperf_train.data.digits import digits

IMAGE_COUNTS = 1600, 200  # For training and evaluation, which share no digit.
CLASSES, MOST_BOXES = [str(digit) for digit in range(10)], 4

_CANVAS, _DIGIT = (60, 72), (18, 28)  # The ranges of their sides.
_EMPTY, _CROWD = 0.1, 0.02  # How often a quarter of the canvas has no digit, or a crowd of four small ones.
_BLANK_EVERY = 50


def write_mini(folder: Path) -> None:
    rng, every_digit = Random(0), list(digits())
    for split, count in zip(("train", "val"), IMAGE_COUNTS, strict=True):
        own = [(image, label) for _, image, label, held_out in every_digit if held_out == (split == "val")]
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        (folder / split).mkdir()
        for number in range(1, count + 1):
            # Noise of its own keeps a blank canvas from repeating one of the other split.
            size, name = (rng.randint(*_CANVAS), rng.randint(*_CANVAS)), f"{number:04}.jpg"
            canvas = Image.frombytes("L", size, rng.randbytes(size[0] * size[1])).point(lambda level: level // 8)
            for quarter in range(MOST_BOXES if number % _BLANK_EVERY else 0):
                if rng.random() >= _EMPTY:
                    box = _paste(canvas, quarter, *rng.choice(own), rng)
                    boxes.append({"id": len(boxes) + 1, "image_id": number, **box})
            canvas.save(folder / split / name, quality=90)
            images.append({"id": number, "file_name": name, "width": canvas.width, "height": canvas.height})
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
        coco = {"images": images, "annotations": boxes, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(coco))


def _paste(canvas: Image.Image, quarter: int, digit: Image.Image, label: int, rng: Random) -> dict[str, Any]:
    side, is_crowd = rng.randint(*_DIGIT), rng.random() < _CROWD
    if is_crowd:
        four = Image.new("L", (2 * digit.width, 2 * digit.height))
        for place in range(4):
            four.paste(digit, (place % 2 * digit.width, place // 2 * digit.height))
        digit = four
    digit = ImageOps.crop(digit.resize((side, side), Image.Resampling.BICUBIC), (side // 8, 0))  # Its sides are blank.
    left, top = (
        half * (whole // 2) + rng.randint(0, whole // 2 - own)
        for half, whole, own in zip(divmod(quarter, 2), canvas.size, digit.size, strict=True)
    )
    canvas.paste(255, (left, top), digit)
    box = [left, top, *digit.size]
    return {"category_id": label + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": int(is_crowd)}
