"""Read each command's settings, check its options, and then call it.

A command's own module is imported last, because torch must load after the rank's environment is set up.
"""

import json
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from mlperf_train.backends.hpu.environment import defer_gaudi_plugin
from mlperf_train.commands.launch import on_each_rank, require_tensorboard_extra, require_train_extra, without_device
from mlperf_train.commands.outputs import make_writable
from mlperf_train.commands.plan.devices import target_device
from mlperf_train.commands.plan.submission import Submission
from mlperf_train.commands.qualify.request import read_request
from mlperf_train.commands.suite import is_suite, run_suite
from mlperf_train.config.load import Config, load_config, shipped_configs
from mlperf_train.config.plug_ins import is_plug_in
from mlperf_train.errors import InputError, note, printable
from mlperf_train.host.garbage import importing
from mlperf_train.parallel.placement import Placement, launcher_placement
from mlperf_train.settings import Settings
from mlperf_train.settings_parser import parse_settings

# The checks of `doctor` choose all other settings themselves, whatever config has been sourced.
DOCTOR_SETTINGS = ("DEVICE", "HPU_MODE", "COMPILE", "PRECISION")
_SETTING_FLAGS = {"runs": "NEXP", "devices": "DGXNGPU", "logdir": "LOGDIR", "energy": "ENERGY"}


def _run(options: Namespace) -> int:
    def work(config: Config, placement: Placement) -> int:
        with importing():
            from mlperf_train.commands.run import run

        if options.trace:
            make_writable(options.trace, "the trace folder")
        return run(config, placement, options.json, options.trace)

    if is_suite(names := [options.name, *options.more]):
        require_train_extra()
        defer_gaudi_plugin()
        return run_suite(names, _assignments(options), options)
    config = _load(options)
    require_tensorboard_extra(config)
    return on_each_rank(config, options, work)


def _sweep(options: Namespace) -> int:
    from mlperf_train.commands.sweep.request import read_sweep
    from mlperf_train.commands.sweep.slurm import sbatch_options

    for_sbatch = None if options.slurm is None else sbatch_options(options.slurm)
    require_train_extra()
    defer_gaudi_plugin()
    request = read_sweep(options, _assignments(options, runs=None))  # The best config keeps its own number of runs.
    for config in [] if options.no_train else request.configs.values():
        require_tensorboard_extra(config)
    for message in request.first.notes:
        note(message)
    # The runs inherit the config's secrets, which no file holds. Each sets its libraries' variables itself.
    exports = {name: text for name, text in request.first.exports.items() if name not in Settings.names()}
    without_device(replace(request.first, exports=exports))
    with importing():
        from mlperf_train.commands.sweep.command import Sweep
        from mlperf_train.commands.sweep.text import as_text, submission_text

    sweep = Sweep(request)
    if for_sbatch is not None and (submitted := sweep.submit(for_sbatch)).arrays:
        _print(submitted, submission_text, options.json)
        return 0
    complete = options.no_train or for_sbatch is not None or sweep.train_here()
    _print(ranking := sweep.rank(), as_text, options.json)
    return 0 if complete and ranking.ranked else 1


def _prepare(options: Namespace) -> int:
    if (options.dry_run or options.no_build) and not options.download:
        raise InputError("--dry-run and --no-build go with --download")
    config = _load(options)
    for message in config.notes:
        note(message)
    without_device(config)
    with importing():
        from mlperf_train.commands.prepare import convert_share, prepare_and_report

    settings = config.settings
    if options.download:
        from mlperf_train.commands.download import download

        settings = download(settings, options.dry_run, options.json)
    if options.dry_run or options.no_build:
        return 0
    return convert_share(settings, options.part) if options.part else prepare_and_report(settings, options.json)


def _plan(options: Namespace) -> int:
    config = _load(options)
    device = target_device(config.settings, options.accelerator, options.memory)
    submission = Submission(config, options.config or shipped_configs().get(options.name), options.set)
    without_device(config)
    with importing():
        from mlperf_train.commands.plan.command import Request, scaled_forecast
        from mlperf_train.commands.plan.forecast import make_forecast
        from mlperf_train.commands.plan.text import as_text

    checks = options.throughput, options.require_inputs
    if options.nodes or options.write:
        request = Request(options.name, options.config, options.set, *checks, options.nodes, options.write)
        forecast = scaled_forecast(config, device, request)
    else:
        forecast = make_forecast(config, submission, device, *checks)
    _print(forecast, as_text, options.json)
    return 0 if forecast.can_run else 1


def _bench(options: Namespace) -> int:
    return (_bench_input if options.part == "input" else _bench_model)(_load(options), options)


