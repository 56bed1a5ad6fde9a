"""Write HDF5 in NVIDIA's varlength form."""

from collections.abc import Sequence

import h5py
import numpy as np
from numpy.typing import ArrayLike

_FLAGS = ("segment_ids", "next_sentence_labels")


def write_varlength(file: h5py.File, name: str, rows: Sequence[ArrayLike]) -> None:
    """Write a column in NVIDIA's integer type for `name`, or in a wider type if the values need it."""
    largest = np.concatenate(rows).max(initial=0)
    kinds = (np.int8, np.int16, np.int32)[name not in _FLAGS :]
    kind = next(kind for kind in kinds if largest <= np.iinfo(kind).max)
    column = np.empty(len(rows), object)
    for number, row in enumerate(rows):
        column[number] = np.asarray(row, kind)
    file.create_dataset(name, data=column, dtype=h5py.vlen_dtype(kind), track_times=False)
