"""The options, inputs and output that the subcommands share."""

import json
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import accelerator_model
from mlperf_train.host.writing import writing
from mlperf_train.rules.rulesets import parse_version
from mlperf_train.score.entries import Entry, entry_of, entry_of_bench
from mlperf_train.score.inputs.bench import read_bench
from mlperf_train.score.published.table import all_entries, named, read_table
from mlperf_train.score.sets import score
from mlperf_train.score.text import one_line

RESULT_HELP = "logs, a file from `bench --json`, or ROUND/SUBMITTER/SYSTEM/BENCHMARK from `mlperf-score published`"
_HEAD_BYTES = 500


def add_common_options(parser: ArgumentParser, ruleset: bool = True, table: bool = True) -> None:
    if ruleset:
        parser.add_argument("--ruleset", type=parse_version, metavar="VERSION", help="such as 5.1 (default: inferred)")
    if table:
        parser.add_argument("--table", type=Path, metavar="FILE", help="more rounds, from `published --rebuild`")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_hardware_options(parser: ArgumentParser, round_help: str, default: str = "") -> None:
    parser.add_argument("--round", type=_round, help=round_help)
    parser.add_argument("--accelerator", type=accelerator_model, metavar="NAME", help=f"such as B200{default}")
    parser.add_argument("--accelerators", type=_count, metavar="N", help=f"the number of accelerators{default}")


def read_entries(name: str, arguments: Namespace) -> list[Entry]:
    """Read the logs or `bench`'s result at the path `name`. Without such a path, look it up in the published table."""
    if bench := read_bench(Path(name)):
        return [entry_of_bench(bench)]
    if os.path.lexists(name):
        return list(map(entry_of, score(name, ruleset=arguments.ruleset)))
    return named(all_entries(read_table(arguments.table)), name)


def json_or_text(arguments: Namespace, content: dict[str, Any], lines: Iterable[str]) -> str:
    content = content | {"skipped": [each.fields() for each in arguments.skipped]}
    return json.dumps(content, indent=2) if arguments.json else "\n".join(map(one_line, lines))


def check_replaceable(path: Path, signature: str) -> None:
    """Raise unless `path` is missing, empty or an earlier output, which has `signature` near its start."""
    if os.path.lexists(path):
        with writing(path):
            if not path.is_file():
                raise InputError(f"{path} exists, and is not a file")
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
        if head and signature.encode() not in head:
            raise InputError(f"{path} exists, and this command did not write it; choose another name")


def _round(text: str) -> str:
    if match := re.fullmatch(r"v?(\d+\.\d+)(\.0)?", text.strip().lower()):
        return f"v{match[1]}"
    raise ArgumentTypeError(f"{text} is not a round, such as v5.0")


def _count(text: str) -> int:
    if re.fullmatch(r"[1-9][0-9]{0,6}", text):
        return int(text)
    raise ArgumentTypeError(f"{text} is not a whole number from 1 to 9999999")
