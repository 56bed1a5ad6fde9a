"""Triton kernels for embedding tables: the sums of rows, and Adagrad on the rows in use.

The update sorts the lookups by row and gives each program a fixed number of them, so that a row with thousands of uses
holds up no program. A row whose uses lie in one such chunk is updated there. For any other, the chunks store partial
sums, and a second kernel adds them up. There are no atomic operations, so the result is repeatable.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlperf_train.ops.adagrad import Bags, TableKernels

_CHUNK, _POOLED_VALUES = 32, 2048
_LEAST_DOT = 16  # The smallest side of a matrix that tl.dot accepts.


class TritonTableKernels(TableKernels):
    def pool(self, weights: Tensor, keys: Tensor, bags: Bags, dtype: torch.dtype) -> Tensor:
        (samples, lookups), width = keys.shape, weights.shape[1]
        sums = weights.new_empty(samples, bags.number, width, dtype=dtype)
        columns = triton.next_power_of_2(width)
        together = max(1, _POOLED_VALUES // columns)
        _pool[triton.cdiv(samples, together), bags.number](
            weights, keys, bags.starts, sums, samples, lookups, bags.number, width, columns, together
        )
        return sums

    def update(
        self,
        weights: Tensor,
        squares: Tensor,
        keys: Tensor,
        bags: Bags,
        gradients: Tensor,
        scale: float,
        rate: Tensor,
        epsilon: float,
    ) -> None:
        rows, places = keys.flatten().sort(stable=True)
        chunks, width = triton.cdiv(len(rows), _CHUNK), weights.shape[1]
        heads, tails = weights.new_empty(2, chunks, width)
        shared = weights, squares, rows, heads, tails, rate, scale, epsilon, len(rows)
        sizes = width, max(_LEAST_DOT, triton.next_power_of_2(width)), _CHUNK
        warps = 2 if width <= 32 else 4
        _update_chunks[(chunks,)](
            *shared, places, bags.of_column, gradients, keys.shape[1], bags.number, *sizes, num_warps=warps
        )
        _update_long_rows[(chunks,)](*shared, *sizes, num_warps=warps)


@triton.jit
def _pool(
    weights, keys, starts, sums, sample_count, lookups, bags,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SAMPLES: tl.constexpr,
):  # fmt: skip
    samples = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    bag, columns = tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    inside = (samples < sample_count)[:, None] & (columns < WIDTH)
    total = tl.zeros((SAMPLES, COLUMNS), tl.float32)
    for lookup in range(tl.load(starts + bag), tl.load(starts + bag + 1)):
        rows = tl.load(keys + samples * lookups + lookup, samples < sample_count, 0).to(tl.int64)
        total += tl.load(weights + rows[:, None] * WIDTH + columns, inside, 0.0)
    tl.store(sums + (samples[:, None] * bags + bag) * WIDTH + columns, total.to(sums.dtype.element_ty), inside)


@triton.jit
def _adagrad(weights, squares, offsets, mask, gradient, rate, epsilon):
    square = tl.load(squares + offsets, mask, 0.0) + gradient * gradient
    weight = tl.load(weights + offsets, mask, 0.0)
    tl.store(squares + offsets, square, mask)
    tl.store(weights + offsets, weight - tl.load(rate) * gradient / (tl.sqrt(square) + epsilon), mask)


@triton.jit
def _update_chunks(
    weights, squares, sorted_rows, heads, tails, rate, scale, epsilon, count, places, bag_of_column, gradients, lookups,
    bags, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunk, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    first = chunk * CHUNK
    uses = first + tl.arange(0, CHUNK)
    rows = tl.load(sorted_rows + uses, uses < count, -1)
    inside = (uses < count)[:, None] & (columns < WIDTH)
    place = tl.load(places + uses, uses < count, 0).to(tl.int32)
    bag = (place // lookups).to(tl.int64) * bags + tl.load(bag_of_column + place % lookups)
    own = tl.load(gradients + bag[:, None] * WIDTH + columns, inside, 0.0)
    # A product with ones and zeros gives every use the fp32 sum of its row's gradients in this chunk.
    total = tl.dot((rows[:, None] == rows[None, :]).to(tl.float32).to(own.dtype), own, input_precision="ieee")

    leads = (uses == first) | (rows != tl.load(sorted_rows + uses - 1, (uses > first) & (uses < count), -2))
    began_earlier = rows == tl.load(sorted_rows + first - 1, first > 0, -2)
    goes_on = rows == tl.load(sorted_rows + first + CHUNK, first + CHUNK < count, -2)
    partial = chunk * WIDTH + columns + tl.zeros((CHUNK, 1), tl.int64)
    tl.store(heads + partial, total, inside & (leads & began_earlier)[:, None])
    tl.store(tails + partial, total, inside & (leads & goes_on & ~began_earlier)[:, None])
    whole = inside & (leads & ~began_earlier & ~goes_on)[:, None]
    _adagrad(weights, squares, rows.to(tl.int64)[:, None] * WIDTH + columns, whole, total * scale, rate, epsilon)


@triton.jit
def _update_long_rows(
    weights, squares, sorted_rows, heads, tails, rate, scale, epsilon, count,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Update the row that begins in this program's chunk and goes on in the next, if there is one."""
    chunk, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    first = chunk * CHUNK
    row = tl.load(sorted_rows + first + CHUNK, first + CHUNK < count, -1)
    last = tl.load(sorted_rows + first + CHUNK - 1, first + CHUNK < count, -2)
    if (row == last) & (row != tl.load(sorted_rows + first - 1, first > 0, -2)):
        total = tl.load(tails + chunk * WIDTH + columns, columns < WIDTH, 0.0)
        following = chunk + 1
        while tl.load(sorted_rows + following * CHUNK, following * CHUNK < count, -1) == row:
            chunks = following + tl.arange(0, CHUNK)
            same = tl.load(sorted_rows + chunks * CHUNK, chunks * CHUNK < count, -1) == row
            mask = same[:, None] & (columns < WIDTH)[None, :]
            total += tl.sum(tl.load(heads + chunks[:, None] * WIDTH + columns[None, :], mask, 0.0), 0)
            following += CHUNK
        _adagrad(weights, squares, row.to(tl.int64) * WIDTH + columns, columns < WIDTH, total * scale, rate, epsilon)
