"""Carry out `mlperf-train new`. It needs no torch."""

from pathlib import Path
from string import Template

from mlperf_train.config.plug_ins import GROUP
from mlperf_train.errors import InputError
from mlperf_train.host.writing import new_folder
from mlperf_train.rules.goals import name_problem


def write_package(name: str) -> str:
    """Write the folder `name`, and return what to do next."""
    if problem := name_problem(name):
        raise InputError(problem)
    # Without the suffix, the folder itself or a library called `name` could be imported in the module's place.
    module = f"{name.lower().replace('-', '_')}_benchmark"
    files = {f"{module}.py": "benchmark.py.txt", "pyproject.toml": "pyproject.toml.txt", "README.md": "readme.txt"}
    with new_folder(Path(name)) as folder:
        for file, template in files.items():
            text = Template(Path(__file__).with_name(template).read_text())
            (folder / file).write_text(text.substitute(name=name, module=module, group=GROUP))
    return (
        f"Wrote {name}/. Put your model and data in {name}/{module}.py. It trains as it stands:\n\n"
        f"  mlperf-train run {name}/{module}.py\n\n"
        "Or install it, so that every command knows its name:\n\n"
        f"  pip install -e ./{name}\n"
        f"  mlperf-train run {name}"
    )
