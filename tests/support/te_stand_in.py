"""Transformer Engine on a CPU: the Python source of NVIDIA's own wheel, over an imitation of its compiled kernels.

Its real `Linear`, `autocast`, `checkpoint`, quantizers and recipes receive our calls. This does not show what the CUDA
kernels accept or how they round. The wheel is kept out of site-packages, where it would break `import peft`.
"""

import functools
import os
import re
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from mlperf_train.backends.cpu import backend
from mlperf_train.backends.cuda.matmuls import choose_matmuls
from mlperf_train.ops.kernels import Kernels
from tests.support import te_kernels

WHEEL = Path(os.environ.get("TE_WHEEL") or Path(sys.prefix) / "transformer-engine")
_ON_THE_HOST = {
    r"torch\.cuda\.(?=[A-Za-z])": "_gpu_.",
    r"_lazy_init\(\)": "None",
    r"_lazy_call\(cb\)": "cb()",
    r'"cuda"': '"cpu"',
    r"\.cuda\(\)": ".cpu()",
    r"\.is_cuda\b": ".is_cpu",
    r"torch\.is_autocast_enabled\(\)": 'torch.is_autocast_enabled("cpu")',
}


class _Gpu:
    """The parts of `torch.cuda` that Transformer Engine uses."""

    capability = (9, 0)
    nvtx = MagicMock()
    device = nullcontext
    default_generators = MappingProxyType({"cpu": torch.default_generator})

    def __getattr__(self, name):
        return getattr(torch.cuda, name)

    def is_available(self):
        return True

    def is_current_stream_capturing(self):
        return False

    def current_device(self):
        return "cpu"

    def get_device_capability(self, *_):
        return self.capability

    def get_device_properties(self, *_):
        return SimpleNamespace(major=self.capability[0], minor=self.capability[1])


_GPU = _Gpu()


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        source = self.get_source(module.__name__)
        if module.__name__ == "transformer_engine":  # These two only look for the compiled libraries.
            source = f"__version__ = {next(iter(distributions(path=[str(WHEEL)]))).version!r}"
        elif module.__name__ == "transformer_engine.common":
            source = "load_framework_extension = decode_cudnn_version = lambda _: (9, 9, 0)"
        for theirs, ours in _ON_THE_HOST.items():
            source = re.sub(theirs, ours, source)
        module._gpu_ = _GPU
        exec(compile(source, self.path, "exec", dont_inherit=True), vars(module))


class _Finder:
    def find_spec(self, name, path, target=None):
        package = name.partition(".")[0]
        if package != "transformer_engine" or not (spec := PathFinder.find_spec(name, path or [str(WHEEL)])):
            return None
        if spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


@functools.cache
def _modules():
    """Import the library only once, since it registers operators with torch."""
    absent = {name: MagicMock(__spec__=ModuleSpec(name, None)) for name in ("onnx", "onnx.defs", "onnxscript")}
    sys.modules.update(absent, transformer_engine_torch=te_kernels)
    with patch.object(sys, "meta_path", [_Finder(), *sys.meta_path]), patch.dict(os.environ, NVTE_TORCH_COMPILE="0"):
        import_module("transformer_engine.pytorch")
    for name in absent:
        del sys.modules[name]
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("transformer_engine")}


def require_wheel():
    if find_spec("transformer_engine"):
        pytest.skip("the whole library is installed, and the GPU tests use that")
    if not WHEEL.is_dir() and not os.environ.get("CI"):
        pytest.skip("needs Transformer Engine's Python source, which `make install` fetches")


def install(monkeypatch, capability):
    """Provide `transformer_engine.pytorch` as on a GPU of this compute capability, until the test ends."""
    modules = _modules()
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sys, "meta_path", [_Finder(), *sys.meta_path])
    monkeypatch.setenv("NVTE_UNFUSED_FP8_UPDATE", "1")  # This selects its Python code for updating delayed scales.
    monkeypatch.setattr(_GPU, "capability", capability)
    quantization = modules["transformer_engine.pytorch.quantization"]
    for module in (quantization, modules["transformer_engine.pytorch.utils"]):
        for name, value in vars(module).items():  # The library caches what the GPU supports.
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
            elif re.fullmatch("_[A-Z0-9_]+_SUPPORT", name):
                monkeypatch.setattr(module, name, None)
    quantization.FP8GlobalStateManager.reset()
    te_kernels.products.clear()
    te_kernels.attentions.clear()
    te_kernels.rounding.manual_seed(0)
    dot_product = modules["transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention"]
    dot_product._attention_backends["attention_params"] = None  # It caches its choice of kernel.
    return modules["transformer_engine.pytorch"]


def act_like_a_gpu(capability, patch):
    """Patch the CPU back end to run in bf16, with the provider that this GPU would get."""
    patch.setattr(backend, "cpu_dtype", lambda _: torch.bfloat16)
    patch.setattr(backend, "CpuBf16Kernels", lambda matmuls, *_, **__: Kernels(matmuls))
    patch.setattr(backend.CpuBackend, "fuse_optimizer", lambda _, optimizer: optimizer)
    patch.setattr(backend, "TorchMatmuls", lambda settings, _: choose_matmuls(settings, capability))
    return install(patch, capability)
