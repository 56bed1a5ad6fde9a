"""Read a config file as bash does, since configs compute values and source each other."""

import codecs
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

_LARGEST_FILE = 1 << 20
_SECONDS = 30
_SHELL_NAMES = r"_|_mlperf_train\w*|PWD|OLDPWD|SHLVL|SHELLOPTS|BASHOPTS|BASH_(?!ENV)\w+|FUNCNAME|PIPESTATUS|IFS|REPLY"
_RESET = Path(__file__).parents[1] / "configs" / "mlperf_train_reset.sh"

# The config may change options, traps, IFS, PATH and any descriptor, so this script reports through builtins and its
# own files. It is a single line, so that bash has parsed it before `set -v` or an alias can affect it.
_SCRIPT = r"""
command_not_found_handle() { builtin echo "stray line: $*" >&2; return 127; };
_mlperf_train_saw() { [[ -z $1 || $1 == "${_mlperf_train_last-}" ]] || { _mlperf_train_last=$1;
builtin printf '%s\0' "$PWD" "$1" >>"$_mlperf_train_out/files"; }; };
compgen -v >"$_mlperf_train_out/before";
set -T; trap '_mlperf_train_saw "${BASH_SOURCE[0]-}" "$_"' DEBUG;
source "$_mlperf_train_config";
builtin set +aeuvx; builtin trap - DEBUG ERR RETURN; IFS=$'\n';
builtin compgen -e >"$_mlperf_train_out/exported"; builtin compgen -A arrayvar >"$_mlperf_train_out/arrays";
for _mlperf_train_name in $(builtin compgen -v); do
builtin printf '%s\0' "$_mlperf_train_name" "${!_mlperf_train_name}"; done >"$_mlperf_train_out/variables"
""".replace("\n", " ")

# bash cannot read files with a BOM or CR, so this `source` removes them and evals the rest. A local array replaces
# BASH_SOURCE, which does not follow an eval, and `declare` gets -g, since it would be local in a function.
_NORMALIZING_SOURCE = r"""
source() { local _outer=(${_file[@]+"${_file[@]}"}) _text; local _file=("$1" ${_outer[@]+"${_outer[@]}"});
_mlperf_train_saw "$1"; _text=$(<"$1") || exit; shift; _text=${_text#$'\xef\xbb\xbf'};
_text=${_text//$'\r\n'/$'\n'}; _text=${_text//$'\r'/$'\n'};
_text=$(LC_ALL=C sed -E 's/(^|[;&])([[:space:]]*)(declare|typeset) /\1\2declare -g /g' <<<"$_text");
_text=${_text//'$BASH_SOURCE'/'$_file'}; eval "${_text//'{BASH_SOURCE'/'{_file'}"; };
.() { source "$@"; };
""".replace("\n", " ")


@dataclass(frozen=True)
class Sourced:
    variables: dict[str, str]  # The environment afterwards, and what the file sets without `export`.
    assigned: set[str] = field(default_factory=set)
    unexported: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)  # The names from which the file computes others.
    stray_lines: list[str] = field(default_factory=list)
    folder: Path | None = None  # The working directory afterwards, if the file changed it.


@dataclass(frozen=True)
class _Report:
    """The state of bash after the file. `variables` is empty if bash exited early."""

    variables: dict[str, str]
    before: set[str]
    exported: set[str]
    arrays: set[str]
    contents: list[bytes]  # The content of each file that ran.
    messages: list[str]


def source(path: Path, environment: Mapping[str, str], settings: Iterable[str] = ()) -> Sourced:
    """Return the variables after `source path`. Raise if a line fails, or silently leaves one of `settings` unset."""
    refuse_lfs_pointer(path)
    content = _content(path)
    if len(content) > _LARGEST_FILE or b"\0" in content:
        raise InputError(f"{path} is not a config: expected a shell file in UTF-8, of at most 1 MiB")
    if not content.strip():
        raise InputError(f"{path} is empty")
    report = _run(path, environment, normalize=_has_bom_or_cr(content))
    if not _has_bom_or_cr(content) and any(map(_has_bom_or_cr, report.contents)):
        report = _run(path, environment, normalize=True)
    code = re.sub(r"(?m)(^|\s)#.*", "", os.fsdecode(b"\n".join(report.contents)).replace("\r", "\n"))
    stray = [line for line in report.messages if _is_harmless(line)]
    errors = [line for line in report.messages if line not in stray] + _lost_settings(report, code, set(settings))
    if errors or not report.variables:
        cause = errors[0] if errors else "it exits before its end"
        hint = "" if cause.endswith("No such file or directory") else " (a setting is written `export NAME=value`)"
        raise InputError(f"{path}: {cause}{hint}")
    own = {name for name in report.variables if name in report.exported or name not in report.before - {*environment}}
    variables = {name: report.variables[name] for name in own - report.arrays if not re.fullmatch(_SHELL_NAMES, name)}
    written = set(re.findall(r"(?<![\w{$-])(\w+)\+?=", code))
    assigned = {name for name, value in variables.items() if name in written or environment.get(name) != value}
    folder = Path(report.variables.get("PWD", ""))
    moved = folder.resolve() != Path.cwd()
    return Sourced(variables, assigned, assigned - report.exported, _used(code), stray, folder if moved else None)


