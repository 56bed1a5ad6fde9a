"""`mlperf-train`. It imports torch only once the settings are known to be sound."""

import argparse
import json
import math
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from mlperf_train import __version__
from mlperf_train.config import Config, load_config, shipped_configs
from mlperf_train.errors import InputError, note, printable
from mlperf_train.parallel.launcher import launch
from mlperf_train.parallel.placement import Placement, launcher_placement
from mlperf_train.planning.devices import MEMORY, target_device
from mlperf_train.planning.submission import Submission
from mlperf_train.score.formats import as_json
from mlperf_train.score.sets import score
from mlperf_train.score.text import as_text
from mlperf_train.signals import Stopped, raising_stopped

_TRAIN_MODULES = "torch filelock google_crc32c h5py huggingface_hub PIL pyarrow rich safetensors sklearn tokenizers"
_SECONDS_FOR_FIRST_RANK = 5


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser().parse_args(argv)
    rank = 0
    with raising_stopped():
        try:
            placement = launcher_placement()
            rank = placement.rank if placement else 0
            config = _load(arguments)
            if arguments.command == "prepare":
                return _prepare(config, arguments.json)
            if arguments.command == "plan":
                return _plan(config, arguments)
            return _run(config, placement, arguments, argv)
        except (InputError, OSError) as error:
            _complain(error, rank)
            return 2
        except Stopped as stop:
            if rank == 0:
                note(f"mlperf-train: {stop}")
            return stop.exit_status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlperf-train",
        description="Train a benchmark to its quality target, and write :::MLLOG logs.",
        epilog="Exit status: 0 every run reached its target; 1 one did not, or `plan` found a mistake; "
        "2 bad settings, data, weights or device.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "name",
        metavar="CONFIG",
        help=f"a shipped config ({', '.join(shipped_configs())}), or a benchmark's name alone, which reads the "
        "exported environment",
    )
    shared.add_argument("--config", type=Path, metavar="FILE", help="a shell file of exports for that benchmark")
    shared.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting; wins over all")
    shared.add_argument("--json", action="store_true", help="print the result as JSON")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[shared], help="train to target and print the score")
    run.add_argument("--runs", type=int, metavar="N", help="how many runs (NEXP)")
    run.add_argument("--devices", type=int, metavar="N", help="ranks on this machine (DGXNGPU)")
    run.add_argument("--logdir", metavar="DIR", help="where result_<i>.txt goes (LOGDIR; default: new under logs/)")
    commands.add_parser("prepare", parents=[shared], help="fetch, build and verify data and weights")
    plan = commands.add_parser("plan", parents=[shared], help="before sbatch: batch, layout, legality, memory, time")
    plan.add_argument("--accelerator", metavar="NAME", help=f"{', '.join(MEMORY)} (default: the one in DGXSYSTEM)")
    plan.add_argument("--memory", type=_positive, metavar="GIB", help="the memory of one device")
    plan.add_argument(
        "--throughput", type=_positive, metavar="RATE", help="samples/s of one device (default: a published figure)"
    )
    return parser


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 1e-9 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")


def _load(arguments: argparse.Namespace) -> Config:
    flags = {"NEXP": "runs", "DGXNGPU": "devices", "LOGDIR": "logdir"}
    given = [f"{name}={value}" for name, flag in flags.items() if (value := getattr(arguments, flag, None)) is not None]
    config = load_config(arguments.name, arguments.config, [*given, *arguments.set])
    if missing := [module for module in _TRAIN_MODULES.split() if not find_spec(module)]:
        raise InputError(
            f'training needs the train extra ({missing[0]} is missing). In a clone: pip install ".[train]"'
        )
    return config


def _run(config: Config, placement: Placement | None, arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    settings, notes = config.settings, list(config.notes)
    if lacking := settings.unavailable():
        raise InputError(" ".join(lacking))
    settings.layout(placement.size if placement else settings.dgxnnodes * settings.dgxngpu)  # Before ranks start.
    if placement is None:
        if settings.dgxnnodes > 1:
            raise InputError(f"DGXNNODES={settings.dgxnnodes} needs a launcher: start this under torchrun on each node")
        if settings.dgxngpu > 1:
            return launch(argv, settings.dgxngpu)
        placement = Placement()
    if arguments.devices not in (None, placement.local_size):
        raise InputError(f"--devices {arguments.devices}, but the launcher started {placement.local_size} on this node")
    if (expected := settings.dgxnnodes * settings.dgxngpu) not in (1, placement.size):
        notes.append(f"warning: the config is for {expected} devices, and the launcher started {placement.size}")
    settings = replace(settings, dgxngpu=placement.local_size, dgxnnodes=placement.size // placement.local_size)
    for message in notes if placement.rank == 0 else []:
        note(message)

    from mlperf_train.session import run_all

    logdir, all_reached = run_all(replace(config, settings=settings), placement)
    if placement.rank != 0:
        return 0  # The first rank answers for all. A failure here would have it killed while it prints the score.
    sets = score(*logdir.glob("result_*.txt"))
    print(as_json(sets) if arguments.json else as_text(sets))
    return 0 if all_reached else 1


def _prepare(config: Config, as_json: bool) -> int:
    for message in config.notes:
        note(message)

    from mlperf_train.prepare import prepare

    settings = config.settings
    prepared = prepare(settings, settings.layout(settings.dgxnnodes * settings.dgxngpu).dp, thorough=True)
    summary = {
        "benchmark": prepared.plan.name,
        "tier": prepared.plan.tier,
        "departures": prepared.plan.departures,
        "datadir": str(prepared.datadir),
        "train_samples": len(prepared.benchmark.inputs.train),
        "eval_samples": len(prepared.benchmark.inputs.evaluation),
        "data_fingerprint": prepared.fingerprint.digest,
    }
    lines = (f"{key:<17} {'; '.join(v) if isinstance(v, list) else v}" for key, v in summary.items() if v)
    print(json.dumps(summary, indent=2) if as_json else printable("\n".join(lines)))
    if wrong := prepared.plan.wrong_counts:
        note(f"mlperf-train: this is not the official data: {'; '.join(wrong)}. For data of your own, set TARGET.")
    return 1 if wrong else 0


def _plan(config: Config, arguments: argparse.Namespace) -> int:
    device = target_device(config.settings, arguments.accelerator, arguments.memory)
    submission = Submission(config.settings, arguments.config or shipped_configs().get(arguments.name), arguments.set)

    from mlperf_train.planning import text
    from mlperf_train.planning.forecast import make_forecast

    forecast = make_forecast(config, submission, device, arguments.throughput)
    print(text.as_json(forecast) if arguments.json else text.as_text(forecast))
    return 0 if forecast.can_run else 1


def _complain(error: Exception, rank: int) -> None:
    """Most faults strike every rank. The others wait, so that the launcher ends them once the first has spoken."""
    with suppress(Stopped):
        if rank:
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        named = isinstance(error, OSError) and error.filename
        note(f"mlperf-train: {error.filename}: {error.strerror}" if named else f"mlperf-train: {error}")  # type: ignore[attr-defined]
