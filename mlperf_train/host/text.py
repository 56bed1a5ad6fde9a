"""Detect the encoding of a user's text file."""

import codecs
import encodings.utf_8_sig  # Otherwise a loader worker may import these two on the clock.
import encodings.utf_16  # noqa: F401


def encoding_of(head: bytes) -> str:
    """Choose a codec from the file's first bytes. PowerShell's `>` and Excel's "Unicode text" write UTF-16."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
