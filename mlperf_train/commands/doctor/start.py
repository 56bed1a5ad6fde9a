"""Read the settings of `mlperf-train doctor`, and start its ranks. This file loads without torch."""

import os
from argparse import Namespace
from collections.abc import Sequence

from mlperf_train.commands.launch import on_each_rank, require_train_extra
from mlperf_train.config.load import Config
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings, parse_settings

# The checks choose all other settings themselves, whatever config has been sourced.
DOCTOR_SETTINGS = ("DEVICE", "HPU_MODE", "COMPILE", "PRECISION")


def start_doctor(options: Namespace, argv: Sequence[str]) -> int:
    texts = {name: os.environ.get(name, "") for name in DOCTOR_SETTINGS}
    for name, equals, value in (assignment.partition("=") for assignment in options.set):
        if name not in texts or not equals:
            raise InputError(f"--set {name}: doctor takes NAME=VALUE for {', '.join(texts)}, and nothing else")
        texts[name] = value
    texts["DGXNGPU"] = "" if options.devices is None else str(options.devices)
    config = Config(parse_settings(Settings, texts), "environment", [])
    require_train_extra()

    def work(config: Config, placement: Placement) -> int:
        from mlperf_train.commands.doctor.command import doctor

        return 0 if doctor(config.settings, placement, options.json) else 1

    return on_each_rank(config, options.devices, argv, work)
