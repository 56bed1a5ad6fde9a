"""The options of `mlperf-score report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mlperf_train.host.writing import write_file
from mlperf_train.score.published.table import all_entries, read_table
from mlperf_train.score.subcommand import add_common_options, check_replaceable, json_or_text


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 the page is written, whatever it shows; 2 wrong usage or nothing readable."
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="logs")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the HTML file to write")
    add_common_options(parser)


def run(parser: ArgumentParser, arguments: Namespace) -> tuple[str, bool]:
    from mlperf_train.score.report import page  # Matplotlib takes a second to load, and --help does not need it.

    check_replaceable(arguments.output, page.SIGNATURE)
    sections = page.read_sections(arguments.paths, arguments.ruleset, all_entries(read_table(arguments.table)))
    write_file(arguments.output, page.render(sections, arguments.skipped))
    written = {"path": str(arguments.output), "sets": len(sections)}
    return json_or_text(arguments, written, [f"wrote {arguments.output}, with {len(sections)} set(s)"]), True
