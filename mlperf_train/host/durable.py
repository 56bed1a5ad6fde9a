"""Write files that must survive a crash of the machine."""

import errno
import os
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_durably(path: Path, content: bytes) -> None:
    """Replace a file atomically. It must have only one writer."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)
