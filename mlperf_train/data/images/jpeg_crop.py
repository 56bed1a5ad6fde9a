"""Decode only a crop of a baseline JPEG, using jpeg_crop.c, which the local C compiler builds.

The pixels are exactly libjpeg's. Its own cropping saves just a fifth, since it still decodes every Huffman code above
and beside the crop, and no maintained wheel offers it.
"""

import ctypes
import struct
from pathlib import Path

import numpy as np

from mlperf_train.data.images import jpeg
from mlperf_train.data.images.views import Cut
from mlperf_train.host.c_library import build_library

_FLAGS = "-O3 -march=native -fwrapv -shared -fPIC"  # A damaged file's numbers may overflow.
_MIN_WIDTH = 5  # libjpeg upsamples the chroma of a narrower image with another filter.
_ALL_COEFFICIENTS = bytes([0, 63, 0])  # A sequential scan's header ends so.
_CODE_LENGTHS, _COEFFICIENTS = 16, 64
_AC = 0x10  # This bit distinguishes an AC table's name from a DC table's.
_STORED_TABLES = struct.Struct("272s 272s 64s")

_library: ctypes.CDLL | None = None  # Only `build` runs the compiler, so that this never happens on the clock.
_build_error: str | None = None


def build() -> str | None:
    """Build jpeg_crop.c unless this process has tried to. Return the reason if it does not build."""
    global _library, _build_error
    if _library or _build_error:
        return _build_error
    built = build_library(Path(__file__).with_suffix(".c"), _FLAGS.split())
    if isinstance(built, str):
        _build_error = built
        return built
    _library = built
    pointer, offset = ctypes.c_void_p, ctypes.c_int64
    _library.decode_crop.argtypes = [pointer, offset, offset, ctypes.c_int, pointer, pointer, pointer]
    _library.decode_crop.restype = ctypes.c_bool
    return None


def decode(encoded: bytes, header: jpeg.Header, cut: Cut) -> np.ndarray | None:
    """Return the cut in RGB, unflipped. Return None before `build`, and for a file that libjpeg must judge."""
    if not (_library and _is_usual(encoded, header)):
        return None
    top, left, bottom, right = map(int, cut[:4])
    assert 0 <= top < bottom <= header.height and 0 <= left < right <= header.width
    data_at = header.scan_at + 8 + 2 * header.components
    if data_at > len(encoded) or not (tables := _tables(encoded, header, encoded[header.scan_at : data_at])):
        return None
    across, down = header.sampling[0]
    axes = struct.pack("8i", header.height, down, top, bottom, header.width, across, left, right)
    pixels = np.empty((bottom - top, right - left, 3), np.uint8)
    decoded = _library.decode_crop(encoded, data_at, len(encoded), header.components, tables, axes, pixels.ctypes.data)
    return pixels if decoded else None


def _is_usual(encoded: bytes, header: jpeg.Header) -> bool:
    return (
        header.width >= _MIN_WIDTH
        and header.sampling in jpeg.USUAL_SAMPLINGS
        and jpeg.may_stop_early(encoded, header)
        and jpeg.is_plain_grey_or_ycbcr(encoded)
    )


def _tables(encoded: bytes, header: jpeg.Header, scan_header: bytes) -> bytes | None:
    """Return each component's DC, AC and quantisation table, or None if one is missing or the scan is unusual."""
    components = encoded[header.height_at + 5 : header.height_at + 5 + 3 * header.components]
    if scan_header[5:-3:2] != components[::3] or scan_header[-3:] != _ALL_COEFFICIENTS:
        return None
    codes, quantisation = {}, {}
    for at in header.tables_at:
        segment = encoded[at + 4 : at + 2 + struct.unpack_from(">H", encoded, at + 2)[0]]
        while segment:
            if encoded[at + 1] == jpeg.HUFFMAN_TABLES:
                end = 1 + _CODE_LENGTHS + sum(segment[1 : 1 + _CODE_LENGTHS])
                codes[segment[0]] = segment[1:end]
            elif segment[0] < 16:
                end = 1 + _COEFFICIENTS
                quantisation[segment[0]] = segment[1:end]
            else:  # This table has 16-bit entries.
                return None
            segment = segment[end:]
    try:
        return b"".join(
            _STORED_TABLES.pack(codes[both // 16], codes[_AC + both % 16], quantisation[name])
            for both, name in zip(scan_header[6:-3:2], components[2::3], strict=True)
        )
    except KeyError:
        return None
