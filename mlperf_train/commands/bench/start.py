"""Check the options of `mlperf-train bench`, and start its ranks. This file loads without torch."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mlperf_train.backends.hpu.environment import prepare_environment
from mlperf_train.commands.launch import on_each_rank
from mlperf_train.config.load import Config
from mlperf_train.errors import InputError, note
from mlperf_train.parallel.placement import Placement, launcher_placement
from mlperf_train.settings import Settings, SettingsT, parse_settings


def bench_model(config: Config, options: Namespace, argv: Sequence[str], without_devices: Callable[[], Config]) -> int:
    """A slice runs on one device unless the user asks for more, and is projected to the config's own devices.

    `without_devices` reads the config again, without the --devices flag.
    """
    if options.workers or options.decoders or options.no_model:
        raise InputError("--workers, --decoders and --no-model go with --part input")
    project_to, launched = None, launcher_placement(config.settings.dgxnnodes, config.settings.dgxngpu)
    if config.settings.is_slice and (launched.size if launched else options.devices or 1) == 1:
        whole = without_devices().settings
        project_to = whole.layout(whole.dgxnnodes * whole.dgxngpu)
        config = replace(config, settings=on_one_device(whole))
    elif config.settings.is_slice:
        config = replace(config, notes=[*config.notes, "there is no projection, which is made from one device"])

    def work(config: Config, placement: Placement) -> int:
        from mlperf_train.commands.bench import report
        from mlperf_train.commands.bench.command import bench

        found = bench(config.settings, placement, options.steps, options.trace, project_to)
        if placement.rank == 0:
            print(report.as_json(found) if options.json else report.as_text(found))
            if not found.loss_is_finite:
                note("mlperf-train: the loss is not finite, so these figures do not hold for real training. Lower LR.")
        return 0 if found.loss_is_finite else 1

    return on_each_rank(config, options.devices, argv, work, before_launch=_require_host_memory)


def bench_loader(config: Config, options: Namespace, argv: Sequence[str]) -> int:
    if options.trace:
        raise InputError("--trace goes with --part model")
    sweep = _sweep(config.settings, options.decoders, options.workers)

    def work(config: Config, placement: Placement) -> int:
        from mlperf_train.commands.bench import input_report
        from mlperf_train.commands.bench.input import bench_input

        found = bench_input(config.settings, placement, sweep, options.steps, with_model=not options.no_model)
        if placement.rank == 0:
            print(input_report.as_json(found) if options.json else input_report.as_text(found))
        return 0

    return on_each_rank(config, options.devices, argv, work)


def on_one_device(settings: SettingsT) -> SettingsT:
    """Return settings in which one device takes the whole batch of one data-parallel replica."""
    return replace(settings, dgxnnodes=1, dgxngpu=1, tp=1, pp=1, cp=1, sharding="none", shard_size=None)


def _require_host_memory(settings: Settings, placement: Placement) -> None:
    """Many ranks can exhaust the host's memory just by starting. Once started, each checks again."""
    prepare_environment(replace(settings, device="cpu"), Placement())

    from mlperf_train.commands.bench.memory_check import require_host_memory

    require_host_memory(settings, placement)


def _sweep(settings: Settings, decoders: list[str] | None, workers: list[str] | None) -> list[dict[str, Any]]:
    """Return the fields that each measurement changes. Their values are parsed as `--set` would parse them."""
    if decoders and not settings.has_images:
        raise InputError(f"--decoders: {settings.family} has no images")
    sweep: list[dict[str, Any]] = [{}]
    for name, texts in {"decoder": decoders, "num_workers": workers}.items():
        if texts:
            values = [getattr(parse_settings(type(settings), {name.upper(): text}), name) for text in texts]
            sweep = [changes | {name: value} for changes in sweep for value in dict.fromkeys(values)]
    return sweep
