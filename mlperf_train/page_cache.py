"""Make a run read its data from storage, as the rules ask."""

import os
from collections.abc import Iterable
from pathlib import Path

from mlperf_train.errors import InputError

DROP_CACHES = Path("/proc/sys/vm/drop_caches")


def clear_page_cache(data_files: Iterable[Path]) -> str:
    """On this node. Returns how it was done, for the log."""
    try:
        os.sync()
        DROP_CACHES.write_text("3")
    except OSError as error:
        raise InputError(f"CLEAR_CACHES=1 needs to write {DROP_CACHES}, as root: {error.strerror}") from error
    return "drop_caches"
