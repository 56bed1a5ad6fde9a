"""The entry point of `mlperf-score`: score and check logs, or run a subcommand."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from mlperf_train import __version__
from mlperf_train.errors import InputError, NoAnswer, note
from mlperf_train.host.signals import Stopped, raising_stopped
from mlperf_train.score.formats import FORMATS
from mlperf_train.score.inputs.skipped import Skipped, collected, skipped_lines
from mlperf_train.score.sets import check, score
from mlperf_train.score.text import as_text, one_line

_COMMANDS = {
    "compare": "show how much faster B is than A, and why",
    "accept": "test whether a system is as fast as similar published ones",
    "published": "list MLCommons' published results",
    "report": "write an HTML report",
    "pack": "write a submission tree, or add to one",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    gc.freeze()  # Otherwise Python searches all modules for cycles at its exit.
    gc.set_threshold(1_000_000)  # Records form no reference cycles, so frequent collections waste time.
    try:
        with collected() as skipped:
            try:
                text, succeeded = _run(list(sys.argv[1:] if argv is None else argv), skipped)
            finally:
                for line in skipped_lines(skipped):
                    note(f"mlperf-score: warning: {one_line(line)}")
    except (InputError, NoAnswer) as error:
        note(f"mlperf-score: {one_line(str(error))}")
        return 2 if isinstance(error, InputError) else 1
    except Stopped as stop:
        return stop.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 2 if not _print(text) else 0 if succeeded else 1


def _run(argv: list[str], skipped: list[Skipped]) -> tuple[str, bool]:
    """Return the text to print, and whether the exit status is 0."""
    option_values = {at + 1 for at, word in enumerate(argv) if word in ("--ruleset", "--format", "--target")}
    positionals = [at for at, word in enumerate(argv) if not word.startswith("-") and at not in option_values]
    if not positionals or (name := argv[positionals[0]]) not in _COMMANDS:
        return _score(argv, skipped)
    if len(positionals) == 1 and Path(name).is_dir() and not {"-h", "--help"} & set(argv):
        note(f"mlperf-score: {name} is a folder here, so it is scored")
        return _score(argv, skipped)
    # Each command's module defines add_options and run. It is imported late so that plain scoring starts sooner.
    command = import_module(f"mlperf_train.score.{name}.command")
    purpose = _COMMANDS[name]
    parser = argparse.ArgumentParser(prog=f"mlperf-score {name}", description=purpose[0].upper() + purpose[1:])
    command.add_options(parser)
    del argv[positionals[0]]
    with raising_stopped():  # A signal becomes an exception, so that partial output is removed.
        return command.run(parser, parser.parse_intermixed_args(argv, argparse.Namespace(skipped=skipped)))


def _score(argv: list[str], skipped: list[Skipped]) -> tuple[str, bool]:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    checking = arguments.paths[0] == "check"
    paths = arguments.paths[checking:]
    if not paths:
        parser.error("check needs a PATH")
    if arguments.strict and not checking:
        parser.error("--strict needs the check command: mlperf-score check --strict PATH")
    if arguments.target and checking:
        parser.error("--target cannot be combined with check, since the rules hold only for a run's own target")
    if arguments.breakdown and arguments.format not in ("text", "json"):
        parser.error("--breakdown applies only to the text format; JSON always includes it")
    if not os.path.lexists(paths[0]) and (close := get_close_matches(paths[0], [*_COMMANDS, "check"], 1, 0.8)):
        raise InputError(f"{paths[0]} does not exist; did you mean the command {close[0]}?")
    if arguments.target:
        from mlperf_train.score.targets import parse_target  # Plain scoring needs none of it.

        sets = score(*paths, ruleset=arguments.ruleset, target=parse_target(arguments.target))
    else:
        sets = check(*paths, ruleset=arguments.ruleset, strict=arguments.strict)
    succeeded = all(result.passed if checking else result.valid for result in sets)
    if arguments.format == "table":
        from mlperf_train.score.suite import as_table

        return as_table(sets, checking), succeeded
    if arguments.format == "text":
        return as_text(sets, checking, arguments.breakdown), succeeded
    return FORMATS[arguments.format](sets, checking, skipped), succeeded


def _parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:<11}{purpose}" for name, purpose in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="mlperf-score",
        usage="mlperf-score [check [--strict]] [OPTION...] PATH...\n       mlperf-score COMMAND ...",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="Score every set of MLPerf logs under the paths. `check` also fails on any broken rule:\n"
        "those of MLCommons' rule files, convergence points, seeds, system files and packed code.\n\n"
        f"commands, each with its own --help:\n{commands}",
        epilog="Exit status: 0 success; 1 no valid score, or a rule broken;\n2 wrong usage or nothing readable.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a log, a folder, or a tar or zip archive")
    parser.add_argument("--ruleset", metavar="VERSION", help="such as 5.1 (default: from the logs, path or date)")
    parser.add_argument("--strict", action="store_true", help="add the written rules that the official checker skips")
    parser.add_argument("--breakdown", action="store_true", help="add each run's times, samples and throughput")
    other = "time the runs to another quality, which is not official; NAME is a benchmark or a metric"
    parser.add_argument("--target", action="append", metavar="[NAME=]VALUE", help=other)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--format", type=str.lower, choices=FORMATS, default="text", help="default: text")
    output.add_argument("--json", action="store_const", const="json", dest="format", help="short for --format json")
    output.add_argument("--table", action="store_const", const="table", dest="format", help="only a row for each set")
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def _print(text: str) -> bool:
    """Return False if the output could not be written. A pipe that its reader closed, as `head` does, is no error."""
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
