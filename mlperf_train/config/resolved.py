"""The resolved config that a run stores beside its log. To score a run, it is parsed and never executed."""

import re
import shlex
from typing import NamedTuple

_HEADER = re.compile(r"# Resolved by mlperf-train (\d[\w.+]{0,20})\. ", re.ASCII)


class Resolved(NamedTuple):
    version: str
    settings: dict[str, str]


def config_header(version: str, family: str, log_name: str, config_name: str) -> str:
    command = f"mlperf-train run {family} --config {config_name}"
    return f"# Resolved by mlperf-train {version}. To repeat {log_name}:\n#   {command}\n"


def parse_resolved(text: str) -> Resolved:
    """Raise ValueError if `text` is not a resolved config."""
    if not (header := _HEADER.match(text)):
        raise ValueError("it lacks the header")
    exports = (word.partition("=") for word in shlex.split(text, comments=True))
    return Resolved(header[1], {name: value for name, sign, value in exports if sign})
