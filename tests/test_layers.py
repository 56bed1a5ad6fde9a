"""The package keeps to the table of units in docs/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.helpers import FAMILIES, ROOT

PACKAGE = ROOT / "mlperf_train"
BELOW_INTERFACE = "backends weights ops data settings_parser settings parallel rules mllog"
# Any unit may also import itself, host and errors.
MAY_IMPORT = {
    "cli": "commands config",
    "trials": "commands score config settings parallel rules",
    "api": f"callbacks loop interface {BELOW_INTERFACE}",
    "callbacks": "loop",
    "loop": "backends parallel rules mllog",
    "commands": f"score config engine download interface {BELOW_INTERFACE}",
    "score": "config rules mllog",
    "config": "interface settings_parser settings rules",
    "engine": f"interface {BELOW_INTERFACE}",
    "benchmarks": f"interface {BELOW_INTERFACE}",
    "download": "interface",
    "interface": BELOW_INTERFACE,
    "backends": "ops data settings parallel",
    "weights": "data",
    "ops": "settings",
    "data": "parallel",
    "settings_parser": "settings",
    "settings": "parallel rules",
    "parallel": "",
    "rules": "mllog",
    "mllog": "",
    "host": "",
    "errors": "",
}
WITHOUT_TORCH = ("cli", "trials", "api", "score", "config", "download", "settings", "rules", "mllog", "host", "errors")
WITHOUT_TORCH += ("settings_parser",)
VENDORS = (
    r"habana\w*|pyhlml|pynvml|nvidia|triton|\w*transformer_engine\w*|deepspeed|torchvision|torch\.(cuda|hpu|backends)"
)
MODEL_NAMES = r"(?i)(?<![a-z])(resnet|(ro)?bert|llama|lora(?!t)|bridge_?tower"
MODEL_NAMES += r"|retina_?net|dlrm|r-?gat(?![a-z])|igbh|stable.?diffusion)"

# By their paths inside the package, in which benchmarks/ is a link.
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
SOURCES |= {path.relative_to(ROOT): path.read_text() for path in (ROOT / "benchmarks").rglob("*.py")}


def unit_of(path):
    return path.parts[0].removesuffix(".py")


def module_of(path):
    return ".".join(["mlperf_train", *path.with_suffix("").parts]).removesuffix(".__init__")


def imports_of(text):
    """Yield dotted names, those of `import_module("name")` included."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    yield from re.findall(r'import_module\("([\w.]+)"', text)


def files_matching(pattern):
    return {path.as_posix() for path, text in SOURCES.items() if re.search(pattern, text)}


def test_the_table_and_the_manual_list_every_unit():
    assert {unit_of(path) for path in SOURCES} - {"__init__", "__main__"} == set(MAY_IMPORT)
    documented = re.findall(r"^\| `(\w+)(?:/|\.py)`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert documented == list(MAY_IMPORT)


@pytest.mark.parametrize("unit", MAY_IMPORT)
def test_a_unit_imports_only_what_the_table_allows(unit):
    allowed = {unit, "errors", "__version__", *MAY_IMPORT[unit].split(), *["host"] * (unit != "errors")}
    found = [(path, name) for path, text in SOURCES.items() if unit_of(path) == unit for name in imports_of(text)]
    ours = [(str(path), name) for path, name in found if name.startswith("mlperf_train.")]
    assert [(path, name) for path, name in ours if name.split(".")[1] not in allowed] == []


def test_a_benchmark_imports_no_other():
    for path, text in SOURCES.items():
        imported = {name.split(".")[2] for name in imports_of(text) if name.startswith("mlperf_train.benchmarks.")}
        assert not imported & set(FAMILIES) - set(path.parts), path


def test_packages_import_nothing_when_they_load():
    importing = {str(path) for path, text in SOURCES.items() if path.stem == "__init__" and list(imports_of(text))}
    assert importing == {"score/__init__.py"}


def test_the_front_of_the_package_loads_without_torch():
    front = [path for path in SOURCES if unit_of(path) in WITHOUT_TORCH]
    front += [path for path in SOURCES if unit_of(path) == "loop" and path.stem != "torch_ranks"]
    front += [
        path for path in SOURCES if unit_of(path) == "benchmarks" and path.stem in ("settings", "dialect", "sources")
    ]
    script = f"import sys; sys.modules['torch'] = None; import {', '.join(map(module_of, front))}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_only_back_ends_use_a_vendors_library():
    importing = {unit_of(p) for p, text in SOURCES.items() if any(re.match(VENDORS, n) for n in imports_of(text))}
    calling = {path.partition("/")[0] for path in files_matching(r'torch\.(cuda|hpu|backends)|\.cuda\(|"nccl"')}
    assert importing == calling == {"backends"}


def test_only_benchmarks_and_mlperfs_facts_name_a_model():
    assert all(re.search(MODEL_NAMES, family) for family in FAMILIES), "add the new benchmark to MODEL_NAMES"
    allowed = ("benchmarks/", "rules/", "score/published/")
    assert [path for path in files_matching(MODEL_NAMES) if not path.startswith(allowed)] == []
    scripts = [*(ROOT / "slurm").iterdir(), *(ROOT / "scripts").iterdir()]
    assert [path.name for path in scripts if re.search(MODEL_NAMES, path.read_text())] == []


def test_only_the_registry_imports_a_benchmark_by_its_name():
    assert files_matching(r'f"mlperf_train\.benchmarks') == {"config/registry.py"}


def test_only_the_engine_and_the_log_of_a_users_loop_write_markers():
    assert files_matching(r"MLLogger") == {"mllog/markers.py"}
    writers = files_matching(r"mllog\.run_log import .*RunLog|log\.(write|abort)\(")
    assert writers == {"loop/log.py", *(f"engine/{name}.py" for name in ("run", "blocks", "overlapped", "snapshots"))}
