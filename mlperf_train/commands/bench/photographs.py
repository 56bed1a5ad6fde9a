"""Generate JPEGs with the pixel count and file size of ImageNet's, which decide the cost of decoding."""

import io
from itertools import cycle, islice

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 500, 375
_DIFFERENT = 64
_QUALITY = 87
_DETAIL = (0.85, 1.2)  # How fast amplitude falls with frequency. Natural scenes lie around 1.
_CONTRASTS = (50, 8, 8)  # The standard deviations of Y, Cb and Cr.


def photographs(count: int) -> list[bytes]:
    """The images repeat, which does not make them cheaper to decode."""
    return list(islice(cycle(map(photograph, range(_DIFFERENT))), count))


def photograph(seed: int) -> bytes:
    """Encode noise with the spectrum of a natural scene. Odd seeds use 4:2:0 chroma subsampling."""
    rng = np.random.default_rng(seed)
    frequency = np.hypot(np.fft.fftfreq(HEIGHT)[:, None], np.fft.rfftfreq(WIDTH)).clip(min=1 / WIDTH)
    spectrum = np.fft.rfft2(rng.standard_normal((3, HEIGHT, WIDTH), np.float32)) / frequency ** rng.uniform(*_DETAIL)
    planes = np.fft.irfft2(spectrum).transpose(1, 2, 0)
    pixels = (128 + planes / planes.std((0, 1)) * _CONTRASTS).clip(0, 255).astype(np.uint8)
    file = io.BytesIO()
    image = Image.frombytes("YCbCr", (WIDTH, HEIGHT), pixels.tobytes())
    image.save(file, "JPEG", quality=_QUALITY, subsampling="4:2:0" if seed % 2 else "4:4:4")
    return file.getvalue()
