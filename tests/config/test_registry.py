"""The registry finds each benchmark's dialect."""

import subprocess
import sys

from mlperf_train.config.load import load_config
from mlperf_train.config.registry import dialect_of
from mlperf_train.interface.dialect import Dialect


def test_a_benchmark_without_a_dialect_gets_the_shared_rules():
    assert dialect_of("bridgetower") == Dialect()
    settings = load_config("bridgetower", None, ["GBS=32", "NNODES=2", "MAX_LR=0.5"]).settings
    assert (settings.batchsize, settings.dgxnnodes, settings.lr) == (16, 2, 0.5)


def test_configs_load_without_torch():
    program = """
import sys
from mlperf_train.config.load import families, load_config
for family in families():
    load_config(family)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
