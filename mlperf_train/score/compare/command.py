"""The options and output of `mlperf-score compare`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict, astuple

from mlperf_train.errors import InputError
from mlperf_train.rules.samples import current_name
from mlperf_train.score.compare.speedup import CONFIDENCE, Comparison, compare, matching_pair
from mlperf_train.score.entries import BenchEntry
from mlperf_train.score.scoring.traits import trait_text
from mlperf_train.score.subcommand import RESULT_HELP, add_common_options, json_or_text, read_entries
from mlperf_train.score.text import figure


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=RESULT_HELP)
    parser.add_argument("b", metavar="B", help="the result to compare with A, in either form")
    parser.add_argument("--benchmark", metavar="NAME", help="the benchmark to compare, if A and B have several")
    add_common_options(parser)


def run(parser: ArgumentParser, arguments: Namespace) -> tuple[str, bool]:
    sides = [read_entries(name, arguments) for name in (arguments.a, arguments.b)]
    if arguments.benchmark:
        wanted = current_name(arguments.benchmark.lower(), None)
        sides = [[e for e in side if wanted in (e.current_name, e.benchmark.lower())] for side in sides]
        if not all(sides):
            raise InputError(f"{arguments.b if sides[0] else arguments.a} has no {arguments.benchmark} result")
    found = compare(*matching_pair(*sides))
    content = asdict(found)
    del content["a"]["traits"], content["b"]["traits"]
    for side in "ab":
        content[side].pop("bench", None)
    return json_or_text(arguments, content, _lines(found)), True


def _lines(found: Comparison) -> Iterator[str]:
    only_rates = isinstance(found.a, BenchEntry) or isinstance(found.b, BenchEntry)
    for side, entry in (("A", found.a), ("B", found.b)):
        yield f"{side}  {entry.name}"
        if only_rates:
            measured = entry.measured if isinstance(entry, BenchEntry) else "the rate of its runs"
            yield f"   {figure(entry.samples_per_second)} samples/s on {entry.hardware}: {measured}"
            continue
        figures = [f"{entry.minutes:.3f} min" + f" on {entry.hardware}" * bool(entry.accelerator or entry.accelerators)]
        figures += [f"{figure(entry.rate_with_evaluation)} samples/s on the clock"] * bool(entry.samples_per_second)
        figures += [f"{figure(entry.samples_to_converge)} samples"] * bool(entry.samples_to_converge)
        figures += [f"scaling factor {entry.scaling_factor:.4f}"] * (entry.scaling_factor != 1)
        yield f"   {', '.join(figures)}"
    interval = " ({:.0%} interval: {:.2f} to {:.2f})".format(CONFIDENCE, *found.interval) if found.interval else ""
    yield ""
    yield f"{found.benchmark}: B is {found.speedup:.2f}x as fast as A{interval}" + ", in throughput" * only_rates
    if found.interval and found.interval[0] <= 1 <= found.interval[1]:
        yield "  that is within the variation between runs"
    if found.throughput_ratio and found.convergence_ratio:
        training = found.training_throughput_ratio
        without_evaluation = f" ({training:.2f}x without evaluation)" if training else ""
        yield f"  throughput   {found.throughput_ratio:.2f}x{without_evaluation}"
        yield f"  convergence  {found.convergence_ratio:.2f}x"
    if found.interruption_ratio:
        yield f"  interruptions {found.interruption_ratio:.2f}x"
    if found.speedup_per_accelerator and found.a.accelerators != found.b.accelerators:
        each = found.throughput_ratio_per_accelerator
        yield f"  per accelerator: {found.speedup_per_accelerator:.2f}x" + (f", throughput {each:.2f}x" if each else "")
    if found.hyperparameters:
        yield "hyperparameters that differ, in A and B:"
    for name, a, b in map(astuple, found.hyperparameters):
        yield f"  {name[:100]}: {trait_text(name, a)} and {trait_text(name, b)}"
    yield from (f"warning: {warning}" for warning in found.warnings)
