"""The fork server imports this, so that a forked rank need not import libraries or scan them for garbage."""

import gc
from importlib import import_module

from mlperf_train.config.registry import estimator_class, families

# DeepSpeed and the compiler import the last three. DeepSpeed itself is left out, since tests choose its version.
for module in ("mlperf_train.cli", "mlperf_train.commands.run", "torch._inductor.compile_fx", "networkx", "pydantic"):
    import_module(module)
for family in families():
    estimator_class(family)
gc.freeze()
