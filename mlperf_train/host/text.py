"""Tell the encoding of a user's text file."""

import codecs


def encoding_of(head: bytes) -> str:
    """`head` is the start of the file. PowerShell's `>` and Excel's "Unicode text" write UTF-16 with a BOM."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
