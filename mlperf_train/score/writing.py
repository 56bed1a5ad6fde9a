"""Write over nothing that is the user's own."""

import os
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.host.writing import writing

_HEAD_BYTES = 500


def check_replaceable(path: Path, signature: str) -> None:
    """A file that has `signature` near its start is an earlier output of the same command."""
    if os.path.lexists(path):
        with writing(path):
            if not path.is_file():
                raise InputError(f"{path} exists, and is not a file")
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
        if head and signature.encode() not in head:
            raise InputError(f"{path} exists, and this command did not write it; choose another name")