def _doctor(options: Namespace) -> int:
    texts = {name: os.environ.get(name, "") for name in DOCTOR_SETTINGS}
    for name, equals, value in (assignment.partition("=") for assignment in options.set):
        if name not in texts or not equals:
            raise InputError(f"--set {name}: doctor takes NAME=VALUE for {', '.join(texts)}, and nothing else")
        texts[name] = value
    texts["DGXNGPU"] = "" if options.devices is None else str(options.devices)
    config = Config(parse_settings(Settings, texts), "environment", [])
    require_train_extra()

    def work(config: Config, placement: Placement) -> int:
        with importing():
            from mlperf_train.commands.doctor.command import doctor

        return 0 if doctor(config.settings, placement, options.json) else 1

    return on_each_rank(config, options, work)


def _qualify(options: Namespace) -> int:
    require_train_extra()
    request = read_request(options)
    without_device(Config(request.settings, "environment", []))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # An import that looks for a GPU must not spoil later forks.
    with importing():
        from mlperf_train.commands.qualify.command import qualify

    return qualify(request)


def _new(options: Namespace) -> int:
    from mlperf_train.commands.new.command import write_package

    print(write_package(options.new_name))
    return 0


def _bench_model(config: Config, options: Namespace) -> int:
    """A model cut to fewer layers runs on one device by default, and is projected to the config's own devices."""
    if options.workers or options.decoders or options.no_model:
        raise InputError("--workers, --decoders and --no-model go with --part input")
    project_to, launched = None, launcher_placement(config.settings.dgxnnodes, config.settings.dgxngpu)
    if config.settings.is_slice and (launched.size if launched else options.devices or 1) == 1:
        whole = _load(options, devices=None).settings
        project_to = whole.layout(whole.dgxnnodes * whole.dgxngpu)
        config = replace(config, settings=whole.on_one_device())
    elif config.settings.is_slice:
        config = replace(config, notes=[*config.notes, "there is no projection, which is made from one device"])

    def check_memory(config: Config, placement: Placement) -> None:
        without_device(replace(config, exports={}))  # The ranks inherit this environment, and read the config again.
        with importing():
            from mlperf_train.commands.bench.memory_check import require_host_memory

        require_host_memory(config.settings, placement)

    def work(config: Config, placement: Placement) -> int:
        with importing():
            from mlperf_train.commands.bench.command import bench
            from mlperf_train.commands.bench.report import as_text

        if options.trace:
            make_writable(options.trace, "the trace folder")
        report = bench(config.settings, placement, options.steps, options.trace, project_to)
        if placement.rank == 0:
            _print(report, as_text, options.json)
            for fault in report.faults:
                note(f"mlperf-train: {fault}")
        return 1 if report.faults else 0

    return on_each_rank(config, options, work, before_launch=check_memory)


def _bench_input(config: Config, options: Namespace) -> int:
    if options.trace:
        raise InputError("--trace goes with --part model")
    if options.decoders and not config.settings.has_images:
        raise InputError(f"--decoders: {config.settings.family} has no images")
    sweep: list[dict[str, Any]] = [{}]  # The fields that each measurement changes, parsed as `--set` would parse them.
    for name, texts in {"decoder": options.decoders, "num_workers": options.workers}.items():
        if texts:
            values = [getattr(parse_settings(type(config.settings), {name.upper(): text}), name) for text in texts]
            sweep = [changes | {name: value} for changes in sweep for value in dict.fromkeys(values)]

    def work(config: Config, placement: Placement) -> int:
        with importing():
            from mlperf_train.commands.bench.input import bench_input
            from mlperf_train.commands.bench.input_report import as_text

        report = bench_input(config.settings, placement, sweep, options.steps, with_model=not options.no_model)
        if placement.rank == 0:
            _print(report, as_text, options.json)
        return 0

    return on_each_rank(config, options, work)


def _load(options: Namespace, **changed_flags: None) -> Config:
    if is_plug_in(options.name):  # It imports torch as it loads.
        require_train_extra()
        defer_gaudi_plugin()
    config = load_config(options.name, options.config, _assignments(options, **changed_flags))
    require_train_extra()
    return config


def _assignments(options: Namespace, **changed_flags: None) -> list[str]:
    flags = vars(options) | changed_flags
    given = [f"{name}={flags[flag]}" for flag, name in _SETTING_FLAGS.items() if flags.get(flag) is not None]
    return [*given, *options.set]


def _print(report: Any, as_text: Callable[[Any], str], wants_json: bool) -> None:
    print(json.dumps(asdict(report), indent=2) if wants_json else printable(as_text(report)))


COMMANDS = {"run": _run, "prepare": _prepare, "plan": _plan, "bench": _bench, "doctor": _doctor, "qualify": _qualify}
COMMANDS |= {"sweep": _sweep, "new": _new}
