"""Check the options of `mlperf-train plan`, and print its forecast. This file loads without torch."""

from argparse import Namespace

from mlperf_train.commands.launch import without_device
from mlperf_train.commands.plan.devices import target_device
from mlperf_train.commands.plan.submission import Submission
from mlperf_train.config.load import Config, shipped_configs


def start_plan(config: Config, options: Namespace) -> int:
    device = target_device(config.settings, options.accelerator, options.memory)
    submission = Submission(config, options.config or shipped_configs().get(options.name), options.set)
    without_device(config)

    from mlperf_train.commands.plan import text
    from mlperf_train.commands.plan.forecast import make_forecast

    forecast = make_forecast(config, submission, device, options.throughput)
    print(text.as_json(forecast) if options.json else text.as_text(forecast))
    return 0 if forecast.can_run else 1
