"""`mlperf-score`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from mlperf_train import __version__
from mlperf_train.errors import InputError, note
from mlperf_train.score.output import as_json, as_text
from mlperf_train.score.sets import score_paths


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mlperf-score",
        usage="mlperf-score [check] [--json] PATH...",
        description="Print each run's time from run_start to run_stop, and the olympic score of each result set. "
        "`check` also fails when any one run breaks a common rule.",
        epilog="Exit status: 0 all is well; 1 no valid score, or a rule broken; 2 wrong usage or nothing readable.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a log, or a folder to search for result_*.txt")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--version", action="version", version=__version__)
    arguments = parser.parse_intermixed_args(argv)
    checking = arguments.paths[0] == "check"
    paths = [Path(path) for path in arguments.paths[checking:]]
    if not paths:
        parser.error("check needs a PATH")
    try:
        sets = score_paths(paths)
    except InputError as error:
        note(f"mlperf-score: {error}")
        return 2
    passed = all(result.valid for result in sets)
    if checking:
        passed = passed and all(run.compliant for result in sets for run in result.runs)
    print(as_json(sets) if arguments.json else as_text(sets))
    if checking and not arguments.json:
        print(f"\ncommon rules: {'passed' if passed else 'FAILED'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
