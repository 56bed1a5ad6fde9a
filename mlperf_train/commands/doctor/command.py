"""Carry out `mlperf-train doctor` on one rank. Every rank runs every check, and rank 0 prints the worst result."""

import platform
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch

from mlperf_train import __version__
from mlperf_train.backends.base import Backend
from mlperf_train.backends.select import open_backend
from mlperf_train.commands.doctor import report
from mlperf_train.commands.doctor.checks import Check, Machine, NotOffered
from mlperf_train.commands.doctor.collectives import bandwidth_checks, collective_checks
from mlperf_train.commands.doctor.compare import Measured, WrongResult
from mlperf_train.commands.doctor.decoders import decoder_checks
from mlperf_train.commands.doctor.layouts import layout_checks
from mlperf_train.commands.doctor.operations import kernel_checks
from mlperf_train.commands.doctor.precisions import precision_checks
from mlperf_train.commands.doctor.report import Row
from mlperf_train.commands.doctor.training import model_checks, step_checks
from mlperf_train.errors import InputError, first_line, printable
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World, connected
from mlperf_train.settings import Settings

_PACKAGES = ("triton", "torchvision", "transformer-engine", "deepspeed", "habana-torch-plugin", "mlperf-logging")
_MAX_WATTS = 3000
_RANKS_NAMED = 8


def doctor(settings: Settings, placement: Placement, as_json: bool) -> bool:
    """Return whether all checks passed. Rows are printed at once, so that a crash shows which check caused it."""
    backend = open_backend(settings, placement)
    chosen = {"DEVICE": backend.name, "HPU_MODE": settings.hpu_mode, "PRECISION": settings.precision}
    machine = Machine(chosen | ({} if settings.compile is None else {"COMPILE": str(settings.compile)}), placement)

    def show(text: str) -> None:
        if placement.rank == 0 and not as_json:
            print(printable(text), flush=True)

    with connected(placement, backend.collectives, backend.device) as world:
        versions, devices = installed_versions(backend), dict(Counter(world.gather(backend.describe())))
        show("\n".join(report.heading(versions, devices)))
        rows: list[Row] = []
        for check in all_checks(machine, backend, world):
            row = _worst(world.gather(_attempt(check)))
            show(report.line(row, rows))
            rows.append(row)
        show(f"\n{report.verdict(rows)}")
        if placement.rank == 0 and as_json:
            print(report.as_json(versions, devices, rows), flush=True)
    return report.passed(rows)


def all_checks(machine: Machine, backend: Backend, world: World) -> Iterator[Check]:
    yield from precision_checks(machine)
    yield from kernel_checks(machine, backend)
    yield from decoder_checks(backend)
    yield from model_checks(machine)
    yield from collective_checks(backend, world)
    yield from bandwidth_checks(backend, world)
    yield Check("power", "meter", partial(_power, backend))
    yield from step_checks(machine)  # These come last, since a failed graph capture breaks the device.
    yield from layout_checks(machine, world)


def installed_versions(backend: Backend) -> dict[str, str]:
    found = {"mlperf-train": __version__, "python": platform.python_version(), "system": platform.platform()}
    found |= {"torch": str(torch.__version__)} | backend.versions()
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def _power(backend: Backend) -> Measured:
    with ExitStack() as meter:
        try:
            read_watts = meter.enter_context(backend.open_power_meter())
        except InputError as refusal:
            raise NotOffered(str(refusal)) from refusal
        watts = read_watts()
    if not 0 < watts < _MAX_WATTS:
        raise WrongResult(f"it reads {watts} W")
    return Measured(remark=f"{watts:.0f} W")


def _attempt(check: Check) -> Row:
    row = Row(check.group, check.name, "FAIL")
    try:
        with redirect_stdout(sys.stderr):  # Some libraries print, and standard output is for the table.
            error, tolerance, remark = check.run()
    except NotOffered as reason:
        return replace(row, result="not offered", remark=str(reason))
    except WrongResult as fault:
        return replace(row, remark=str(fault))
    except Exception as crash:
        return replace(row, remark=f"{type(crash).__name__}: {first_line(crash)}")
    within = error is None or tolerance is None or error <= tolerance
    return Row(check.group, check.name, "pass" if within else "FAIL", error, tolerance, remark)


def _worst(of_ranks: list[Row]) -> Row:
    """Return the worst rank's row. A path that only some ranks offer fails too."""
    lacking = [rank for rank, row in enumerate(of_ranks) if row.result == "not offered"]
    failed = [rank for rank, row in enumerate(of_ranks) if row.result == "FAIL"]
    failed = failed or (lacking if len(lacking) < len(of_ranks) else [])
    if not failed or len(of_ranks) == 1:
        return max(of_ranks, key=lambda row: row.error or 0)
    row = of_ranks[failed[0]]
    ranks = ", ".join(map(str, failed[:_RANKS_NAMED])) + ", ..." * (len(failed) > _RANKS_NAMED)
    return replace(row, result="FAIL", remark=f"on rank {ranks}: {row.remark}")
