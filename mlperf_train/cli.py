"""`mlperf-train`. It imports torch only once the settings are known to be sound."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlperf_train import __version__
from mlperf_train.backends.hpu.environment import export_variables, prepare_environment
from mlperf_train.benchmarks.llama31.settings import Llama31Settings
from mlperf_train.commands.bench.slices import is_slice, on_one_device
from mlperf_train.commands.plan.devices import MEMORY, target_device
from mlperf_train.commands.plan.submission import Submission
from mlperf_train.config.load import Config, load_config, shipped_configs
from mlperf_train.errors import InputError, note, printable
from mlperf_train.host.signals import Stopped, raising_stopped
from mlperf_train.parallel.launcher import launch
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.placement import Placement, launcher_placement, launcher_rank, own_ranks
from mlperf_train.score.formats import as_json
from mlperf_train.score.sets import score_so_far
from mlperf_train.score.text import as_text
from mlperf_train.settings import ImageSettings, Settings, parse_settings

_TRAIN_MODULES = (
    "torch filelock google_crc32c h5py huggingface_hub PIL psutil pyarrow rich safetensors simplejpeg sklearn "
    "tokenizers"
)
_SECONDS_FOR_FIRST_RANK = 5
_DOCTOR_SETTINGS = ("DEVICE", "HPU_MODE", "COMPILE", "PRECISION")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser().parse_args(argv)
    rank = 0 if arguments.command in ("prepare", "plan") else launcher_rank()
    with raising_stopped():
        try:
            if arguments.command == "doctor":
                work = partial(_doctor, wants_json=arguments.json)
                return _as_ranks(_load_for_doctor(arguments), arguments.devices, argv, work)
            config = _load(arguments)
            if arguments.command == "prepare":
                return _prepare(config, arguments.json)
            if arguments.command == "plan":
                return _plan(config, arguments)
            if arguments.command == "bench" and arguments.part == "input":
                work = partial(_bench_input, arguments=arguments, sweep=_sweep(config, arguments))
                return _as_ranks(config, arguments.devices, argv, work)
            if arguments.command == "bench":
                return _start_bench(config, arguments, argv)
            return _as_ranks(config, arguments.devices, argv, partial(_run, wants_json=arguments.json))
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
        epilog="Exit status: 0 every run reached its target, or has none and finished; 1 one did not, or `plan` or "
        "`doctor` found a fault; 2 bad settings, data, weights or device.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    # The deepspeed launcher and torch.distributed.launch put this first, and also export it.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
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
    run.add_argument("--energy", action="store_const", const=1, help="also report the devices' joules (ENERGY)")
    commands.add_parser("prepare", parents=[shared], help="fetch, build and verify data and weights")
    plan = commands.add_parser("plan", parents=[shared], help="before sbatch: batch, layout, legality, memory, time")
    plan.add_argument("--accelerator", metavar="NAME", help=f"{', '.join(MEMORY)} (default: the one in DGXSYSTEM)")
    plan.add_argument("--memory", type=_positive, metavar="GIB", help="the memory of one device")
    plan.add_argument(
        "--throughput", type=_positive, metavar="RATE", help="samples/s of one device (default: a published figure)"
    )
    bench = commands.add_parser(
        "bench", parents=[shared], help="time the training step or the loader, with no gated data"
    )
    bench.add_argument("--devices", type=int, metavar="N", help="ranks on this machine (DGXNGPU)")
    bench.add_argument("--steps", type=_count, metavar="N", help="timed steps (default: up to 20; the loader, 5 s)")
    bench.add_argument(
        "--part",
        choices=["model", "input"],
        default="model",
        help="the step on synthetic batches (default), or the loader alone, on DATADIR or generated photographs",
    )
    bench.add_argument("--workers", type=_list, metavar="N,N", help="with --part input: values of NUM_WORKERS to try")
    bench.add_argument("--decoders", type=_list, metavar="A,B", help="with --part input: values of DECODER to try")
    bench.add_argument("--no-model", action="store_true", help="with --part input: leave out the model's own rate")
    bench.add_argument("--trace", type=Path, metavar="DIR", help="write a profiler trace of each rank there")
    doctor = commands.add_parser("doctor", help="check each precision, kernel and collective of this machine")
    doctor.add_argument("--devices", type=int, metavar="N", help="ranks on this machine; collectives need two")
    doctor.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=", ".join(_DOCTOR_SETTINGS))
    doctor.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _count(text: str) -> int:
    if text.isdecimal() and len(text) < 7 and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to 999999")


def _list(text: str) -> list[str]:
    if values := [value.strip() for value in text.split(",") if value.strip()]:
        return values
    raise argparse.ArgumentTypeError("give one value, or several with commas between them")


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 1e-9 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")


def _load(arguments: argparse.Namespace) -> Config:
    flags = {"NEXP": "runs", "DGXNGPU": "devices", "LOGDIR": "logdir", "ENERGY": "energy"}
    given = [f"{name}={value}" for name, flag in flags.items() if (value := getattr(arguments, flag, None)) is not None]
    config = load_config(arguments.name, arguments.config, [*given, *arguments.set])
    _require_train_extra()
    return config


def _load_for_doctor(arguments: argparse.Namespace) -> Config:
    """Its checks choose all other settings themselves, whatever config has been sourced."""
    texts = {name: os.environ.get(name, "") for name in _DOCTOR_SETTINGS}
    for name, equals, value in (assignment.partition("=") for assignment in arguments.set):
        if name not in texts or not equals:
            raise InputError(f"--set {name}: doctor takes NAME=VALUE for {', '.join(texts)}, and nothing else")
        texts[name] = value
    texts["DGXNGPU"] = "" if arguments.devices is None else str(arguments.devices)
    settings = parse_settings(Llama31Settings, texts)
    _require_train_extra()
    return Config(settings, "environment", [])


def _require_train_extra() -> None:
    if missing := [module for module in _TRAIN_MODULES.split() if not find_spec(module)]:
        raise InputError(
            f'training needs the train extra ({missing[0]} is missing). In a clone: pip install ".[train]"'
        )


def _as_ranks(
    config: Config,
    devices: int | None,
    argv: Sequence[str],
    work: Callable[[Config, Placement], int],
    before_launch: Callable[[Settings, Placement], None] | None = None,
) -> int:
    """Do `work` as one of the config's ranks, or, where no launcher has started this node's, do that."""
    from mlperf_train.parallel.orphans import end_with_launcher

    settings, notes = config.settings, list(config.notes)
    if lacking := settings.unavailable():
        raise InputError(" ".join(lacking))
    ranks = own_ranks(settings.dgxnnodes, settings.dgxngpu)
    placement = ranks[0]
    settings.layout(placement.size)  # Before ranks start.
    if devices not in (None, placement.local_size):
        raise InputError(f"--devices {devices}, but the launcher started {placement.local_size} on this node")
    end_with_launcher(speaks=placement.local_rank == 0)
    if len(ranks) > 1:
        if before_launch:
            before_launch(settings, placement)
        return launch(argv, ranks)
    if (expected := settings.dgxnnodes * settings.dgxngpu) not in (1, placement.size):
        notes.append(f"warning: the config is for {expected} devices, and the launcher started {placement.size}")
    settings = replace(settings, dgxngpu=placement.local_size, dgxnnodes=placement.size // placement.local_size)
    for message in notes if placement.rank == 0 else []:
        note(message)
    export_variables(config.exports)
    prepare_environment(settings, placement)
    status = work(replace(config, settings=settings), placement)
    # The first rank answers for all. Another's failure would have it killed while it prints the result.
    return 0 if placement.rank else status


def _run(config: Config, placement: Placement, wants_json: bool) -> int:
    from mlperf_train.commands.run import run_all

    logdir, all_reached = run_all(config, placement)
    if placement.rank == 0:
        sets = score_so_far(*logdir.glob("result_*.txt"))
        print(as_json(sets) if wants_json else as_text(sets))
    return 0 if all_reached else 1


def _start_bench(config: Config, arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    """A slice runs on one device, unless the user has asked for more. The config's devices are then projected."""
    if arguments.workers or arguments.decoders or arguments.no_model:
        raise InputError("--workers, --decoders and --no-model go with --part input")
    project_to, placement = None, launcher_placement(config.settings.dgxnnodes, config.settings.dgxngpu)
    if is_slice(config.settings) and (placement.size if placement else arguments.devices or 1) == 1:
        whole = _load(argparse.Namespace(**vars(arguments) | {"devices": None})).settings
        project_to = whole.layout(whole.dgxnnodes * whole.dgxngpu)
        config = replace(config, settings=on_one_device(whole))
    elif is_slice(config.settings):
        config = replace(config, notes=[*config.notes, "there is no projection, which is made from one device"])
    work = partial(_bench, arguments=arguments, project_to=project_to)
    return _as_ranks(config, arguments.devices, argv, work, before_launch=_require_room)


