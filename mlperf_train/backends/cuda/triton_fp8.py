"""The cast to FP8 that also transposes, in Triton. It runs at memory speed, and the compiler's own at a third."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = (64, 128, 4)  # Rows, columns and warps.


@torch.library.custom_op("mlperf_train::cast_both_ways", mutates_args=())
def cast_both_ways(matrix: Tensor, scale: Tensor, dtype: torch.dtype, straight: bool) -> list[Tensor]:
    outputs, (rows, columns) = _outputs(matrix, scale, dtype, straight), matrix.shape
    high, wide, warps = TILE
    _cast[triton.cdiv(columns, wide), triton.cdiv(rows, high)](
        matrix.contiguous(), None if matrix.dtype == dtype else scale, outputs[0], outputs[1] if straight else None,
        rows, columns, high, wide, num_warps=warps,
    )  # fmt: skip
    return outputs


@cast_both_ways.register_fake
def _outputs(matrix: Tensor, scale: Tensor, dtype: torch.dtype, straight: bool) -> list[Tensor]:
    return [matrix.new_empty(shape, dtype=dtype) for shape in (matrix.shape[::-1], matrix.shape)[: 1 + straight]]


@triton.jit
def _cast(matrix, scale, transposed, straight, row_count, column_count, HIGH: tl.constexpr, WIDE: tl.constexpr):
    rows = (tl.program_id(1).to(tl.int64) * HIGH + tl.arange(0, HIGH))[:, None]
    columns = (tl.program_id(0).to(tl.int64) * WIDE + tl.arange(0, WIDE))[None, :]
    inside = (rows < row_count) & (columns < column_count)
    values = tl.load(matrix + rows * column_count + columns, inside)
    for_transposed = values
    if scale is not None:  # Triton's cast saturates.
        scaled = values.to(tl.float32) * (1 / tl.load(scale))
        # The 0 keeps the two casts apart: ptxas 12.8 garbles a result that is stored both in words and in bytes.
        values, for_transposed = scaled.to(transposed.dtype.element_ty), (scaled + 0.0).to(transposed.dtype.element_ty)
    if straight is not None:
        tl.store(straight + rows * column_count + columns, values, inside)
    tl.store(transposed + columns * row_count + rows, for_transposed, inside)