def _content(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(_LARGEST_FILE + 1)


def _has_bom_or_cr(content: bytes) -> bool:
    return content.startswith(codecs.BOM_UTF8) or b"\r" in content


def _run(path: Path, environment: Mapping[str, str], normalize: bool) -> _Report:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "stderr").open("wb") as stderr:
        script = f"_mlperf_train_out={shlex.quote(scratch)} _mlperf_train_config={shlex.quote(str(path.absolute()))};"
        if "MLPERF_TRAIN_SOURCED" in environment:  # A child does not inherit the functions of the user's shell.
            script += f"source {shlex.quote(str(_RESET))};"
        command = ["bash", "--norc", "-c", script + _NORMALIZING_SOURCE * normalize + _SCRIPT, "bash"]
        quiet = subprocess.DEVNULL
        try:
            subprocess.run(command, env=environment, stdin=quiet, stdout=quiet, stderr=stderr, timeout=_SECONDS)
        except FileNotFoundError:
            raise InputError(f"reading {path} needs bash, which is not on PATH") from None
        except subprocess.TimeoutExpired:
            raise InputError(f"{path} did not finish within {_SECONDS} seconds") from None
        written = {file.name: os.fsdecode(file.read_bytes()) for file in Path(scratch).iterdir()}
    files = {str(path.absolute()): path}
    for folder, name in _pairs(written.get("files", "")):
        files.setdefault(name, Path(folder, name))
    before, exported, arrays = (set(written.get(part, "").split()) for part in ("before", "exported", "arrays"))
    contents = [_content(file) for file in files.values() if file.name != _RESET.name and os.path.isfile(file)]  # noqa: PTH113
    messages = _bash_messages(written["stderr"], files)
    return _Report(dict(_pairs(written.get("variables", ""))), before, exported, arrays, contents, messages)


def _pairs(listing: str) -> list[tuple[str, str]]:
    fields = listing.split("\0")
    return list(zip(fields[::2], fields[1::2], strict=False))


def _bash_messages(stderr: str, files: Iterable[str]) -> list[str]:
    """Return bash's own error messages, without traces or anything that the file or its programs print."""
    prefixes = "|".join(map(re.escape, ["bash", "environment", *files]))
    lines = [line for line in stderr.splitlines() if "setlocale" not in line]
    pattern = rf"(stray line: .*)|(?:{prefixes}): (?:[^:]*: )?\S+ \d+: .*"
    return [re.sub(r"^(bash|environment): .*?\d+: ", "", line) for line in lines if re.fullmatch(pattern, line)]


def _is_harmless(message: str) -> bool:
    """Accept a title, a ruler or a missing program, but not `LR = 3`, `LR: 3` or `LR= 3`, which lose a setting."""
    prefix, _, text = message.partition("stray line: ")
    if prefix:
        return bool(re.search(r"(^|\d: )(\[|test|ulimit|umask): ", message))
    if not re.search(r"\w", text):
        return True
    return " " in text and not re.fullmatch(r"(\S+ ?)?\w*=.*|(setenv )?[A-Z][A-Z0-9_]+:? \S+|\w+:? [\d.e-]+", text)


def _lost_settings(report: _Report, code: str, settings: set[str]) -> list[str]:
    """Describe the lines that bash accepts although they leave a setting at its default."""
    computed = settings.intersection(re.findall(r"""\b(\w+)="?(?:\$\(|`)""", code))
    computed.discard("DGXSYSTEM")  # It is only a label, and one published config computes it as empty.
    return [
        *(f"{name} is an array" for name in sorted(settings & report.arrays)),
        *(f"the command for {name} gives no value" for name in sorted(computed) if report.variables.get(name) == ""),
        *(f"`set {name}=` sets nothing in bash" for name in re.findall(r"(?m)^\s*set (\w+) ?=", code)),
    ]


def _used(code: str) -> set[str]:
    """Return the variables that `code` reads. `A=${A:-1}` does not count as a use of A."""
    code = re.sub(r"""\b(\w+)="?\$\{?\1\b|:\s+"?\$\{\w+:?=""", "", code)
    arithmetic = " ".join(re.findall(r"\(\((.*)\)\)", code))
    return {*re.findall(r"\$\{?[#!]?(\w+)", code), *re.findall(r"\w+", arithmetic)}
