"""Carry out `mlperf-train sweep`."""

import re
import secrets
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from mlperf_train.commands.outputs import make_writable
from mlperf_train.commands.plan.written import job_variables
from mlperf_train.commands.sweep.checks import closed_division_breaches
from mlperf_train.commands.sweep.configs import config_text, write_numbered
from mlperf_train.commands.sweep.grid import Values, label, texts_of
from mlperf_train.commands.sweep.ranking import Ranking, Standing, rank
from mlperf_train.commands.sweep.record import RECORD_NAME, Point, Record, read_record, write_record
from mlperf_train.commands.sweep.request import ANOTHER_FOLDER, Request
from mlperf_train.commands.sweep.slurm import Submitted, submit
from mlperf_train.commands.sweep.training import locked, start_here, train
from mlperf_train.config.plug_ins import code_digest
from mlperf_train.config.registry import address_of
from mlperf_train.errors import InputError
from mlperf_train.rules.findings import listed
from mlperf_train.settings import Settings

# These change no time. The last ones only tell run.sub how to reach or start the ranks.
_MAY_CHANGE = r"NEXP|TENSORBOARD|MLPERF_(SUBMITTER|STATUS|PYTHON)|MASTER_PORT|CHECK_PLAN|(SBATCH|SLURM)_\w+"
_CODE = "the benchmark's code"


class Sweep:
    """Creating it checks every point and writes nothing."""

    def __init__(self, request: Request) -> None:
        self._request, self._folder = request, request.folder
        self._first = first = request.first.settings
        seed = secrets.randbits(32) if first.seed is None else first.seed
        earlier = request.stored if request.stored and request.continues else Record("", seed)
        self._record = replace(deepcopy(earlier), benchmark=address_of(first.family))
        known = {point.folder: point for point in self._record.points}
        for point in known.values():
            self._require_unchanged(point)
        for name, values in request.named.items():
            point = known.get(name) or self._new_point(name, values)
            point.runs = request.runs
        self._named = [point for point in self._record.points if point.folder in request.named]

    def train_here(self) -> bool:
        """Return whether every run of this command's points now has a result."""
        self._save()
        return train(self._folder, self._record, self._named, start_here)

    def submit(self, options: Sequence[str]) -> Submitted:
        self._record.submitted = True
        self._save()
        return submit(self._folder, self._record, self._named, self._request.sourced.variables, options)

    def rank(self) -> Ranking:
        """Rank every point in the folder, and write the best as a config."""
        ranking = rank(self._folder, self._first.family, self._record.points, self._first.facts.has_target)
        if ranking.ranked:
            ranking.best_config = self._write_best(best := ranking.ranked[0], "best", "The best point")
            if best.forbidden and (allowed := next((each for each in ranking.ranked if not each.forbidden), None)):
                ranking.best_closed_config = self._write_best(allowed, "best_closed", "The best closed point")
        return ranking

    def _fixed(self, settings: Settings) -> dict[str, str]:
        found = {"BENCHMARK": settings.family} | job_variables(self._request.sourced) | texts_of(settings)
        if digest := code_digest(settings.family):
            found[_CODE] = digest
        found |= settings.library_variables()
        return {name: text for name, text in found.items() if not re.fullmatch(_MAY_CHANGE, name)}

    def _require_unchanged(self, point: Point) -> None:
        settings = self._request.configs[point.folder].settings
        before, now = point.settings, self._fixed(settings)
        newer = {*settings.names()} - before.keys()  # A later release may have more settings.
        names = [name for name in {**before, **now} if before.get(name) != now.get(name) and name not in newer]
        if changes := [f"{name} was {before.get(name) or 'unset'} and is {now.get(name) or 'unset'}" for name in names]:
            raise InputError(f"the sweep in {self._folder} had another config: {listed(changes)}. {ANOTHER_FOLDER}")

    def _new_point(self, name: str, values: Values) -> Point:
        settings = self._request.configs[name].settings
        if any((self._folder / name).glob("result_*")):
            raise InputError(
                f"{self._folder / name} holds logs that {RECORD_NAME} does not know: give another --logdir"
            )
        try:
            point = Point(name, dict(values), self._fixed(settings), closed_division_breaches(settings))
        except InputError as fault:
            raise InputError(f"{label(values)}: {fault}") from None
        self._record.points.append(point)
        return point

    def _save(self) -> None:
        make_writable(self._folder, "the sweep's folder")
        with locked(self._folder) as lock:
            if lock is None or read_record(self._folder) != self._request.stored:
                raise InputError(f"another command has just changed the sweep in {self._folder}: try again")
            for point in self._named:
                settings = self._request.configs[point.folder].settings
                text = self._config(settings, point.values, [f"A point of a sweep: {label(point.values)}."])
                point.config = write_numbered(self._folder / point.folder, "point", text).name
                point.save_dir = str(settings.save_dir or "")
                point.checkpoint_dir = str(settings.checkpoint_dir or "")
            write_record(self._folder, self._record)

    def _write_best(self, standing: Standing, stem: str, title: str) -> str:
        comments = [f"{title} of a sweep: {label(standing.values)}."]
        comments += [f"The closed division forbids it: {reason}" for reason in standing.forbidden or []]
        text = self._config(self._request.configs[Path(standing.folder).name].settings, standing.values, comments)
        return str(write_numbered(self._folder, stem, text))

    def _config(self, settings: Settings, values: Values, comments: Sequence[str]) -> str:
        return config_text(settings, self._request.sourced, self._request.base.given | {*values}, comments)
