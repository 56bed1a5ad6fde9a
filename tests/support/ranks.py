"""Real ranks of `mlperf-train run`, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import sys

from mlperf_train.parallel.placement import RENDEZVOUS_VARIABLE
from tests.support.helpers import Result, flags

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _rank(arguments, environment, folder, before):
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    if before:
        before()
    from mlperf_train.cli import main

    sys.exit(main(arguments))


def run_ranks(count, name, settings, folder, *arguments, before=None):
    return fork_ranks(count, ["run", name, *flags(settings | {"LOGDIR": folder / "logs"}), *arguments], folder, before)


def fork_ranks(count, arguments, folder, before=None):
    """`before` is called in each rank first."""
    folder.mkdir(parents=True)
    shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), RENDEZVOUS_VARIABLE: f"file://{folder}/store"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    places = [{**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    processes = [_CONTEXT.Process(target=_rank, args=(arguments, place, folder, before)) for place in places]
    for process in processes:
        process.start()
    try:
        processes[0].join(240)
        for process in processes[1:]:
            process.join(30)
    finally:
        for process in processes:
            process.kill()
    return Result(processes[0].exitcode, (folder / "out").read_text(), (folder / "err").read_text(), folder / "logs")
