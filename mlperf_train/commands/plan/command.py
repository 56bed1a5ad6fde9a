"""Carry out `plan --nodes` and `--write`."""

import os
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.commands.plan.devices import Device
from mlperf_train.commands.plan.forecast import Forecast, Scaled, make_forecast
from mlperf_train.commands.plan.scaling import Choice, NothingFits, scaled_config
from mlperf_train.commands.plan.submission import Submission
from mlperf_train.commands.plan.written import config_text, run_limit
from mlperf_train.config.load import Config, shipped_configs
from mlperf_train.config.shell import Sourced, source
from mlperf_train.errors import InputError
from mlperf_train.host.writing import write_file, writing

_SMALLER_COUNTS_TRIED = 3


@dataclass(frozen=True)
class Request:
    """The command line of `plan`."""

    name: str
    file: Path | None
    assignments: Sequence[str]
    throughput: float | None
    require_inputs: bool
    nodes: int | None
    write: Path | None


def scaled_forecast(config: Config, device: Device | None, request: Request) -> Forecast:
    """Plan the chosen config. Without --nodes, choose for the config's own number."""
    file, nodes = request.file or shipped_configs().get(request.name), request.nodes or config.settings.dgxnnodes
    given = [assignment.partition("=")[0].strip() for assignment in request.assignments]
    choice = _choose(config, nodes, device, given)
    before, after = config.settings, choice.settings
    # Without a file, the environment is the config.
    sourced = source(file, os.environ) if file else Sourced(dict(os.environ), {*before.names()} & os.environ.keys())
    limit = run_limit(choice, before, Submission(config, file, []).run_limit)
    text = config_text(choice, request.file.name if request.file else request.name, sourced, given, limit)
    scaled = Config(after, config.filename, config.notes)
    with tempfile.TemporaryDirectory() as scratch:
        (draft := Path(scratch, "config.sh")).write_bytes(os.fsencode(text))
        submission = Submission(scaled, draft, [])
    forecast = make_forecast(scaled, submission, device, request.throughput, request.require_inputs)
    forecast.setup = [line for line in text.splitlines() if not line.startswith("#")]
    if written := forecast.can_run and request.write:
        _write_new(written, text)
        forecast.setup = [shlex.join(["source", str(written.absolute())])]
    changed = {
        n: value for n, value in choice.changes.items() if getattr(before, n.lower()) != getattr(after, n.lower())
    }
    forecast.scaled = Scaled(changed, choice.hyperparameters, choice.method, str(written) if written else None)
    return forecast


def _choose(config: Config, nodes: int, device: Device | None, given: Sequence[str]) -> Choice:
    try:
        return scaled_config(config, nodes, device, given)
    except NothingFits as fault:
        for fewer in range(nodes - 1, 0, -1)[: _SMALLER_COUNTS_TRIED * fault.fewer_may_fit]:
            with suppress(NothingFits):
                scaled_config(config, fewer, device, given)
                raise InputError(f"{fault}. There is one for --nodes {fewer}.") from None
        raise


def _write_new(path: Path, text: str) -> None:
    """Repeating a command is harmless, but any other file may hold the user's own changes."""
    content = os.fsencode(text)
    with writing(path):
        if os.path.lexists(path):
            if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
                return
            raise InputError(f"{path} exists, and nothing is ever overwritten: delete it, or choose another name")
    write_file(path, content)
