"""The prose of Python's language reference, which every Python install has, as text for the minis."""

import hashlib
import re

_HELD_OUT_EVERY = 8


def split_paragraphs() -> dict[str, list[str]]:
    """Split by paragraph, since topics repeat each other. Hashing keeps the split stable across Python versions."""
    from pydoc_data.topics import topics

    blocks = (" ".join(block.split()) for name in sorted(topics) for block in re.split(r"\n\s*\n", topics[name]))
    splits: dict[str, list[str]] = {"train": [], "eval": []}
    for paragraph in dict.fromkeys(blocks):
        letters = "".join(re.findall("[a-z]", paragraph.lower()))
        if len(letters) >= max(60, 0.7 * len(paragraph)):  # Keep prose, and drop code, tables and headings.
            held_out = hashlib.sha256(letters[:40].encode()).digest()[0] % _HELD_OUT_EVERY == 0
            splits["eval" if held_out else "train"].append(paragraph)
    return splits
