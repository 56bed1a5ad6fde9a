"""The options of `mlperf-score published`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from mlperf_train.score.published import listing
from mlperf_train.score.published.rebuild import rebuild_table
from mlperf_train.score.published.table import FORMAT, read_table
from mlperf_train.score.subcommand import add_common_options, add_hardware_options, check_replaceable
from mlperf_train.score.text import one_line


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="parts of an entry's name")
    parser.add_argument("--benchmark", type=str.lower, metavar="NAME", help="the last part of an entry's name")
    parser.add_argument("--submitter", metavar="NAME", help="such as NVIDIA")
    parser.add_argument("--division", type=str.lower, choices=("closed", "open"), help="default: both")
    add_hardware_options(parser, "such as v5.0")
    parser.add_argument("--format", type=str.lower, choices=("text", "json", "csv"), help="default: text")
    parser.add_argument("--rebuild", nargs="+", type=Path, metavar="CLONE", help="make a table from these repositories")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where --rebuild writes the table")
    add_common_options(parser, ruleset=False)


def run(parser: ArgumentParser, arguments: Namespace) -> tuple[str, bool]:
    if bool(arguments.rebuild) != bool(arguments.output):
        parser.error("--rebuild and -o must be used together")
    if arguments.json and arguments.format not in (None, "json"):
        parser.error(f"--json cannot be combined with --format {arguments.format}")
    wanted = listing.Filter(**{field.name: getattr(arguments, field.name) for field in fields(listing.Filter)})
    if arguments.rebuild:
        if any(vars(wanted).values()):
            parser.error("--rebuild processes whole rounds, so it cannot be combined with a filter")
        check_replaceable(arguments.output, FORMAT)
    table = rebuild_table(arguments.rebuild, arguments.output) if arguments.rebuild else read_table(arguments.table)
    rounds = listing.chosen_rounds(table, wanted)
    found = any(each.entries for each in rounds)
    if arguments.json or arguments.format in ("json", "csv"):
        return (listing.as_csv if arguments.format == "csv" else listing.as_json)(rounds), found
    lines = listing.summary(rounds) if arguments.rebuild else listing.as_lines(rounds)
    return "\n".join(map(one_line, lines if found else listing.why_none(table, wanted))), found
