"""`mlperf-train`: parse the flags and call one command. torch is imported only after the settings are checked."""

import argparse
import math
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlperf_train import __version__
from mlperf_train.commands.launch import command_rank
from mlperf_train.commands.qualify.request import STAGE_NAMES
from mlperf_train.commands.start import COMMANDS, DOCTOR_SETTINGS
from mlperf_train.config.load import benchmark_and_file, shipped_configs
from mlperf_train.config.plug_ins import naming_a_failing_plug_in
from mlperf_train.errors import InputError, note
from mlperf_train.host.accelerators import ACCELERATORS
from mlperf_train.host.signals import Stopped, raising_stopped

_SECONDS_FOR_RANK_0 = 5


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # A rank may get Ctrl-C again while it exits, where Python's own handler would print a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = _parse(argv)
    options.argv = sys.argv[1:] if argv is None else argv  # A command starts its ranks with the same arguments.
    rank = command_rank(options.command)
    with raising_stopped():
        try:
            if "config" in options and not getattr(options, "more", None):
                options.name, options.config = benchmark_and_file(options.name, options.config)
            with naming_a_failing_plug_in(getattr(options, "name", "")):
                return COMMANDS[options.command](options)
        except (InputError, OSError) as error:
            _report(error, rank)
            return 2
        except Stopped as stop:
            if rank == 0:
                note(f"mlperf-train: {stop}")
            return stop.exit_status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Options may stand between configs. `parse_intermixed_args` would allow that, but it takes no subcommands."""
    options, rest = (parser := _parser()).parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or "more" not in options]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if rest:
        options.more = [*options.more, *rest]
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlperf-train",
        description="Train a benchmark to its quality target, and write :::MLLOG logs.",
        epilog="Exit status: 0 every run reached its target, or has none and finished; 1 one did not, or `plan`, "
        "`bench`, `doctor` or `qualify` found a problem, or `sweep` lacks a result; "
        "2 bad settings, data, weights or device.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    # The deepspeed launcher and torch.distributed.launch put this first, and also export it.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "name",
        metavar="CONFIG",
        help=f"a shipped config ({', '.join(shipped_configs())}), a .sh file that exports BENCHMARK, or a benchmark's "
        "name or Python file, which reads the exported environment",
    )
    shared.add_argument("--config", type=Path, metavar="FILE", help="a shell file of exports for that benchmark")
    shared.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting; wins over all")
    shared.add_argument("--json", action="store_true", help="print the result as JSON")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[shared], help="train to target and print the score")
    run.add_argument("more", nargs="*", metavar="CONFIG", help="further configs; '*/mini' stands for all that match")
    run.add_argument("--runs", type=int, metavar="N", help="how many runs (NEXP)")
    run.add_argument("--devices", type=int, metavar="N", help="ranks on this machine (DGXNGPU)")
    run.add_argument("--logdir", metavar="DIR", help="where result_<i>.txt goes (LOGDIR; default: new under logs/)")
    run.add_argument("--energy", action="store_const", const=1, help="also report the devices' joules (ENERGY)")
    _add_sweep(commands.add_parser("sweep", parents=[shared], help="train a grid of settings, and rank its points"))
    prepare = commands.add_parser("prepare", parents=[shared], help="fetch, build and verify data and weights")
    prepare.add_argument("--download", action="store_true", help="first fetch MLCommons' files into DATADIR and MODEL")
    prepare.add_argument("--dry-run", action="store_true", help="with --download: only list the files")
    prepare.add_argument("--no-build", action="store_true", help="with --download: stop once the files are there")
    prepare.add_argument("--part", type=_share, metavar="I/N", help="only convert share I of N, from 0, of raw data")
    plan = commands.add_parser("plan", parents=[shared], help="before sbatch: batch, layout, legality, memory, time")
    accelerators = ", ".join(ACCELERATORS)
    plan.add_argument("--accelerator", metavar="NAME", help=f"{accelerators} (default: the one in DGXSYSTEM)")
    plan.add_argument("--memory", type=_positive, metavar="GIB", help="the memory of one device")
    plan.add_argument(
        "--throughput", type=_positive, metavar="RATE", help="samples/s of one device (default: a published figure)"
    )
    plan.add_argument(
        "--require-inputs", action="store_true", help="find DATADIR and MODEL as `run` does, and fail without them"
    )
    plan.add_argument("--nodes", type=_count, metavar="N", help="choose the batch, layout and rates for N nodes")
    plan.add_argument("--write", type=Path, metavar="FILE", help="write that choice as a new config")
    bench = commands.add_parser("bench", parents=[shared], help="time training steps or the loader, with no gated data")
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
    for command in (run, bench):
        command.add_argument(
            "--trace", type=Path, metavar="DIR", help="profile a few steps of each rank, and say where the time went"
        )
    doctor = commands.add_parser("doctor", help="check each precision, kernel and collective of this machine")
    doctor.add_argument("--devices", type=int, metavar="N", help="ranks on this machine; collectives need two")
    doctor.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=", ".join(DOCTOR_SETTINGS))
    doctor.add_argument("--json", action="store_true", help="print the result as JSON")
    qualify = commands.add_parser("qualify", help="accept or reject a machine or a cluster, with no data set")
    qualify.add_argument("system", nargs="?", metavar="SYSTEM", help="what each node should hold, such as DGXH100")
    qualify.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the result")
    qualify.add_argument("--devices", type=_count, metavar="N", help="devices on each node (default: all)")
    qualify.add_argument("--minutes", type=_positive, metavar="M", help="add the soak stage, of this length")
    qualify.add_argument("--baseline", type=Path, metavar="DIR", help="also compare with this earlier result")
    qualify.add_argument(
        "--only", type=_list, action="extend", metavar="STAGE", help=f"one or more of {', '.join(STAGE_NAMES)}"
    )
    qualify.add_argument(
        "--benchmark", action="append", metavar="NAME", help="train only this benchmark or Python file; may be repeated"
    )
    qualify.add_argument("--json", action="store_true", help="print the result as JSON")
    new = commands.add_parser("new", help="write a package with a benchmark of your own, to start from")
    new.add_argument("new_name", metavar="NAME", help="the benchmark's name, and that of its new folder")
    return parser


def _add_sweep(sweep: argparse.ArgumentParser) -> None:
    sweep.add_argument(
        "--vary", action="append", required=True, metavar="NAME=A,B", help="a setting's values; repeat it for a grid"
    )
    sweep.add_argument("--runs", type=_count, metavar="N", help="how many runs of each point (default: NEXP)")
    sweep.add_argument("--devices", type=int, metavar="N", help="ranks on each machine (DGXNGPU)")
    sweep.add_argument("--logdir", metavar="DIR", help="the sweep's folder (LOGDIR; default: under logs/sweeps/)")
    where = sweep.add_mutually_exclusive_group()
    where.add_argument(
        "--slurm", nargs="?", const="", metavar="OPTIONS", help='submit an array; --slurm="-p gpu" adds to sbatch'
    )
    where.add_argument("--no-train", action="store_true", help="only check the grid, and rank the finished runs")


def _count(text: str) -> int:
    if text.isdecimal() and len(text) < 7 and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to 999999")


def _share(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if index.isdecimal() and count.isdecimal() and len(text) < 14 and int(index) < int(count):
        return int(index), int(count)
    raise argparse.ArgumentTypeError(f"{text} is not a share such as 0/8; the last of eight is 7/8")


def _list(text: str) -> list[str]:
    if values := [value.strip() for value in text.split(",") if value.strip()]:
        return values
    raise argparse.ArgumentTypeError("give one value, or several with commas between them")


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 1e-9 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")


def _report(error: Exception, rank: int) -> None:
    """Most errors occur on every rank. The other ranks wait, so that the launcher ends them after rank 0's message."""
    with suppress(Stopped):
        if rank:
            time.sleep(_SECONDS_FOR_RANK_0)
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        note(f"mlperf-train: {message}")