def _require_room(settings: Settings, placement: Placement) -> None:
    """So many ranks can exhaust the host's memory just by starting. Each has its own check after that."""
    prepare_environment(replace(settings, device="cpu"), Placement())

    from mlperf_train.commands.bench.room import require_room

    require_room(settings, placement)


def _bench(config: Config, placement: Placement, arguments: argparse.Namespace, project_to: Layout | None) -> int:
    from mlperf_train.commands.bench import report
    from mlperf_train.commands.bench.command import bench

    found = bench(config.settings, placement, arguments.steps, arguments.trace, project_to)
    if placement.rank == 0:
        print(report.as_json(found) if arguments.json else report.as_text(found))
        if not found.loss_is_finite:
            note("mlperf-train: the loss is not finite, so these figures do not hold for real training. Lower LR.")
    return 0 if found.loss_is_finite else 1


def _sweep(config: Config, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """The settings that each measurement changes. Their values are read as `--set` would read them."""
    if arguments.trace:
        raise InputError("--trace goes with --part model")
    if arguments.decoders and not isinstance(config.settings, ImageSettings):
        raise InputError(f"--decoders: {config.settings.family} has no images")
    sweep: list[dict[str, Any]] = [{}]
    for name, texts in {"decoder": arguments.decoders, "num_workers": arguments.workers}.items():
        if texts:
            values = [getattr(parse_settings(type(config.settings), {name.upper(): text}), name) for text in texts]
            sweep = [changes | {name: value} for changes in sweep for value in dict.fromkeys(values)]
    return sweep


def _bench_input(
    config: Config, placement: Placement, arguments: argparse.Namespace, sweep: list[dict[str, Any]]
) -> int:
    from mlperf_train.commands.bench import input_report
    from mlperf_train.commands.bench.input import bench_input

    found = bench_input(config.settings, placement, sweep, arguments.steps, with_model=not arguments.no_model)
    if placement.rank == 0:
        print(input_report.as_json(found) if arguments.json else input_report.as_text(found))
    return 0


def _doctor(config: Config, placement: Placement, wants_json: bool) -> int:
    from mlperf_train.commands.doctor.command import doctor

    return 0 if doctor(config.settings, placement, wants_json) else 1


def _prepare(config: Config, as_json: bool) -> int:
    for message in config.notes:
        note(message)
    export_variables(config.exports)
    prepare_environment(replace(config.settings, device="cpu"), Placement())

    from mlperf_train.commands.prepare import prepare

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
    submission = Submission(config, arguments.config or shipped_configs().get(arguments.name), arguments.set)
    export_variables(config.exports)
    prepare_environment(replace(config.settings, device="cpu"), Placement())

    from mlperf_train.commands.plan import text
    from mlperf_train.commands.plan.forecast import make_forecast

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
