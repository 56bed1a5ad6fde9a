"""Choose the batch, layout and hyperparameters with the best expected time to train on any number of nodes."""

import heapq
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from mlperf_train.backends.hpu.backend import unsupported_settings
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.commands.plan.candidates import Space
from mlperf_train.commands.plan.devices import UNNAMED, Device
from mlperf_train.commands.plan.fitting import USABLE, Changes, as_setting
from mlperf_train.commands.plan.legality import convergence_findings, expectation, rule_findings, ruleset_of
from mlperf_train.commands.plan.precision import planned_precision, shape_errors
from mlperf_train.commands.plan.rule_of_thumb import adjusted_rate, step_in_samples
from mlperf_train.commands.plan.shipped import devices_of, examples_for, global_batch_of
from mlperf_train.commands.plan.step_time import step_time
from mlperf_train.config.load import Config
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine.run_spec import RunSpec, make_run_spec
from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import find_accelerator
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.layout import Layout
from mlperf_train.rules.convergence import reference_points
from mlperf_train.rules.recipes import Recipe, carried_over, reference_recipes, step_ratio
from mlperf_train.settings import Settings

MAX_DEVICES = 100_000
# A batch without a recipe of its own, or a layout that no shipped config has, must promise this much more speed.
_UNTRIED_BATCH, _UNTRIED_LAYOUT = 1.03, 1.05
_UNTRIED_PIPELINE = 1.1  # The estimate leaves out a pipeline's transfers.
# Without an estimate of the step, these guesses rank the candidates.
_LOSS_FOR_EACH_HALVING = 0.1  # Of the model or the sequence, over devices.
_RECOMPUTING = 4 / 3


class NothingFits(InputError):
    def __init__(self, message: str, fewer_may_fit: bool) -> None:
        super().__init__(message)
        self.fewer_may_fit = fewer_may_fit  # Fewer nodes do not help if memory is what lacks.


@dataclass(frozen=True)
class Choice:
    changes: dict[str, str]  # To be applied like --set. It has every chosen setting, even one that stays the same.
    minutes: float | None  # For one run, without evaluation.
    samples_to_converge: int | None
    hyperparameters: str  # Where they come from.
    method: str
    settings: Settings  # With the changes. --set may give others, if the config has other trainers' names.
    segment: int | None = None  # The value for sbatch --segment.
    untimed_minutes: float = 0  # For one run's work after `run_stop`.


def scaled_config(config: Config, nodes: int, device: Device | None, kept: Collection[str] = ()) -> Choice:
    """Raise InputError if nothing fits. The settings named in `kept` keep their values, as does the precision."""
    settings = config.settings
    if not 1 <= nodes * settings.dgxngpu <= MAX_DEVICES:
        raise InputError(f"{nodes:,} nodes of {settings.dgxngpu} are not between 1 and {MAX_DEVICES:,} devices")
    base = Assumed(settings, settings.layout(devices_of(settings)).dp).benchmark
    spec = make_run_spec(base, settings.mini and not settings.datadir)
    if not (spec.is_mlperf and reference_recipes(ruleset_of(base), spec.name)):
        return _same_on_each_device(base, spec, nodes, device)
    if device is None:
        raise InputError("the choice depends on the device's memory: give --accelerator or --memory")
    fields = {name.lower() for name in kept if name in settings.names()} - {"dgxnnodes"}
    search = _Search(base, spec, nodes, device, fields)
    if choice := search.best():
        return choice
    where = f"{nodes} node(s) of {settings.dgxngpu} x {device.name}"
    given = f" with the given {', '.join(sorted(map(str.upper, fields & search.refused)))}"
    message = f"{spec.name} has no closed-division config for {where}{given * bool(fields & search.refused)}"
    raise NothingFits(f"{message}: {search.obstacle}", search.least_gib == math.inf)


def _same_on_each_device(base: Benchmark, spec: RunSpec, nodes: int, device: Device | None) -> Choice:
    """Without convergence points nothing says which batch is better, so each replica keeps its own."""
    settings = replace(base.settings, dgxnnodes=nodes)
    layout = settings.layout(devices_of(settings))
    scaled = type(base)(settings, base.inputs, layout.dp)
    if (
        device
        and (gib := estimator_of(scaled).memory(layout, planned_precision(settings, device)).gib) > device.memory_gib
    ):
        raise InputError(
            f"a step of {spec.name} needs about {gib:.1f} GiB, and the {device.name} has {device.memory_gib:g}"
        )
    method = f"each replica keeps its batch and layout, since {spec.name} has no convergence points"
    return Choice({"DGXNNODES": str(nodes)}, None, None, "the config's own", method, settings)


