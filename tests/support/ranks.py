"""Real ranks of `mlperf-train run`, forked from a server that has done the slow imports once."""

import atexit
import gc
import multiprocessing
import os
import sys
from functools import cache
from importlib import import_module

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


def run_ranks(count, name, settings, folder, *arguments, **options):
    settings = settings | {"LOGDIR": folder / "logs"}
    return fork_ranks(count, ["run", name, *flags(settings), *arguments], folder, **options)


def fork_ranks(count, arguments, folder, before=None, imports=()):
    """`before` is called in each rank first. `imports` are slow modules, which load once for all calls."""
    if not imports:
        return _fork(_CONTEXT, dict(os.environ), count, arguments, folder, before)
    (server := _server(imports)).send((dict(os.environ), count, arguments, folder, before))
    return server.recv()


@cache
def _server(imports):
    ours, theirs = multiprocessing.Pipe()
    _CONTEXT.Process(target=_serve, args=(theirs, imports)).start()
    theirs.close()
    atexit.register(ours.send, None)
    return ours


def _serve(connection, imports):
    os.environ["DS_ACCELERATOR"] = "cpu"
    for module in imports:
        import_module(module)
    gc.freeze()
    while request := connection.recv():
        connection.send(_fork(multiprocessing.get_context("fork"), *request))


def _fork(context, environment, count, arguments, folder, before):
    folder.mkdir(parents=True)
    shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), RENDEZVOUS_VARIABLE: f"file://{folder}/store"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = {"MLPERF_TRAIN_LATER_TRIAL": "1"} | environment  # The ranks then do not time their network.
    places = [{**environment, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    processes = [context.Process(target=_rank, args=(arguments, place, folder, before)) for place in places]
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
