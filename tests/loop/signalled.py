"""Programs that get a signal during a run. Each runs in a child of this process, and its exit code is printed."""

import asyncio
import ctypes
import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

from tests.support.own_loops import new_log


def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def terminated(folder, number=signal.SIGTERM):
    with new_log(folder) as log:
        log.start()
        send(number)
        time.sleep(20)


def hung_up(folder):
    terminated(folder, signal.SIGHUP)


def interrupted(folder):
    terminated(folder, signal.SIGINT)


def before_the_clock(folder):
    with new_log(folder):
        send()


def stuck_in_c(folder):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    with new_log(folder) as log:
        log.start()
        threading.Timer(0.2, send).start()
        libc.pthread_mutex_lock(mutex)


def after_the_run(folder):
    with new_log(folder) as log:
        log.start()
        log.evaluated(1, samples=1)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1
    send()


def handler_that_exits(folder):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    terminated(folder)


def handler_that_chains_and_goes_on(folder):
    with new_log(folder) as log:
        found = signal.signal(signal.SIGTERM, own := lambda *details: found(*details))
        log.start()
        send()
        assert log.evaluated(1, samples=1) and not log.reached
    assert signal.getsignal(signal.SIGTERM) is own


def handler_for_one_signal(folder):
    signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with new_log(folder) as log:
        log.start()
        send()
        assert log.trained(1, samples=1)


def ignored(folder):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with new_log(folder) as log:
        log.start()
        send(signal.SIGHUP)
        log.evaluated(1, samples=1)


def handler_in_c(folder):
    faulthandler.register(signal.SIGTERM)
    with new_log(folder) as log:
        log.start()
        send()
        log.evaluated(1, samples=1)


def within_asyncio(folder):
    async def main():
        heard = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.put_nowait, None)
        with new_log(folder) as log:
            log.start()
            send(signal.SIGUSR1)
            await heard.get()
            log.evaluated(1, samples=1)
        send(signal.SIGUSR1)
        await heard.get()

    asyncio.run(main())


def around_asyncio(folder):
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)  # This takes the wakeup descriptor.
        send()
        await asyncio.sleep(20)

    with new_log(folder):
        asyncio.run(main())


def with_children(folder):
    with new_log(folder) as log:
        log.start()
        for _ in range(20):  # The signal races with the child's start.
            if not (child := os.fork()):
                time.sleep(20)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map_async(time.sleep, [20, 20])
        if not (child := os.fork()):
            log.evaluated(1, samples=1)  # The error leaves the `with` block in the child.
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        assert not log.evaluated(0, samples=2)
        log.evaluated(1, samples=3)


def nested(folder):
    with new_log(folder.with_name("outer")):
        terminated(folder)


def exit_code(program, folder):
    process = multiprocessing.get_context("fork").Process(target=program, args=[folder])
    process.start()
    process.join(15)
    code = process.exitcode
    process.kill()
    return code


if __name__ == "__main__":
    print(json.dumps({name: exit_code(globals()[name], Path(name)) for name in sys.argv[1:]}))