class _Search:
    """Try the candidates from the fastest on. One that does not fit gives way to its more frugal forms."""

    def __init__(self, base: Benchmark, spec: RunSpec, nodes: int, device: Device, kept: set[str]) -> None:
        self._base, self._spec, self._device, self._kept = base, spec, device, kept
        self._settings: Settings = replace(base.settings, dgxnnodes=nodes)
        self._ruleset, self._precision = ruleset_of(base), planned_precision(base.settings, device)
        self._examples = examples_for(base.settings, device.name, devices_of(self._settings))
        references = reference_recipes(self._ruleset, spec.name)
        self._recipes = [
            Recipe(global_batch_of(each), {field: getattr(each, field) for field in references[0].values}, name)
            for name, each in self._examples.items()
        ] + references
        self._known = sorted({recipe.batch for recipe in self._recipes})
        self._largest = int(reference_points(self._ruleset, spec.name)[-1].batch)
        alike = [each for each in self._examples.values() if (each.device == "hpu") == (device.name == "Gaudi2")]
        self._space = Space(self._settings, device.name, estimator_of(base).layers or 1, alike, self._known)
        self._samples: dict[int, int] = {}
        self._breaches: dict[int, str] = {}
        self._has_estimate = False
        self.least_gib = math.inf
        self._fault = ""
        self.refused: set[str] = set()

    @property
    def obstacle(self) -> str:
        if self._fault:
            return self._fault
        if self.least_gib < math.inf:
            room = f"{USABLE:.0%} of {self._device.memory_gib:g} GiB"
            return f"the most frugal layout needs about {self.least_gib:.1f} GiB on a device, and may use {room}"
        covered = f"{self._known[0]} to {self._largest}"
        return f"no layout of these devices has a global batch that the convergence points cover, which is {covered}"

    def best(self) -> Choice | None:
        seen: set[frozenset[tuple[str, object]]] = set()
        queue: list[tuple[float, int, float, Changes, Benchmark, Layout]] = []
        order = count()

        def add(candidates: Iterator[Changes]) -> None:
            for candidate in candidates:
                changes = self._keeping(candidate)
                if (key := frozenset(changes.items())) not in seen:
                    seen.add(key)
                    if built := self._build(changes):
                        cost = self._cost(*built)
                        heapq.heappush(queue, (cost * self._doubt(built[0]), next(order), cost, changes, *built))

        for candidates in self._space.rounds():
            add(candidates)
            while queue:
                _, _, cost, changes, benchmark, layout = heapq.heappop(queue)
                gib = estimator_of(benchmark).memory(layout, self._precision).gib
                self.least_gib = min(self.least_gib, gib)
                if gib > USABLE * self._device.memory_gib:
                    add(self._space.smaller(changes))
                elif choice := self._complete(changes, benchmark, layout, cost):
                    return choice
                elif changes.get("tp_comm_overlap"):
                    add(iter([changes | {"tp_comm_overlap": False}]))
        return None

    def _keeping(self, changes: Changes) -> Changes:
        self.refused |= self._kept & changes.keys()
        return changes | {name: getattr(self._settings, name) for name in self._kept & changes.keys()}

    def _build(self, changes: Changes) -> tuple[Benchmark, Layout] | None:
        with suppress(InputError):
            settings = replace(self._settings, **changes)
            layout = settings.layout(devices_of(settings))
            if self._known[0] <= settings.batch_sizes()[0] * layout.dp <= self._largest:
                benchmark = type(self._base)(settings, self._base.inputs, layout.dp)
                return None if benchmark.layout_errors(layout) else (benchmark, layout)
        return None

    def _cost(self, benchmark: Benchmark, layout: Layout) -> float:
        """Return the seconds to train, or without an estimate of the step a figure in proportion to them."""
        batching = benchmark.batching
        if batching.global_size not in self._samples:
            expected = expectation(benchmark, self._spec)
            assert expected
            self._samples[batching.global_size] = expected.mean
        if parts := step_time(benchmark, layout, self._precision, self._device.name):
            self._has_estimate, step = True, sum(parts)
        else:
            split = layout.world_size // layout.dp
            fixed = estimator_of(benchmark).fixed_samples(self._base.batching.micro)
            step = step_in_samples(benchmark, layout, fixed)
            step *= (1 + _LOSS_FOR_EACH_HALVING * math.log2(split) + _LOSS_FOR_EACH_HALVING * layout.uses_fsdp) / split
            step *= 1 + (layout.pp - 1) / (batching.accumulation * layout.chunks)
            step *= _RECOMPUTING if getattr(benchmark.settings, "recompute", False) else 1
        share = self._space.layers / layout.pp  # A pipeline runs at the pace of its fullest rank.
        return step * math.ceil(share) / share * self._samples[batching.global_size] / batching.global_size

    def _doubt(self, benchmark: Benchmark) -> float:
        def shape(settings: Settings) -> tuple[object, ...]:
            return settings.tp, settings.pp, settings.cp, settings.sharding

        def job(settings: Settings) -> tuple[object, ...]:
            return settings.dgxsystem, devices_of(settings), settings.batch_sizes()[:2], shape(settings)

        if not self._has_estimate and job(benchmark.settings) in map(job, self._space.examples):
            return 0  # A rule of thumb does not overrule the shipped config for this very system.
        tried = any(shape(each) == shape(benchmark.settings) for each in self._space.examples)
        of_layout = 1 if tried else _UNTRIED_PIPELINE if benchmark.settings.pp > 1 else _UNTRIED_LAYOUT
        return of_layout * (1 if benchmark.batching.global_size in self._known else _UNTRIED_BATCH)

    def _complete(self, changes: Changes, benchmark: Benchmark, layout: Layout, cost: float) -> Choice | None:
        """Add the hyperparameters and the fast paths, and check the result as `plan` will."""
        batch, settings = benchmark.batching.global_size, benchmark.settings
        if batch in self._breaches or not (recipe := self._recipe(benchmark)):
            self._fault = self._breaches[batch]
            return None
        paths = self._space.fast_paths(settings)
        for fast in (paths, paths | {"cuda_graphs": False}):
            whole = changes | self._keeping(recipe.values | fast | self._system())
            other = benchmark.variant(replace(settings, **whole))
            faults = other.settings.unavailable() + shape_errors(other, layout, self._precision.kernels)
            if not (faults := faults + (unsupported_settings(other.settings) if self._space.on_gaudi else [])):
                return self._choice(whole, recipe, cost, other)
            self._fault = faults[0]
        return None

    def _recipe(self, benchmark: Benchmark) -> Recipe | None:
        """Take the recipe that is nearest in batch, or if the rules forbid it here, the one on the other side."""
        batch, name, own = benchmark.batching.global_size, self._spec.name, self._base.settings
        below, above = [known for known in self._known if known <= batch], [k for k in self._known if k >= batch]
        near = [recipe for recipe in self._recipes if recipe.batch in (*below[-1:], *above[:1])]
        for recipe in sorted(near, key=lambda recipe: max(recipe.batch / batch, batch / recipe.batch)):
            recipe = carried_over(recipe, self._ruleset, name, batch)
            if own.fp4_steps:
                ratio = step_ratio(self._ruleset, name, batch, self._base.batching.global_size)
                recipe.values["fp4_steps"] = max(1, round(own.fp4_steps * ratio))
            try:
                breach = _breach(benchmark.variant(replace(benchmark.settings, **self._keeping(recipe.values))))
            except InputError as fault:
                breach = str(fault)
            if not breach:
                self._breaches.pop(batch, None)
                given = ", ".join(sorted(map(str.upper, self._kept & recipe.values.keys())))
                return replace(recipe, source=recipe.source + f", except the given {given}" * bool(given))
            self._breaches[batch] = breach
        return None

    def _system(self) -> Changes:
        """DGXSYSTEM must name the device, and a shipped name also states a size."""
        own, device = self._base.settings, self._device.name
        names_it = (model := find_accelerator(own.dgxsystem)) and model.name == device
        is_shipped = any(each.dgxsystem == own.dgxsystem for each in self._examples.values())
        if device == UNNAMED or (names_it and (own.dgxnnodes == self._settings.dgxnnodes or not is_shipped)):
            return {}
        return {"dgxsystem": f"{device.replace(' ', '_')}x{devices_of(self._settings)}"}

    def _choice(self, changes: Changes, recipe: Recipe, cost: float, benchmark: Benchmark) -> Choice:
        samples, devices = self._samples[recipe.batch], devices_of(self._settings)
        method = f"the least time to train at a global batch from {self._known[0]} to {self._largest}, by "
        if self._has_estimate:
            minutes: float | None = cost / 60
            method += "the estimate of a step"
        else:
            rate = adjusted_rate(self._spec.name, benchmark, benchmark.settings.layout(devices), self._device)
            minutes = samples / (rate.per_device * devices) / 60 if rate else None
            method += "a rule of thumb, since the step has no estimate"
        texts = {name.upper(): str(as_setting(value)) for name, value in changes.items()}
        texts = {"DGXNNODES": str(self._settings.dgxnnodes)} | texts
        settings = replace(self._settings, **changes)
        untimed = (minutes or 0) * estimator_of(benchmark).untimed_samples(samples) / samples
        return Choice(texts, minutes, samples, recipe.source, method, settings, self._space.segment(changes), untimed)


def _breach(benchmark: Benchmark) -> str:
    """Return why these hyperparameters would not give a valid closed result, if they would not."""
    spec = make_run_spec(benchmark, built_in_data=False)
    findings = [*rule_findings(benchmark, spec), *convergence_findings(benchmark, spec, expectation(benchmark, spec))]
    return findings[0].message if findings else ""
