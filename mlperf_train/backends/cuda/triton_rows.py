"""Gather rows of pinned host memory with a few of the GPU's multiprocessors.

The link to the host sets the pace. torch's gather would fill every multiprocessor with blocks that wait for it, and a
step in another stream could not run beside them.
"""

import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS, _WARPS = 16, 16
_VALUES = 2**16  # Each program asks for this many at once, which together is far more than PCIe has in flight.


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`. Both must be contiguous."""
    count, width = len(indices), table.shape[1]
    rows, columns = table.new_empty(count, width), triton.next_power_of_2(width)
    _take_rows[(_PROGRAMS,)](table, indices, rows, count, width, columns, max(1, _VALUES // columns), num_warps=_WARPS)
    return rows


@triton.jit(do_not_specialize=["count"])  # Another count must not compile it again during a run.
def _take_rows(table, indices, rows, count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        places = first + tl.arange(0, ROWS)
        sources = tl.load(indices + places, places < count, 0).to(tl.int64)
        inside = (places < count)[:, None] & (columns < WIDTH)
        values = tl.load(table + sources[:, None] * WIDTH + columns, inside)
        tl.store(rows + places.to(tl.int64)[:, None] * WIDTH + columns, values, inside)
