"""The options and output of `mlperf-score pack`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from mlperf_train.score.pack.tree import Packed, pack
from mlperf_train.score.subcommand import add_common_options, json_or_text


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 the tree is written; 1 the runs cannot be submitted; 2 wrong usage."
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="logs; a set may span several folders")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new folder, or a tree")
    parser.add_argument("--system", type=Path, metavar="FILE", help="a complete or partial system description in JSON")
    parser.add_argument("--code", type=Path, metavar="DIR", help="the mlperf-train that ran, if it is not this one")
    parser.add_argument(
        "--rehearsal", action="store_true", help="pack mini or custom runs, in a tree marked as a trial"
    )
    add_common_options(parser, table=False)


def run(parser: ArgumentParser, arguments: Namespace) -> tuple[str, bool]:
    packed = pack(
        arguments.paths, arguments.output, arguments.system, arguments.code, arguments.ruleset, arguments.rehearsal
    )
    return json_or_text(arguments, asdict(packed), _lines(packed)), True


def _lines(packed: Packed) -> Iterator[str]:
    yield f"wrote {packed.path}" + ", a REHEARSAL that cannot be submitted" * packed.rehearsal
    for each in packed.sets:
        runs = f"{len(each['runs'])} runs" + f" of {len(each['runs'] + each['left_out'])}" * bool(each["left_out"])
        yield f"  {each['path']}: {each['minutes']:.3f} min, from {runs}"
        if each["selection"]:
            yield f"    {each['selection']}"
        if each["code"]:
            yield f"    code: {each['code']}"
    yield "copied: the known records and settings, without other output, paths, or the reasons of aborted runs"
    if packed.not_copied:
        yield f"  also left out: {', '.join(packed.not_copied)}"
    yield from (f"warning: {warning}" for warning in packed.warnings)
    yield "left for you:"
    yield from (f"  fill in {path}: {', '.join(fields)}" for path, fields in packed.to_fill.items())
    yield "  read systems/ before you publish it: its text is yours, and is copied as it is"
    for place in packed.to_add:
        yield f"  add the code and a README under {place}" if place.endswith("/") else f"  add {place}"
    yield from (f"  run {command}" for command in packed.commands)
