"""Compare our training throughput with the stock stack's, in one run.

On a CPU the contenders alternate, so that a busy machine slows them equally. A GPU's speed is steady and its memory
holds only one contender, so there each runs all its rounds in a row.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack, closing

import torch
from cases import CASES, Case
from contender import Contender

from mlperf_train.backends.cpu.backend import bf16_units


def measure(case: Case, contenders: list[Contender], together: bool, rounds: int, profile: bool) -> None:
    flops, turns, profiles = 0.0, {contender.name: [] for contender in contenders}, []
    for group in [contenders] if together else [[contender] for contender in contenders]:
        for contender in group:
            flops = contender.ask("warm_up") or flops
        for contender in group * rounds:
            turns[contender.name].append(contender.ask("time"))
        for contender in group:
            if profile and contender.name == "ours":
                profiles.append(f"\nOne step of {contender.name}\n{contender.ask('profile')}")
            contender.close()
    print(f"\n{case.description}; {rounds} turns")
    first = contenders[0].name
    for name, results in turns.items():
        rate = statistics.median(rate for rate, _ in results)
        line = f"  {name:<24} {rate:9.3f} samples/s {rate * flops / 1e12:8.3f} TFLOP/s {results[-1][1]:5.1f} GiB"
        ratios = [ours[0] / theirs[0] for ours, theirs in zip(turns[first], results, strict=True)]
        versus = f"  the first is {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line + (versus if name != first else ""))
    print(*profiles, sep="\n", end="\n" * bool(profiles), flush=True)


def compile_all(cases: list[Case], alone: bool) -> None:
    with ExitStack() as stack:
        names = [(case, name) for case in cases for name in ("ours", *(() if alone else case.peers))]
        names = [(case, name) for case, name in names if name != "stock bf16"]
        contenders = [stack.enter_context(closing(Contender(case, "cuda", name))) for case, name in names]
        for contender in contenders:
            contender.tell("compile")
        for contender in contenders:
            contender.answer()
            contender.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help="such as resnet or llama_lora (default: all for the device)")
    parser.add_argument("--device", choices=CASES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, help="timed rounds for each contender (default: 3 to 9, by case)")
    parser.add_argument("--profile", action="store_true", help="also print where our step spends its time")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument(
        "--compile-only", action="store_true", help="on a GPU, fill the compiler's cache for all at once"
    )
    arguments = parser.parse_args()
    device, cuda = arguments.device, arguments.device == "cuda"
    cases = [case for case in CASES[device] if case.benchmark in (arguments.benchmarks or [case.benchmark])]
    if arguments.compile_only:
        compile_all(cases, arguments.alone)
        return
    machine = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} threads, bf16 units: {bf16_units()}"
    print(f"{machine}, torch {torch.__version__}; medians, with the range of the ratios")
    with ExitStack() as stack:

        def start(case: Case) -> list[Contender]:
            names = "ours", *(() if arguments.alone else case.peers)
            return [stack.enter_context(closing(Contender(case, device, name))) for name in names]

        failures = []
        # A GPU's host has spare cores, so there all contenders start importing at once.
        for case, contenders in zip(cases, list(map(start, cases)) if cuda else map(start, cases), strict=True):
            try:
                measure(case, contenders, not cuda, arguments.rounds or case.rounds, arguments.profile)
            except SystemExit as failure:  # The other cases can still run.
                failures.append(str(failure))
                for contender in contenders:
                    contender.close()
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
