"""Training throughput beside the stock stack, in one run.

Each contender lives in a process of its own, so that none gains from another's settings. They take turns, so that a
busy machine slows all alike.
"""

import argparse
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock

import torch
from cases import CASES, Case

WARM_UP_STEPS = {"cpu": 1, "cuda": 4}
SECONDS_A_TURN = {"cpu": 3, "cuda": 2}


def serve(pipe: Connection, turn: Lock, case: Case, device: str, contender: str) -> None:
    torch.manual_seed(0)
    if contender == "ours":
        import ours

        step = ours.build_step(case, device)
    else:
        import stock

        step = stock.build_step(case, device, contender)

    def seconds_a_step(steps: int) -> float:
        if device == "cuda":
            step().item()  # Takes back the memory that was given up after the last turn.
        began = time.perf_counter()
        losses = [step() for _ in range(steps)]
        if not math.isfinite(losses[-1].item()):  # Also waits for the device.
            raise SystemExit(f"{contender} diverged, so its timing would mean nothing")
        elapsed = time.perf_counter() - began
        if device == "cuda":
            torch.cuda.empty_cache()  # The contenders' activations do not fit on one card together.
        return elapsed / steps

    with turn:
        seconds = seconds_a_step(WARM_UP_STEPS[device])
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    pipe.send(None)
    for order in _orders(pipe):
        if order == "profile":
            with torch.profiler.profile() as profile:
                seconds_a_step(3 if device == "cuda" else 1)
            column = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
            pipe.send(profile.key_averages().table(sort_by=column, row_limit=40, max_name_column_width=90))
        else:
            seconds = seconds_a_step(math.ceil(SECONDS_A_TURN[device] / seconds))
            pipe.send((case.batch / seconds, peak_gib(device)))


def _orders(pipe: Connection) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def peak_gib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def measure(case: Case, device: str, rounds: int, profile: bool, alone: bool) -> None:
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    turn = context.Lock()
    for contender in ("ours", *(() if alone else case.peers)):
        pipes[contender], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, turn, case, device, contender)))
        processes[-1].start()
        theirs.close()

    def ask(contender: str, order: str) -> object:
        pipes[contender].send(order)
        return pipes[contender].recv()

    try:
        for pipe in pipes.values():
            pipe.recv()
        results = [{contender: ask(contender, "time") for contender in pipes} for _ in range(rounds)]
        print(f"\n{case.description}; {rounds} turns")
        for contender in pipes:
            rates = [result[contender][0] for result in results]
            ratios = [result["ours"][0] / result[contender][0] for result in results]
            versus = f"  ours is {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            line = f"  {contender:<20} {statistics.median(rates):9.3f} samples/s  {results[-1][contender][1]:5.1f} GiB"
            print(line + (versus if contender != "ours" else ""), flush=True)
        if profile:
            print(ask("ours", "profile"), flush=True)
    except EOFError:
        raise SystemExit(
            f"a contender for {case.description} died; without a traceback above, it ran out of memory"
        ) from None
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help="resnet, bert or llama_lora (default: all)")
    parser.add_argument("--device", choices=CASES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, help="turns for each contender (default: 5 to 15, by case)")
    parser.add_argument("--profile", action="store_true", help="also print where our step spends its time")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    arguments = parser.parse_args()
    cuda = arguments.device == "cuda"
    machine = f"{torch.cuda.get_device_name()}, bf16" if cuda else f"{torch.get_num_threads()} CPU threads, fp32"
    print(f"{machine}, torch {torch.__version__}; medians, with the range of the ratios")
    for case in CASES[arguments.device]:
        if case.benchmark in (arguments.benchmarks or [case.benchmark]):
            measure(case, arguments.device, arguments.rounds or case.rounds, arguments.profile, arguments.alone)


if __name__ == "__main__":
    main()
