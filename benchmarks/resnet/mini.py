"""scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI repository) as class folders."""

from pathlib import Path

import numpy as np
from PIL import Image

_HELD_OUT_EVERY = 5
_BRIGHTEST = 16


def write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits  # Slow to import, and needed once.

    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if index % _HELD_OUT_EVERY else "val") / str(label) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 255 / _BRIGHTEST).round().astype(np.uint8))
        image.resize((32, 32), Image.Resampling.BICUBIC).save(path)  # At 8 x 8, a crop would cut off whole strokes.
