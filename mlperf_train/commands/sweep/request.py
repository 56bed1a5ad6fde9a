"""Read the command line of `sweep`, and load the config of every point."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.commands.sweep.grid import Base, Values, label, load_points, read_grid, require_size
from mlperf_train.commands.sweep.record import Record, read_record
from mlperf_train.config.load import Config, shipped_configs
from mlperf_train.config.shell import Sourced, source
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import launcher_placement

ANOTHER_FOLDER = "Change it back, or give another --logdir."


@dataclass(frozen=True)
class Request:
    base: Base
    sourced: Sourced  # The variables of the base config.
    folder: Path
    runs: int
    named: dict[str, Values]  # The points of this command, by their folders.
    stored: Record | None
    continues: bool  # Until a run is logged or queued, the stored sweep binds nothing, so a mistake can be corrected.
    configs: dict[str, Config]  # Those of the named points and of the stored ones.

    @property
    def first(self) -> Config:
        return next(iter(self.configs.values()))


def read_sweep(options: Namespace, assignments: Sequence[str]) -> Request:
    if launcher_placement():
        raise InputError("`sweep` starts its own ranks, so start it once, without a launcher; --slurm uses a cluster")
    base = Base(options.name, options.config, assignments)
    points = load_points(base, read_grid(options.vary, base.given))
    configs = {name: config for name, (_, config) in points.items()}
    if options.slurm is None and not options.no_train and any(each.settings.dgxnnodes > 1 for each in configs.values()):
        raise InputError("a point with DGXNNODES above 1 needs --slurm")
    values, first = next(iter(points.values()))
    file = options.config or shipped_configs().get(options.name)
    stem = first.settings.family + (f"_{file.stem.removeprefix('config_')}" if file else "")
    folder = first.settings.logdir or Path("logs", "sweeps", "-".join([stem, *sorted(values)]))

    stored = read_record(folder)
    continues = bool(stored and (stored.submitted or any(folder.glob("*=*/result_*.txt"))))
    earlier = [point for point in stored.points if point.folder not in points] if stored and continues else []
    require_size(len(points) + len(earlier))
    for point in earlier:
        if point.values.keys() != values.keys():
            names = ", ".join(point.values), ", ".join(values)
            raise InputError(f"the sweep in {folder} varies {names[0]}, and this one {names[1]}. {ANOTHER_FOLDER}")
        try:
            configs[point.folder] = base.load(point.values)
        except InputError as fault:
            raise InputError(f"the sweep in {folder} has {label(point.values)}, which now fails: {fault}") from None
    sourced = source(file, os.environ) if file else Sourced(dict(os.environ))
    named = {name: values for name, (values, _) in points.items()}
    return Request(base, sourced, folder, options.runs or first.settings.nexp, named, stored, continues, configs)
