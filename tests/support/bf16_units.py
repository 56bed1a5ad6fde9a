"""A stand-in for a CPU's bf16 instructions, since torch's own emulation would take hours for a mini."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}


class _Fp32Products(TorchDispatchMode):
    """Like the hardware, this multiplies bf16 values, accumulates in fp32 and rounds once."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.overloadpacket not in _PRODUCTS or arguments[0].dtype != torch.bfloat16:
            return operator(*arguments, **options or {})
        wide = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments), **options or {})
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, wide)


@contextmanager
def bf16_units():
    if torch.cpu._is_avx512_bf16_supported():
        yield
        return
    # With AVX-512, oneDNN would multiply packed weights by its own slow emulation.
    with mock.patch("mlperf_train.backends.cpu.kernels.onednn_has_bf16", lambda: False), _Fp32Products():
        yield
