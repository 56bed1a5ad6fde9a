"""Apply the plugin's autocast rules to the CPU's autocast. Two list files can replace the default rules."""

import os
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

# These are the operators in Intel's default lists that the models use and that the CPU's autocast ignores.
_LOWER = "batch_norm dropout layer_norm log_softmax mean mul softmax"
_FP32 = "div embedding exp log pow reciprocal rsqrt"
_ONLY_THE_INPUT = ("batch_norm", "layer_norm")
_OVERLOADS = ("default", "Tensor", "int", "dim", "Scalar", "Tensor_Scalar")
_KEY = torch._C.DispatchKey.AutocastCPU
_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    lower = _listed("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", _LOWER)
    for name in lower | _listed("PT_HPU_AUTOCAST_FP32_OPS_LIST", _FP32):
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in _OVERLOADS if overload in packet.overloads()):
            if torch._C._dispatch_has_kernel(operator.name()) and not operator.has_kernel_for_dispatch_key(_KEY):
                dtype = torch.bfloat16 if name in lower else torch.float32
                count = 1 if name in lower and name in _ONLY_THE_INPUT else None
                _LIBRARY.impl(operator, _casting(operator, dtype, count), _KEY.name)


def _listed(variable, default):
    """Read a list file. Like the plugin, this does not strip the lines."""
    return set(Path(os.environ[variable]).read_text().splitlines() if variable in os.environ else default.split())


def _casting(operator, dtype, count):
    def kernel(*arguments, **options):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
            cast = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, arguments[:count])
            return operator(*cast, *arguments[len(cast) :], **options)

    return kernel
