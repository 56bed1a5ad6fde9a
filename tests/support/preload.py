"""The fork server imports this, so that a forked rank need not import libraries or scan them for garbage."""

import gc
import inspect
from importlib import import_module

from mlperf_train.config.registry import dialect_of, estimator_class, families
from mlperf_train.host.source import running_digest

# DeepSpeed, the compiler, pyarrow and the tests' hooks import these. Tests choose the version of DeepSpeed itself.
_LIBRARIES = ("torch._inductor.compile_fx", "networkx", "pydantic", "pandas", "pytest")
for module in ("mlperf_train.cli", "mlperf_train.commands.run", *_LIBRARIES):
    import_module(module)
for family in families():
    estimator_class(family)
    dialect_of(family)
running_digest()
inspect.getmodule(None, "unknown.py")  # This resolves every module's path, as a log's first record would.
gc.freeze()
