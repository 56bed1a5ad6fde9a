"""A stand-in for `transformer_engine_torch`, the compiled part of Transformer Engine. See te_stand_in.py."""

import enum
import functools
import inspect
import re
import sys
import zlib
from unittest.mock import MagicMock

import torch

products = []  # For each matmul: its layout, and the formats of its operands.
attentions = []  # For each pass of attention: its direction, and the formats of its operands.
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_HADAMARD = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 4) / 4
_RANDOM_HADAMARD = _HADAMARD * torch.randn(16, 1, generator=torch.Generator().manual_seed(0)).sign()
rounding = torch.Generator()  # For stochastic rounding, which must not disturb the dropout masks.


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


def _blocks(x, size):
    assert x.shape[1] % size == 0, f"{x.shape[1]} values do not make blocks of {size}"
    return x.unflatten(1, (-1, size))


def _encode_mxfp8(x, dtype):
    blocks = _blocks(x, 32)
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) / torch.finfo(_TYPES[dtype]).max
    return (blocks / scales).flatten(1).contiguous().to(_TYPES[dtype]).view(torch.uint8), scales


def _encode_nvfp4(x, quantizer):
    """16 values of a row, or 16 x 16 of a weight, share a scale in E4M3, under one fp32 scale for the tensor."""
    blocks = _blocks(x, 16)
    largest = blocks.abs().amax(2, keepdim=True)
    if quantizer.with_2d_quantization:
        largest = largest.unflatten(0, (-1, 16)).amax(1).repeat_interleave(16, dim=0)
    overall = largest.max().clamp(min=1e-20) / 448
    scales = (largest / overall).to(torch.float8_e4m3fn).float() * overall / 6
    scaled = (blocks / scales.clamp(min=1e-30)).flatten(1).contiguous()
    size = scaled.abs()
    position = size.clamp(max=2) + size.clamp(max=4) / 2 + size.clamp(max=6) / 2  # It counts the values of E2M1.
    if quantizer.stochastic_rounding:
        position = (position + torch.rand(position.shape, generator=rounding)).floor().clamp(max=7)
    codes = position.round().byte() + 8 * (scaled < 0).byte()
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
    encode, option = (_encode_nvfp4, quantizer) if fp4 else (_encode_mxfp8, dtype)
    rows, row_scales = encode(x, option) if quantizer.rowwise_usage else (None, None)
    columns, column_scales = None, None
    if quantizer.columnwise_usage:
        # Both operands of a weight's gradient get the same orthogonal transform, which cancels in their product.
        with torch.autocast("cpu", enabled=False):
            transposed = (_blocks(x.T, 16) @ _RANDOM_HADAMARD).flatten(1) if fp4 and quantizer.with_rht else x.T
        columns, column_scales = encode(transposed, option)
    return {
        "rowwise_data": rows,
        "rowwise_scale_inv": row_scales,
        "columnwise_data": columns if fp4 or columns is None else columns.T,
        "columnwise_scale_inv": column_scales,
        "amax_rowwise": torch.ones(1),
        "amax_columnwise": torch.ones(1),
    }


@torch.no_grad()
def quantize(tensor, quantizer, out=None, skip=None):
    if out is not None:
        assert skip is None
        fresh = vars(quantize(tensor, quantizer))
        vars(out).update({name: value for name, value in fresh.items() if isinstance(value, torch.Tensor)})
        return out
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


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, *others, **__):
    """The arguments follow cuBLAS's column-major convention."""
    assert quantizer is None
    products.append(("NT"[transpose_a] + "NT"[transpose_b], _format(a), _format(b)))
    a, b, accumulate = _values(a, rowwise=transpose_a), _values(b, rowwise=not transpose_b), others[6]
    with torch.autocast("cpu", enabled=False):
        product = (b.T if transpose_b else b) @ (a.T if transpose_a else a)
    product = (product if bias is None else product + bias).to(_TYPES[int(out_dtype)])
    return product if out is None else out.add_(product) if accumulate else out.copy_(product), None, None, None


def supports_head_size(size):
    """These are the sizes for which Transformer Engine's C++ source offers training with FP8 attention."""
    return size in (range(16, 129, 16) if _has_any_layout() else [128])


def get_fused_attn_backend(parameters):
    name = "NVTE_FP8" if supports_head_size(parameters.head_dim_qk) else "NVTE_No_Backend"
    if int(parameters.qkv_dtype) != DType.kFloat8E4M3:
        name = "NVTE_F16_arbitrary_seqlen"
    return zlib.crc32(name.encode()), ""


def _by_head(x, heads):
    """Dequantize [rows, length, own heads, size] to [rows, heads, length, size]."""
    return _values(x, rowwise=True).transpose(1, 2).repeat_interleave(heads // x.shape[2], dim=1)


def _rounded(x, quantizer):
    """Round an intermediate of attention, which never leaves the kernel."""
    return _values(quantize(x, quantizer), rowwise=True)


def _scores(query, key, scale, layout, mask):
    assert (layout, mask) == (zlib.crc32(b"NVTE_BSHD_BSHD_BSHD"), zlib.crc32(b"NVTE_CAUSAL_MASK"))
    return query @ key.mT * scale + torch.full((query.shape[2],) * 2, -torch.inf).triu(1)


@torch.autocast("cpu", enabled=False)
def fused_attn_fwd(*arguments):
    scale, layout, mask, qkv, dtype = arguments[3], arguments[6], arguments[10], arguments[16:19], arguments[19]
    for_probabilities, for_output = arguments[24:26]
    attentions.append(("forward", *(_TYPES[int(part._fp8_dtype)] for part in qkv)))
    query, key, value = (_by_head(part, qkv[0].shape[2]) for part in qkv)
    scores = _scores(query, key, scale, layout, mask)
    log_sums = scores.logsumexp(3, keepdim=True)
    output = _rounded((scores - log_sums).exp(), for_probabilities) @ value
    return [quantize(output.transpose(1, 2).contiguous().to(dtype), for_output), log_sums, torch.zeros(2).long()]


@torch.autocast("cpu", enabled=False)
def fused_attn_bwd(*arguments):
    scale, layout, mask, tensors, dtype = arguments[2], arguments[5], arguments[12], arguments[19:24], arguments[24]
    (log_sums, _), (for_probabilities, for_scores, for_gradients) = arguments[25], arguments[28:31]
    attentions.append(("backward", *(_TYPES[int(part._fp8_dtype)] for part in tensors)))
    query, key, value, output, upstream = (_by_head(part, tensors[0].shape[2]) for part in tensors)
    probabilities = (_scores(query, key, scale, layout, mask) - log_sums).exp()
    of_scores = probabilities * (upstream @ value.mT - (upstream * output).sum(3, keepdim=True)) * scale
    of_scores = _rounded(of_scores, for_scores)
    gradients = of_scores @ key, of_scores.mT @ query, _rounded(probabilities, for_probabilities).mT @ upstream
    summed = (each.unflatten(1, (part.shape[2], -1)).sum(2) for each, part in zip(gradients, tensors, strict=False))
    return [*(quantize(each.transpose(1, 2).contiguous().to(dtype), for_gradients) for each in summed), None, None]
