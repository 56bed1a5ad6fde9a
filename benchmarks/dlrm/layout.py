"""What a row of prepared data holds: a label, the dense values, and each table's indices, all of four bytes."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import numpy as np

from mlperf_train.errors import InputError, reading
from mlperf_train.host.text import encoding_of

LAYOUT_FILE, TRAIN_FILE, EVALUATION_FILE = "layout.json", "train_data.bin", "val_data.bin"
MAX_INDEX = 2**31 - 1


@dataclass(frozen=True)
class RowLayout:
    dense: int
    rows: tuple[int, ...]
    lookups: tuple[int, ...]
    hashed: bool = False  # Whether an index may exceed its table's rows, and counts modulo them.
    columns: tuple[str, ...] = ()  # For converted logs, the names of the dense columns and then of the tables.

    @property
    def values(self) -> int:
        return 1 + self.dense + sum(self.lookups)

    def limits(self) -> np.ndarray:
        """Return the largest value of each column, read as an unsigned integer. Dense values have none."""
        indices = np.repeat([MAX_INDEX if self.hashed else rows - 1 for rows in self.rows], self.lookups)
        return np.concatenate([[1], np.full(self.dense, 2**32 - 1), indices]).astype(np.uint32)

    def write(self, folder: Path) -> None:
        (folder / LAYOUT_FILE).write_text(json.dumps(asdict(self)) + "\n")


CRITEO = RowLayout(
    13,
    (40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282, 10, 2209, 11938, 155, 4,
     976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12973, 108, 36),
    (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1),
)  # fmt: skip


def layout_in(folder: Path) -> RowLayout:
    """The official files come without a description, so their layout is the default."""
    if not (path := folder / LAYOUT_FILE).exists():
        return CRITEO
    with reading(path):
        content = path.read_bytes()
        layout = msgspec.json.decode(content.decode(encoding_of(content)), type=RowLayout)
    sizes = (layout.dense, *layout.rows, *layout.lookups)
    if not (len(layout.rows) == len(layout.lookups) > 0 and min(sizes) > 0 and max(sizes) <= MAX_INDEX):
        raise InputError(f"{path} must give `rows` and `lookups` for each table, and all its numbers must be positive")
    return layout
