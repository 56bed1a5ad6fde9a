"""The options of `mlperf-score report`."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from mlperf_train.host.writing import write_file
from mlperf_train.score.inputs.discovery import find_folders
from mlperf_train.score.published.table import all_entries, read_table
from mlperf_train.score.report.inputs import short_name, take_benches, take_qualifications
from mlperf_train.score.sets import groups_in
from mlperf_train.score.subcommand import add_common_options, check_replaceable, json_or_text


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 the page is written, whatever it shows; 2 wrong usage or nothing readable."
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="logs, folders of `mlperf-train qualify`, or the JSON of `bench`",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the HTML file to write")
    add_common_options(parser)


def run(parser: ArgumentParser, arguments: Namespace) -> tuple[str, bool]:
    from mlperf_train.score.report import page  # Matplotlib takes a second to load, and --help does not need it.

    check_replaceable(arguments.output, page.SIGNATURE)
    table, paths = all_entries(read_table(arguments.table)), arguments.paths
    folders = find_folders(paths)
    qualifications = [(short_name(path, paths), result) for path, result in take_qualifications(folders).items()]
    benches = [replace(bench, path=short_name(Path(bench.path), paths)) for bench in take_benches(folders)]
    groups = groups_in(folders, paths, required=not (qualifications or benches))
    sections = page.read_sections(groups, paths, arguments.ruleset, table)
    write_file(arguments.output, page.render(sections, arguments.skipped, qualifications, benches))
    written = {"path": str(arguments.output), "sets": len(sections), "qualifications": len(qualifications)}
    written |= {"bench_results": len(benches)}
    counts = (sections, "set"), (qualifications, "qualification"), (benches, "bench result")
    contents = ", ".join(f"{len(parts)} {noun}(s)" for parts, noun in counts if parts)
    return json_or_text(arguments, written, [f"wrote {arguments.output}, with {contents}"]), True
