"""A stand-in for `transformer_engine_torch`, the compiled part of Transformer Engine. See te_stand_in.py."""

import enum
import inspect
import re
import sys
import zlib
from unittest.mock import MagicMock

import torch

products = []  # For each matmul: its layout, and the formats of its operands.
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class DType(enum.IntEnum):
    kByte, kInt32, kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2, kFloat8E8M0, kFloat4E2M1 = range(9)
    kFloat8UE5M3 = 9


_TYPES = {2: torch.float32, 4: torch.bfloat16, 5: torch.float8_e4m3fn, 6: torch.float8_e5m2}


class FP8FwdTensors(enum.IntEnum):
    GEMM1_INPUT, GEMM1_WEIGHT, GEMM1_OUTPUT, GEMM2_INPUT, GEMM2_WEIGHT, GEMM2_OUTPUT, GEMM3_INPUT = range(7)
    GEMM3_WEIGHT, GEMM3_OUTPUT = 7, 8


class FP8BwdTensors(enum.IntEnum):
    GRAD_OUTPUT1, GRAD_INPUT1, GRAD_OUTPUT2, GRAD_INPUT2, GRAD_OUTPUT3, GRAD_INPUT3 = range(6)


class _AnyEnum(type):
    def __getattr__(cls, name):
        if name == "__members__":  # Only the attention back ends are ever enumerated.
            return ["NVTE_No_Backend", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8"]
        if name.startswith("_"):
            raise AttributeError(name)
        return zlib.crc32(name.encode())


def __getattr__(name):
    """Return a dummy for any other name, which the library needs on import. Calling a dummy function fails."""
    if name.startswith("__"):
        raise AttributeError(name)
    return _AnyEnum(name, (), {}) if name[0].isupper() else MagicMock(side_effect=NotImplementedError(name))


def get_cublasLt_version():
    return 130000


get_cudnn_version = get_cublasLt_version


def _format(value):
    return re.match("Float8|MXFP8|NVFP4", type(value).__name__)[0]


def _encode(x, dtype, block):
    """Quantize `x` with one scale for every `block` values of a row."""
    assert x.shape[1] % block == 0, f"{x.shape[1]} values do not make blocks of {block}"
    blocks = x.unflatten(1, (-1, block))
    largest = 6 if dtype == DType.kFloat4E2M1 else torch.finfo(_TYPES[dtype]).max
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) / largest
    scaled = (blocks / scales).flatten(1).contiguous()
    if dtype != DType.kFloat4E2M1:
        return scaled.to(_TYPES[dtype]).view(torch.uint8), scales
    codes = (torch.bucketize(scaled.abs(), (_FP4[:7] + _FP4[1:8]) / 2) + 8 * (scaled < 0)).byte()
    return codes[:, ::2] * 16 + codes[:, 1::2], scales


def _decode(data, scales, dtype):
    if dtype == DType.kFloat4E2M1:
        values = _FP4[torch.stack([data // 16, data % 16], 2).long()].flatten(1)
    else:
        values = data.view(_TYPES[dtype]).float()
    return (values.unflatten(1, (scales.shape[1], -1)) * scales).flatten(1)


def _has_any_layout():
    return sys.modules["transformer_engine.pytorch.utils"].is_non_tn_fp8_gemm_supported()


def _per_tensor(x, quantizer, dtype):
    largest, amax = torch.finfo(_TYPES[dtype]).max, x.abs().max()
    if type(quantizer).__name__ == "Float8Quantizer":  # Delayed scaling.
        scale = quantizer.scale
        quantizer.amax.copy_(quantizer.amax.maximum(amax))
    else:
        scale = largest / amax.clamp(min=1e-30)
    data = (x * scale).clamp(-largest, largest).to(_TYPES[dtype]).view(torch.uint8)
    transposed = data.T.contiguous() if quantizer.columnwise_usage and not _has_any_layout() else None
    return {"data": data, "data_transpose": transposed, "fp8_scale_inv": 1 / scale.reshape(1)}


def _per_block(x, quantizer, dtype):
    fp4 = dtype == DType.kFloat4E2M1
    rows, row_scales = _encode(x, dtype, 16 if fp4 else 32) if quantizer.rowwise_usage else (None, None)
    columns, column_scales = _encode(x.T, dtype, 16 if fp4 else 32) if quantizer.columnwise_usage else (None, None)
    return {
        "rowwise_data": rows,
        "rowwise_scale_inv": row_scales,
        "columnwise_data": columns if fp4 or columns is None else columns.T,
        "columnwise_scale_inv": column_scales,
        "amax_rowwise": torch.ones(1),
        "amax_columnwise": torch.ones(1),
    }


@torch.no_grad()
def quantize(tensor, quantizer):
    assert type(tensor) in (torch.Tensor, torch.nn.Parameter), f"a kernel cannot read a {type(tensor).__name__}"
    assert tensor.dtype == torch.bfloat16 or not getattr(quantizer, "with_rht", False), "RHT needs bfloat16"
    kind, dtype = _format(quantizer), DType(int(quantizer.dtype))
    fields = (_per_tensor if kind == "Float8" else _per_block)(tensor.float(), quantizer, dtype)
    fields |= {"fp8_dtype": quantizer.dtype, "fp4_dtype": quantizer.dtype, "scale_dtype": DType.kFloat8E4M3}
    fields |= {"quantizer": quantizer, "with_gemm_swizzled_scales": False}
    te = sys.modules["transformer_engine.pytorch"].tensor
    storage = getattr(te, f"{kind}TensorStorage")
    fields = {name: value for name, value in fields.items() if name in inspect.signature(storage.__new__).parameters}
    if quantizer.internal:
        return storage(**fields)
    return getattr(te, f"{kind}Tensor")(shape=tensor.shape, dtype=tensor.dtype, **fields)


def bgrad_quantize(gradient, quantizer):
    return gradient.sum(0), quantize(gradient, quantizer)


def fp8_transpose(data, dtype, out=None):
    return data.T.contiguous()


def _values(x, rowwise):
    """Dequantize the copy that cuBLAS would read, which must exist."""
    if _format(x) == "Float8":
        data = x._data if rowwise or _has_any_layout() else x._transpose.T
        return data.view(_TYPES[int(x._fp8_dtype)]).float() * x._scale_inv
    fp4 = _format(x) == "NVFP4"
    dtype = int(x._fp4_dtype if fp4 else x._fp8_dtype)
    if rowwise:
        return _decode(x._rowwise_data, x._rowwise_scale_inv, dtype)
    return _decode(x._columnwise_data if fp4 else x._columnwise_data.T, x._columnwise_scale_inv, dtype).T


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, *_, **__):
    """The arguments follow cuBLAS's column-major convention."""
    assert out is None and quantizer is None
    products.append(("NT"[transpose_a] + "NT"[transpose_b], _format(a), _format(b)))
    a, b = _values(a, rowwise=transpose_a), _values(b, rowwise=not transpose_b)
    with torch.autocast("cpu", enabled=False):
        product = (b.T if transpose_b else b) @ (a.T if transpose_a else a)
    return (product if bias is None else product + bias).to(_TYPES[int(out_dtype)]), None, None, None
