"""`mlperf-score`."""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

from mlperf_train import __version__
from mlperf_train.errors import InputError, note
from mlperf_train.score.formats import FORMATS
from mlperf_train.score.sets import check
from mlperf_train.score.text import one_line

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    checking = arguments.paths[0] == "check"
    paths = arguments.paths[checking:]
    if not paths:
        parser.error("check needs a PATH")
    if arguments.strict and not checking:
        parser.error("--strict goes with check: mlperf-score check --strict PATH")
    gc.set_threshold(100_000)  # Records form no cycles, so searching them for some is wasted time.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"mlperf-score: warning: {one_line(str(message))}")
            sets = check(*paths, ruleset=arguments.ruleset, strict=arguments.strict)
    except InputError as error:
        note(f"mlperf-score: {one_line(str(error))}")
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    if not _print(FORMATS[arguments.format](sets, checking)):
        return 2
    return 0 if all(result.passed if checking else result.valid for result in sets) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlperf-score",
        usage="mlperf-score [check [--strict]] [--ruleset VERSION] [--json | --format FORMAT] PATH...",
        description="Score every set of MLPerf logs under the paths. `check` also fails on any broken rule: those of "
        "MLCommons' rule files, convergence points, seeds and system files. Nothing is written.",
        epilog="Exit status: 0 all is well; 1 no valid score, or a rule broken; 2 wrong usage or nothing readable.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a log, a folder, or a tar or zip archive")
    parser.add_argument("--ruleset", metavar="VERSION", help="such as 5.1; by default from the logs, path or date")
    parser.add_argument("--strict", action="store_true", help="add the written rules that the official checker skips")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--format", type=str.lower, choices=FORMATS, default="text", help="default: text")
    output.add_argument("--json", action="store_const", const="json", dest="format", help="short for --format json")
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def _print(text: str) -> bool:
    """False if the result was lost. A reader that has seen enough, as `head` has, loses nothing."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at its exit.
        if not isinstance(error, BrokenPipeError):
            note(f"mlperf-score: cannot write the result: {error.strerror}")
            return False
    return True


if __name__ == "__main__":
    sys.exit(main())
