"""Write the folder that tells how to repeat a result, with the files that MLCommons' submission rules name."""

import json
from pathlib import Path
from textwrap import fill

from mlperf_train.config.registry import settings_class
from mlperf_train.config.resolved import Resolved
from mlperf_train.mllog.records import Log
from mlperf_train.rules.facts import tier_of
from mlperf_train.score.inputs.hardware import nodes_of
from mlperf_train.score.pack.code import Code
from mlperf_train.score.pack.copies import private_settings, public_exports
from mlperf_train.score.pack.system_file import logged_text

_SCRIPT = """#!/usr/bin/env bash
# {purpose}
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
code=$here/../{code}
export MLPERF_PYTHON=${{MLPERF_PYTHON:-python3}}
export PYTHONPATH=$code${{PYTHONPATH:+:$PYTHONPATH}} PYTHONSAFEPATH=1 PYTHONDONTWRITEBYTECODE=1
{commands}
"""
_README = """# {benchmark} on {system}

{introduction}

## Repeat the result

Run these scripts from a folder outside this tree, since the logs go under `logs/` there.

1. Start from the framework and libraries that `systems/{system}.json` names. `setup.sh` installs what else is needed.
2. {exports}
3. `init_datasets.sh` prepares and verifies the data. Its arguments go to the command `prepare`.
4. {run}

`config.sh` holds the settings that all runs shared, and lets each new run draw a seed. The config of each submitted
run, with its seed, lies beside its log in `results/{system}/{benchmark}/`.

## Read the code

These paths are in `../{code}/mlperf_train/`.

| Aspect | Place |
|---|---|
| Getting the data and weights; the hyperparameters | `benchmarks/{family}/README.md` |
| Preprocessing, model, initialisation, optimizer, schedule and evaluation | `benchmarks/{family}/` |
| The order of the data | `data/order.py` |
| The clock, and the log | `engine/run.py`, `engine/blocks.py` |
"""
_REHEARSAL = "**This is a rehearsal, and not an MLPerf result.** "


def write_recipe(folder: Path, family: str, code: Code, logs: list[Log], config: Resolved | None) -> None:
    """`folder` is named after the system, and lies beside the code. `logs` are the filtered copies."""
    nodes = nodes_of(logs[0], {}) or 1
    command = f'exec "$MLPERF_PYTHON" -m mlperf_train {{}} {family} --config "$here/config.sh" "$@"'.format
    submit = f'source "$here/config.sh"\nexec sbatch -N {nodes} "$@" "$code/mlperf_train/slurm/run.sub"'
    scripts = {
        "setup.sh": ("Install the libraries.", 'exec "$MLPERF_PYTHON" -m pip install -r "$code/requirements.txt" "$@"'),
        "init_datasets.sh": ("Prepare the data and weights.", command("prepare")),
        "run_and_time.sh": ("Do the runs, and score them.", submit if nodes > 1 else command("run")),
    }
    folder.mkdir(parents=True)
    for name, (purpose, commands) in scripts.items():
        (folder / name).touch(mode=0o777)
        (folder / name).write_text(_SCRIPT.format(purpose=purpose, code=code.name, commands=commands))
    if config:
        shared = config.settings | {"SEED": "", "NEXP": str(len(logs))}
        (folder / "config.sh").write_text(public_exports(shared, family), encoding="utf-8")
    (folder / "README.md").write_text(_readme(folder, family, code, nodes, config))
    details = json.dumps(_details(family, code, logs[0]), indent=2)
    (folder / f"{folder.name}_{code.name}.json").write_text(f"{details}\n")


def _readme(folder: Path, family: str, code: Code, nodes: int, config: Resolved | None) -> str:
    benchmark = folder.parents[1].name
    introduction = _REHEARSAL * (tier_of(benchmark) != "official")
    introduction += f"The runs used mlperf-train {code.version}, whose code is in `../{code.name}/`. "
    if code.logs_its_digest:
        introduction += f"Each log's `source_digest`, {code.digest}, is the digest of that code."
    else:
        introduction += "The submitter named that code; the logs confirm only its version."
    private = ", ".join(f"`{name}`" for name in private_settings(config.settings, family)) if config else ""
    exports = f"Export your own {private}." if private else "Export any path that the benchmark's README asks for."
    where = (
        f"submits a Slurm job on {nodes} nodes. Its arguments go to `sbatch`" if nodes > 1 else "runs on this machine"
    )
    names = {"benchmark": benchmark, "system": folder.name, "family": family, "code": code.name}
    return _README.format(
        introduction=fill(introduction, 120), exports=exports, run=f"`run_and_time.sh` {where}.", **names
    )


def _details(family: str, code: Code, log: Log) -> dict[str, str]:
    weights = logged_text(log, "starting_weights")
    whose = "the benchmark's" if tier_of(logged_text(log, "submission_benchmark")) == "official" else "a"
    checkpoint = f"{whose} checkpoint" + f", with the logged digest {weights}" * bool(weights)
    return {
        "starting_weights_filename": "none: the weights start at random" if weights == "random" else checkpoint,
        "weight_transformations": "No",
        "weight_data_types": logged_text(log, "lowest_numerical_precision_in_linear"),
        "input_data_types": "8-bit images" if settings_class(family).has_images else "integer tokens",
        "retraining": "No",
        "notes": f"mlperf-train {code.version}. The weights' type is the lowest in which linear layers compute.",
    }
