"""What a JPEG's header says, read without decoding anything."""

import struct
from typing import NamedTuple

_START_OF_IMAGE = b"\xff\xd8"
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_SEQUENTIAL, _HUFFMAN_PROGRESSIVE, _START_OF_SCAN, _FILL = (0xC0, 0xC1), 0xC2, 0xDA, 0xFF


class Header(NamedTuple):
    height: int
    width: int
    sampling: tuple[tuple[int, int], ...]  # Each component's factors across and down: 4:2:0 is (2, 2), (1, 1), (1, 1).
    progressive: bool
    height_at: int  # Offsets into the file.
    scan_at: int

    @property
    def components(self) -> int:
        """1 is grey, 3 is colour and 4 is CMYK."""
        return len(self.sampling)


def read_header(encoded: bytes) -> Header | None:
    """None for anything but an 8-bit, Huffman-coded JPEG with a tidy header."""
    if not encoded.startswith(_START_OF_IMAGE):
        return None
    at, frame = len(_START_OF_IMAGE), None
    try:
        while encoded[at] == _FILL:
            marker = encoded[at + 1]
            if marker == _FILL:
                at += 1
            elif marker == _START_OF_SCAN:
                return _read_frame(encoded, frame, at) if frame else None
            else:
                frame = frame or (at if marker in _FRAME_MARKERS else None)
                at += 2 + struct.unpack_from(">H", encoded, at + 2)[0]
    except (IndexError, struct.error):
        pass
    return None


def _read_frame(encoded: bytes, at: int, scan_at: int) -> Header | None:
    marker, _, bits, height, width, components = struct.unpack_from(">xBHBHHB", encoded, at)
    if marker not in (*_HUFFMAN_SEQUENTIAL, _HUFFMAN_PROGRESSIVE) or bits != 8 or not (height and width):
        return None
    sampling = tuple(divmod(encoded[at + 11 + 3 * component], 16) for component in range(components))
    return Header(height, width, sampling, marker == _HUFFMAN_PROGRESSIVE, at + 5, scan_at)


def is_whole(encoded: bytes, header: Header) -> bool:
    """Whether the end marker follows the pixels. A file that was cut short lacks it."""
    return encoded.rfind(b"\xff\xd9", header.scan_at) >= 0
