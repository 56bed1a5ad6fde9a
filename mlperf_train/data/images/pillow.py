"""Open an image of any format with Pillow, and convert it to 8-bit RGB, as stored or as a viewer displays it."""

import io
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

from mlperf_train.errors import is_lfs_pointer, lfs_pointer_error, reading

# Pillow recognises these formats, but needs or may call another program to decode them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_TRIED_FIRST = ("JPEG", "PNG")
# What displays an image upright, for the EXIF orientations 2 to 8.
_BY_ORIENTATION = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_TRANSPOSES = {number: Image.Transpose[name] for number, name in enumerate(_BY_ORIENTATION.split(), 2)}

_USUAL_WHITES = (1, 255, 4095, 65535)
_OVERSHOOT = 0.25  # Filters and noise push floats past their range, by up to this fraction of white.
_DARKEST = 1 / 32  # An image whose maximum is below this fraction of white uses some other range.
_PALE, _PALE_EDGE = 224, 160  # A drawing whose mean and minimum both exceed these levels is invisible on white.

Image.init()  # This imports the plug-ins, which each loader worker would otherwise do on the clock.


@cache
def _formats() -> list[str]:
    return sorted((name for name in Image.ID if name not in _NOT_DECODED), key=lambda name: name not in _TRIED_FIRST)


@cache
def _suffixes() -> set[str]:
    return {suffix for suffix, name in Image.registered_extensions().items() if name in (*_formats(), "MPO")}


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _suffixes()


def has_image_header(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        try:
            Image.open(file, formats=_formats())
        except Image.DecompressionBombError:
            return True  # Decoding rejects it, with the file's name.
        except Exception:  # Formats without a signature try to parse any file, and raise all kinds of errors.
            return False
    return True


def open_image(encoded: bytes) -> Image.Image:
    """Detect the format from the content, since ImageNet has grey, CMYK and PNG files named .JPEG."""
    try:
        return Image.open(io.BytesIO(encoded), formats=_formats())
    except Image.UnidentifiedImageError:
        cause = lfs_pointer_error("it") if is_lfs_pointer(encoded) else "it is not an image that Pillow opens"
        raise ValueError(cause) from None


def exif_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # Viewers also display an image whose EXIF data is corrupt.
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def to_rgb(image: Image.Image, as_displayed: bool) -> Image.Image:
    image.load()  # Loading rotates a TIFF, and a PNG's EXIF data may come after its pixels.
    transpose = exif_transpose(image) if as_displayed else None
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if as_displayed and image.has_transparency_data:
        image = _on_background(image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if transpose is None else image.transpose(transpose)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit or 32-bit grey, which Pillow would clip. No header states the white level, so infer it."""
    stored = np.asarray(image)
    if image.mode == "I" and isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1:
        stored = stored.view(np.uint32)  # This TIFF is unsigned, but Pillow stores its values as signed.
    finite = stored[np.isfinite(stored)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    slack = _OVERSHOOT * (image.mode == "F")
    black, white = 0.0, float(next((each for each in _USUAL_WHITES if high <= each * (1 + slack)), high))
    if low < high and (low < -slack * high or high < _DARKEST * white):
        black, white = min(low, 0), high
    levels = np.nan_to_num((stored.astype(np.float64) - black) * (255 / (white - black))).clip(0, 255)
    grey = Image.fromarray(levels.round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(stored != image.info["transparency"]))
    return grey


def _on_background(image: Image.Image) -> Image.Image:
    """Composite the image onto white, or onto black if it is a white drawing."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < _PALE_EDGE:
        return on_white
    pixels = np.asarray(image)
    opacity = pixels[..., 3]
    if not opacity.any() or np.average(pixels[..., :3].min(2), weights=opacity.astype(np.float32)) < _PALE:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
