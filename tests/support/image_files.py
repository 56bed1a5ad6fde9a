"""Image files of every kind that a device's decoder must either decode or leave to the host."""

import io

import numpy as np
from PIL import Image

# Each kind has a colour mode, a format and options for Pillow.
FOR_THE_DEVICE = {
    "420": ("RGB", "JPEG", {}),
    "422": ("RGB", "JPEG", {"subsampling": "4:2:2"}),
    "444": ("RGB", "JPEG", {"subsampling": "4:4:4", "optimize": True}),
    "grey": ("L", "JPEG", {}),
    "restarts": ("RGB", "JPEG", {"restart_marker_rows": 1}),
}
FOR_THE_HOST = {
    "png": ("RGB", "PNG", {}),
    "cmyk": ("CMYK", "JPEG", {}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "rgb": ("RGB", "JPEG", {"keep_rgb": True}),
}
KINDS = FOR_THE_DEVICE | FOR_THE_HOST


def picture(seed, width, height, kind="420", grain=24):
    """Return an encoded image with blotches of about `grain` pixels, which vary more in brightness than in colour."""
    rng, shape = np.random.default_rng(seed), (height // grain + 2, width // grain + 2)
    coarse = (rng.integers(0, 196, (*shape, 1)) + rng.integers(0, 60, (*shape, 3))).astype(np.uint8)
    mode, file_format, options = KINDS[kind]
    image, file = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC), io.BytesIO()
    image.convert(mode).save(file, file_format, quality=92, **options)
    return file.getvalue()


def write_pictures(root, size=lambda number: (280 + 3 * number, 331 - 4 * number)):
    """Write two classes, with each kind of file twice in training and once in evaluation."""
    for split, repeats in (("train", 2), ("val", 1)):
        for number, kind in enumerate(list(KINDS) * repeats):
            path = root / split / "ab"[number % 2] / f"{number:02}_{kind}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(picture(number + 100 * repeats, *size(number), kind))
    return root


def without_its_tables(file):
    """Remove the quantisation tables. The header and the end stay valid, so the file reaches the device."""
    return file.replace(b"\xff\xdb", b"\xff\xe5")


def truncated(file):
    return file[: len(file) // 2]


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 123456\n"


def write_noise(path, file_format="PNG"):
    """Write a random image that is unique to its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(bytes(path)))
    Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(path, file_format)
    return path
