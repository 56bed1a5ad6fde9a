"""Imports point one way, and vendor names stay in the back ends."""

import ast
import re

from tests.support.helpers import ROOT

PACKAGE = ROOT / "mlperf_train"
# A module may import its own package, and those in later rows.
LAYERS = [
    "__main__",
    "cli",
    "doctor",
    "bench",
    "session planning trials",
    "prepare config score",
    "outputs",
    "benchmarks shell dialects",
    "engine faults llama_estimator",
    "progress disclosure warm_up energy feed stall estimator llama_memory",
    "plan steppers",
    "llama_benchmark",
    "benchmark",
    "backends weights",
    "models optim before_import",
    "fp8 memory",
    "data kernels settings",
    "matmuls",
    "parallel cache page_cache host",
    "rules signals",
    "mllog",
    "writing",
    "errors __init__",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}
SOURCES = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
SOURCES |= dict.fromkeys((ROOT / "benchmarks").rglob("*.py"), "benchmarks")


def test_imports_point_one_way():
    upward = []
    for path, owner in SOURCES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            names = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
                if isinstance(node, ast.Import)
                else []
            )
            imported = {name.split(".")[1] for name in names if name.startswith("mlperf_train.")} - {owner}
            upward += [(path.name, name) for name in imported if DEPTH[name] <= DEPTH[owner]]
    assert upward == []


def test_only_back_ends_call_a_vendors_interface():
    calls = re.compile(r"torch\.(cuda|hpu|backends)|\.cuda\(|\"nccl\"")
    assert {owner for path, owner in SOURCES.items() if calls.search(path.read_text())} == {"backends"}


def test_a_benchmark_needs_only_its_folder_its_model_its_configs_and_its_row_of_facts():
    files = [*SOURCES, *(path for folder in ("configs", "slurm", "scripts") for path in (ROOT / folder).rglob("*.*"))]
    naming = {path.relative_to(ROOT) for path in files if "bridgetower" in path.read_text().lower()}
    others = {str(path) for path in naming if path.parts[1] != "bridgetower"}
    assert others == {"mlperf_train/models/bridgetower.py", "mlperf_train/rules/facts.py"}


def test_only_the_engine_writes_markers():
    assert {owner for path, owner in SOURCES.items() if "log.write(" in path.read_text()} == {"engine"}
