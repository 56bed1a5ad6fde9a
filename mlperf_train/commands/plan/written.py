"""Write a chosen config as a shell file that stands alone, in the form of the shipped ones."""

import math
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mlperf_train.commands.plan.scaling import Choice
from mlperf_train.commands.plan.shipped import devices_of
from mlperf_train.config.dialects.unknown_names import is_library_variable, is_read_at_start
from mlperf_train.config.registry import address_of
from mlperf_train.config.shell import Sourced
from mlperf_train.errors import printable
from mlperf_train.settings import Settings

_RESET = (Path(__file__).parents[2] / "configs" / "mlperf_train_reset.sh").resolve()
_MARGIN = 5  # The estimate is for vendors' speeds, without evaluation.
_MINUTES_TO_START = 30  # The rules allow this much.
_WIDTH = 120
# These belong to a site or a job. They are not copied from the environment into the file.
_OF_THE_SITE = (
    r"DATADIR|EVALDIR|LOGDIR|SAVE_DIR|MODEL|TOKENIZER_PATH|SEED|CLEAR_CACHES|ENERGY|MLPERF_(SUBMITTER|STATUS)"
)
_FOR_RUN_SUB = r"CONT|CONTAINER_RUNTIME|EXTRA_MOUNTS|RUN_AND_TIME|MLPERF_PYTHON|CHECK_PLAN|MASTER_PORT"
_SECRET = r"(?i).*(TOKEN|SECRET|PASSWORD|_KEY|_proxy)"


def run_limit(choice: Choice, before: Settings, old_limit: int | None) -> int | None:
    """Return the minutes to allow for one run."""
    if choice.minutes:
        return _MINUTES_TO_START + math.ceil(_MARGIN * choice.minutes + choice.untimed_minutes)
    return old_limit and math.ceil(old_limit * max(1, devices_of(before) / devices_of(choice.settings)))


def config_text(choice: Choice, origin: str, sourced: Sourced, given: Collection[str], limit: int | None) -> str:
    """`sourced` is the config that was scaled, and `given` has the names from --set."""
    settings = choice.settings
    texts, usual, stated = _texts(settings), _texts(type(settings)()), sourced.assigned | {*given, "DGXNGPU"}
    own = {
        name: text
        for name, text in texts.items()
        if (name in choice.changes or name in stated or text != usual.get(name))
        and not (re.fullmatch(_OF_THE_SITE, name) and os.environ.get(name) and name not in stated)
    }
    defaults = {name: line for name, line in _defaults(settings).items() if name not in given}
    own = {name: text for name, text in own.items() if name not in defaults}
    others = {name: sourced.variables[name] for name in sorted(sourced.assigned - sourced.unexported - texts.keys())}
    others = {name: text for name, text in others.items() if _is_for_the_job(name)}
    secrets = [name for name in others if re.fullmatch(_SECRET, name)]
    title, benchmark = settings.facts.log_name("official"), {"BENCHMARK": address_of(settings.family)}
    comments = [
        f"{title} on {settings.dgxnnodes} node(s) of {settings.dgxngpu}, scaled from {origin}.",
        f"Choice: {choice.method}.",
        f"Hyperparameters: {choice.hyperparameters}.",
        *[f"Export these yourself, since they may be secret: {', '.join(secrets)}."] * bool(secrets),
    ]
    segment = {"SEGMENT": str(choice.segment)} if choice.segment else {}
    lines = [
        "# shellcheck shell=bash",
        *(f"# {' '.join(printable(comment).split())}" for comment in comments),
        f"{{ command source {shlex.quote(str(_RESET))}; mlperf_train_reset; }} 2>/dev/null || true",
        *_exports(benchmark | segment | {n: t for n, t in own.items() if n not in choice.changes}),
        *_exports({name: own[name] for name in choice.changes if name in own}),
        *_exports({name: text for name, text in others.items() if name not in secrets}),
        *defaults.values(),
        *[f"export WALLTIME_RUNANDTIME={limit}"] * bool(limit),
        *["export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))"] * bool(limit),
    ]
    return "\n".join(lines) + "\n"


def is_of_the_site(name: str) -> bool:
    return bool(re.fullmatch(_OF_THE_SITE, name))


def job_variables(sourced: Sourced) -> dict[str, str]:
    """Return what a config exports for libraries and for run.sub, without anything that may be secret."""
    names = filter(_is_for_the_job, sorted(sourced.assigned - sourced.unexported))
    return {name: sourced.variables[name] for name in names if not re.fullmatch(_SECRET, name)}


def _defaults(settings: Settings) -> dict[str, str]:
    """As in the shipped configs, these yield to the user's exports."""
    lines = {"NEXP": f'export NEXP="${{NEXP:-${{DEFAULT_NEXP:={settings.nexp}}}}}"'}
    if settings.device == "cuda":
        lines["DEVICE"] = 'export DEVICE="${DEVICE:-cuda}"'
    if settings.cuda_graphs:
        lines["CUDA_GRAPHS"] = '[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1'
    return lines


def _texts(settings: Settings) -> dict[str, str]:
    exports = (word.partition("=") for word in shlex.split(settings.as_shell()))
    places = {"LOGDIR": settings.logdir, "SAVE_DIR": settings.save_dir}
    return {name: text for name, sign, text in exports if sign} | {n: str(path) for n, path in places.items() if path}


def _is_for_the_job(name: str) -> bool:
    wanted = is_library_variable(name) or is_read_at_start(name) or re.fullmatch(_FOR_RUN_SUB, name)
    return bool(wanted) and not name.endswith("_SOURCED")


def _exports(texts: Mapping[str, str]) -> Iterator[str]:
    line = ""
    for word in (f" {name}={shlex.quote(text)}" for name, text in texts.items()):
        if line and len(f"export{line}{word}") > _WIDTH:
            yield f"export{line}"
            line = ""
        line += word
    if line:
        yield f"export{line}"
