"""Open an image of any format with Pillow, and make it 8-bit RGB: as it is stored, or as a viewer shows it."""

import io
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from mlperf_train.errors import is_lfs_pointer, lfs_pointer_error, reading

# Pillow knows their headers, but leaves their pixels to another program, or may do so.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_TRIED_FIRST = ("JPEG", "PNG")
_BY_ORIENTATION = (
    "FLIP_LEFT_RIGHT",
    "ROTATE_180",
    "FLIP_TOP_BOTTOM",
    "TRANSPOSE",
    "ROTATE_270",
    "TRANSVERSE",
    "ROTATE_90",
)
_TURNS = {number: Image.Transpose[name] for number, name in enumerate(_BY_ORIENTATION, 2)}

_USUAL_WHITES = (1, 255, 4095, 65535)
_OVERSHOOT = 0.25  # Of white. Filters and noise take floats a little past their range.
_DARKEST = 1 / 32  # Of white. An image that is darker throughout has some other range.
_PALE, _PALE_EDGE = 224, 160  # A drawing that is lighter than this on average, and nowhere darker, is lost on white.


@cache
def _formats() -> list[str]:
    Image.init()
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
            return True  # Decoding refuses it by name.
        except Exception:  # Formats without a signature try any file, and fail in their own ways.
            return False
    return True


def open_image(encoded: bytes) -> Image.Image:
    """By content: ImageNet has grey, CMYK and PNG files named .JPEG."""
    try:
        return Image.open(io.BytesIO(encoded), formats=_formats())
    except Image.UnidentifiedImageError:
        cause = lfs_pointer_error("it") if is_lfs_pointer(encoded) else "it is not an image that Pillow opens"
        raise ValueError(cause) from None


def turn_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # A viewer, too, shows an image whose EXIF is garbled.
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def to_rgb(image: Image.Image, as_displayed: bool) -> Image.Image:
    image.load()  # A TIFF is turned by this, and a PNG's EXIF may follow its pixels.
    turn = turn_of(image) if as_displayed else None
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if as_displayed and image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Grey of 16 or 32 bits, which Pillow would clip. No header says what value is white, so the values must."""
    stored = np.asarray(image)
    if image.mode == "I" and _is_unsigned_tiff(image):
        stored = stored.view(np.uint32)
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


def _is_unsigned_tiff(image: Image.Image) -> bool:
    """Pillow holds its 32 bits as signed ones."""
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    return is_tiff and image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1  # type: ignore[attr-defined]


def _on_a_ground(image: Image.Image) -> Image.Image:
    """White, or black for a white drawing."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < _PALE_EDGE:
        return on_white
    pixels = np.asarray(image)
    opacity = pixels[..., 3]
    if not opacity.any() or np.average(pixels[..., :3].min(2), weights=opacity.astype(np.float32)) < _PALE:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
