"""Read a JPEG's header, and decode only the rows that are needed, with libjpeg-turbo."""

import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

_START_OF_IMAGE = b"\xff\xd8"
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_SEQUENTIAL, _HUFFMAN_PROGRESSIVE = (0xC0, 0xC1), 0xC2
_START_OF_SCAN, _RESTART_INTERVAL, _FILL = 0xDA, 0xDD, 0xFF
HUFFMAN_TABLES, _QUANTISATION_TABLES = 0xC4, 0xDB
END_OF_IMAGE = b"\xff\xd9"
# Grey, 4:4:4, 4:2:2 and 4:2:0.
USUAL_SAMPLINGS = {((1, 1),), *((luma, (1, 1), (1, 1)) for luma in [(1, 1), (2, 1), (2, 2)])}

_BLANK_SECTOR = bytes(256)
_MAX_PADDING_BYTES = 16  # Some cameras leave a few bytes before a marker.
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker")
_BROKEN = re.compile("premature end of data segment|bad Huffman code|instead of RST")


class Header(NamedTuple):
    height: int
    width: int
    sampling: tuple[tuple[int, int], ...]  # Horizontal and vertical factors: 4:2:0 is (2, 2), (1, 1), (1, 1).
    baseline: bool
    one_pass: bool  # The rows are stored from top to bottom, with no markers between them.
    height_at: int  # This and the next two are offsets into the file.
    scan_at: int
    tables_at: list[int]  # The segments with Huffman and quantisation tables.

    @property
    def components(self) -> int:
        """Return 1 for grey, 3 for colour and 4 for CMYK."""
        return len(self.sampling)


def read_header(encoded: bytes) -> Header | None:
    """Return the header of a well-formed, 8-bit, Huffman-coded JPEG, and None for any other file."""
    if not encoded.startswith(_START_OF_IMAGE):
        return None
    at, frame, restarts = len(_START_OF_IMAGE), None, False
    tables_at: list[int] = []
    try:
        while encoded[at] == _FILL:
            marker = encoded[at + 1]
            if marker == _FILL:
                at += 1
            elif marker == _START_OF_SCAN:
                return _read_frame(encoded, frame, at, tables_at, restarts) if frame else None
            else:
                frame = frame or (at if marker in _FRAME_MARKERS else None)
                restarts |= marker == _RESTART_INTERVAL
                if marker in (HUFFMAN_TABLES, _QUANTISATION_TABLES):
                    tables_at.append(at)
                at += 2 + struct.unpack_from(">H", encoded, at + 2)[0]
    except (IndexError, struct.error):
        pass
    return None


def _read_frame(encoded: bytes, at: int, scan_at: int, tables_at: list[int], restarts: bool) -> Header | None:
    marker, _, bits, height, width, components = struct.unpack_from(">xBHBHHB", encoded, at)
    if marker not in (*_HUFFMAN_SEQUENTIAL, _HUFFMAN_PROGRESSIVE) or bits != 8 or not (height and width):
        return None
    sampling = tuple(divmod(encoded[at + 11 + 3 * component], 16) for component in range(components))
    one_pass = marker != _HUFFMAN_PROGRESSIVE and not restarts and encoded[scan_at + 4] == components
    return Header(height, width, sampling, marker == _HUFFMAN_SEQUENTIAL[0], one_pass, at + 5, scan_at, tables_at)


def is_plain_grey_or_ycbcr(encoded: bytes) -> bool:
    """Return whether libjpeg reads the header without a warning, and finds one of these colour spaces."""
    try:
        return simplejpeg.decode_jpeg_header(encoded)[2] in ("Gray", "YCbCr")
    except (ValueError, KeyError):  # The second is simplejpeg's answer to a sampling that it has no name for.
        return False


def may_stop_early(encoded: bytes, header: Header) -> bool:
    """Return whether the lower rows can be left unread. A blank sector is damage that shows only at the end."""
    may_be_blank = bytes(2) in encoded[header.scan_at :: len(_BLANK_SECTOR) // 2]  # This mostly saves the search.
    is_blank = may_be_blank and encoded.find(_BLANK_SECTOR, header.scan_at) >= 0
    return header.one_pass and header.components < 4 and not is_blank


def decode(encoded: bytes, header: Header, rows: int, shrink: int) -> np.ndarray | None:
    """Decode to RGB, with each side divided by `shrink` (1, 2, 4 or 8) and rounded up.

    Pixels below the first `rows` of the stored image may be undefined. The result is None for a file that is unusual
    but not damaged. A damaged file raises ValueError.
    """
    if encoded.rfind(END_OF_IMAGE, header.scan_at) < 0:
        raise ValueError("the JPEG is truncated")
    pixels = np.empty((-(-header.height // shrink), -(-header.width // shrink), 3), np.uint8)
    # Add the rows that chroma upsampling reads. Rounding up to whole blocks also makes the scale unambiguous.
    rows = (rows + 2 * shrink + 7) // 8 * 8
    if rows < header.height and may_stop_early(encoded, header):
        # Given a smaller height, libjpeg only scans the remaining data for markers, and warns about the first.
        shortened = bytearray(encoded)
        struct.pack_into(">H", shortened, header.height_at, rows)
        warning = _decode_into(pixels[: rows // shrink], shortened)
        if not warning or warning.endswith("extraneous bytes before marker 0xd9"):
            return pixels
    warning = _decode_into(pixels, encoded)
    if warning and _is_damage(warning, encoded):
        raise ValueError(warning)
    return None if warning or header.components == 4 else pixels  # Pillow rounds CMYK colours differently.


def _decode_into(pixels: np.ndarray, encoded: bytes | bytearray) -> str | None:
    """Return libjpeg's error or first warning, if any. After a warning, the image is still fully decoded."""
    try:
        simplejpeg.decode_jpeg(encoded, min_height=pixels.shape[0], min_width=pixels.shape[1], buffer=pixels)
    except ValueError as error:
        return str(error)
    return None


def _is_damage(warning: str, encoded: bytes) -> bool:
    """Return whether a warning means damage, which mostly shows as pixels that end before or after the data does."""
    if left_over := _LEFT_OVER.search(warning):
        count = int(left_over[1]) - _MAX_PADDING_BYTES
        return count > 0 and not encoded.endswith(bytes(count) + END_OF_IMAGE)
    return bool(_BROKEN.search(warning))
