"""The fork server imports this, so that a forked rank need not import the package or scan it for garbage."""

import gc

import mlperf_train.cli
import mlperf_train.commands.run  # noqa: F401
from mlperf_train.config.registry import estimator_class, families

for family in families():
    estimator_class(family)
gc.freeze()
