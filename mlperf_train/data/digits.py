"""scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI repository), as images for the minis."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

DIGIT_COUNTS = 1437, 360  # Training and held-out samples.
_HELD_OUT_EVERY = 5
_BRIGHTEST = 16


def digits() -> Iterator[tuple[str, Image.Image, int, bool]]:
    """Yield each digit's file name, its 8 x 8 image, its value, and whether it is held out."""
    from sklearn.datasets import load_digits  # Slow to import, and needed once.

    loaded = load_digits()
    for index, (pixels, label) in enumerate(zip(loaded.images, loaded.target, strict=True)):
        image = Image.fromarray((pixels * 255 / _BRIGHTEST).round().astype(np.uint8))
        yield f"{index:04}.png", image, int(label), index % _HELD_OUT_EVERY == 0
