"""Read a config file as bash does, since configs compute values and source each other."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.errors import InputError, reading

_LARGEST_FILE = 1 << 20
_SECONDS = 30
_SHELL_NAMES = {"_", "PWD", "OLDPWD", "SHLVL"}

# `source` is replaced so that a BOM or CRLF in any file, nested ones too, is dropped. BASH_SOURCE does not follow an
# eval, so a local array stands in for it, and `declare` must be told that it is not in a function.
# The watched names lose their export mark, and under `set -a` those that the file assigns regain it.
# All on one line, so that bash's line numbers are the file's.
_SCRIPT = r"""
source() { local _outer=(${_file[@]+"${_file[@]}"}) _text; local _file=("$1" ${_outer[@]+"${_outer[@]}"});
_text=$(cat -- "$1") || exit; _text=${_text#$'\xef\xbb\xbf'};
_text=${_text//$'\r\n'/$'\n'}; _text=${_text//$'\r'/$'\n'}; "$BASH" -n <<<"$_text" || exit;
_text=$(LC_ALL=C sed -E 's/(^|[;&])([[:space:]]*)(declare|typeset) /\1\2declare -g /g' <<<"$_text");
_text=${_text//'$BASH_SOURCE'/'$_file'}; eval "${_text//'{BASH_SOURCE'/'{_file'}"; };
.() { source "$@"; };
command_not_found_handle() { echo "stray line: $*" >&2; };
_watched=("$@"); for _name; do export -n "$_name"; done;
set -a; source "$0" >/dev/null; set +au; env -0; printf '\0';
for _name in "${_watched[@]}"; do [ -z "${!_name+set}" ] || export "$_name"; done; env -0
""".replace("\n", " ")


@dataclass(frozen=True)
class Sourced:
    variables: dict[str, str]
    assigned: set[str]  # By the file. A name that is not watched counts only if its value changes.
    stray_lines: list[str]


def source(path: Path, environment: Mapping[str, str], watched: Iterable[str] = ()) -> Sourced:
    """The environment as it stands after `source path`."""
    with reading(path), path.open("rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE or b"\0" in content:
        raise InputError(f"{path} is not a config: expected a shell file in UTF-8, of at most 1 MiB")
    if not content.strip():
        raise InputError(f"{path} is empty")
    watched = [name for name in watched if name in environment]
    command = ["bash", "--norc", "-c", _SCRIPT, str(path.absolute()), *watched]
    try:
        shell = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except FileNotFoundError:
        raise InputError(f"reading {path} needs bash, which is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{path} did not finish within {_SECONDS} seconds") from None
    complaints = [line for line in shell.stderr.decode(errors="replace").splitlines() if "setlocale" not in line]
    stray = [line for line in complaints if _is_harmless(line)]
    faults = [re.sub(r"^\S*(bash|environment): ", "", line) for line in complaints if line not in stray]
    if faults or shell.returncode or not shell.stdout:
        cause = faults[0] if faults else "it exits before its end"
        raise InputError(f"{path}: {cause} (a setting is written `export NAME=value`)")
    marked, _, everything = shell.stdout.partition(b"\0\0")
    assigned = {name for name, value in _variables(marked).items() if name in watched or environment.get(name) != value}
    return Sourced(_variables(everything), assigned, stray)


def _variables(listing: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0") if entry)
    return {name: value for name, _, value in pairs if name not in _SHELL_NAMES and name.isidentifier()}


def _is_harmless(complaint: str) -> bool:
    """A title or a ruler is. `LR = 3`, `LR: 3` and the "3" of `LR= 3` would each lose a setting."""
    prefix, _, text = complaint.partition("stray line: ")
    if prefix or not re.search(r"\w", text):
        return not prefix
    return " " in text and "=" not in text and not re.fullmatch(r"[A-Z][A-Z0-9_]+:? \S+", text)
