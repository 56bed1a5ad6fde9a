"""React to Ctrl-C, SIGTERM and SIGHUP from a thread, and leave what they do to the process unchanged.

Python's own handlers cannot run while the main thread is in a C call, such as a collective that waits for a dead rank.
But each signal's number is written to the wakeup descriptor at once, and a thread can read it there.
"""

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from mlperf_train.host.signals import STOP_SIGNALS, Stopped

# Unlike the signal module, these see handlers that C code has installed, and work in any thread.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
_FATAL = 0x80  # This is added to a signal's number if its default action is due.
_reactions: list[Callable[[Stopped], None]] = []
_forking = threading.local()


class _Watch:
    """A process has one wakeup descriptor, so all reactions share one watch."""

    current: "_Watch | None" = None

    def __init__(self) -> None:
        self.users, self._lock = 0, threading.RLock()
        self._receiver, self._sender = socket.socketpair()
        self._sender.setblocking(False)
        self._previous = signal.set_wakeup_fd(self._sender.fileno())
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()
        _Watch.current = self
        for number in STOP_SIGNALS:
            if not _get_action(number):  # The default action would end the process before any reaction.
                signal.signal(number, _in_place_of_default)

    def end_process(self, number: int) -> None:
        self._sender.send(bytes([number | _FATAL]))

    def hear(self) -> None:
        """React to every signal that has arrived."""
        with self._lock:
            try:
                numbers = self._receiver.recv(4096, socket.MSG_DONTWAIT)
            except OSError:  # There is none, or another thread has closed the watch.
                return
            if self._previous != -1:  # asyncio learns of signals in the same way.
                with suppress(OSError):
                    os.write(self._previous, bytes(number for number in numbers if number < _FATAL))
            for number in numbers:
                if number > _FATAL:
                    _react(number - _FATAL, fatal=True)
                elif number in STOP_SIGNALS:
                    _react(number, fatal=signal.getsignal(number) is _in_place_of_default)

    def close(self) -> None:
        self.release(self._previous)
        self._sender.shutdown(socket.SHUT_WR)
        self._thread.join()
        self._sender.close()
        self._receiver.close()

    def release(self, descriptor: int) -> None:
        """Undo what was installed, unless the program has since installed something of its own."""
        _Watch.current = None
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is _in_place_of_default:
                signal.signal(number, signal.SIG_DFL)
        if (latest := signal.set_wakeup_fd(-1)) != self._sender.fileno():
            descriptor = latest
        with suppress(OSError, ValueError):  # Its owner may have closed it.
            signal.set_wakeup_fd(descriptor)

    def _listen(self) -> None:
        while self._receiver.recv(1, socket.MSG_PEEK):
            self.hear()


@contextmanager
def on_stop_signal(react: Callable[[Stopped], None]) -> Iterator[Callable[[], None]]:
    """Call `react` on a stop signal. Yield a function that returns once the signals so far have had their reactions.

    Only the main thread can start a watch. In another thread, `react` is called only while the main thread has one.
    """
    watch = (_Watch.current or _Watch()) if threading.current_thread() is threading.main_thread() else None
    if watch:
        watch.users += 1
    _reactions.append(react)
    try:
        yield _hear
    finally:
        _hear()
        with suppress(ValueError):  # A forked child has none.
            _reactions.remove(react)
        if watch:
            watch.users -= 1
            if not watch.users and watch is _Watch.current and threading.current_thread() is threading.main_thread():
                watch.close()


def _hear() -> None:
    if watch := _Watch.current:
        watch.hear()


def _react(number: int, fatal: bool) -> None:
    with ExitStack() as steps:  # Each step runs, even if the disk is full.
        if fatal:
            steps.callback(_take_default_action, number)
        for react in _reactions.copy():
            steps.callback(react, Stopped(number))


def _in_place_of_default(number: int, _: FrameType | None) -> None:
    """Leave the reaction to the thread, since this may have interrupted the writing of a record."""
    if signal.getsignal(number) is not _in_place_of_default:
        return  # A later handler, such as Lightning's, calls the one that it found. It would not call the default.
    if watch := _Watch.current:
        watch.end_process(number)  # The program may have taken the wakeup descriptor.
    else:
        _take_default_action(number)


def _take_default_action(number: int) -> None:
    _set_action(number, None)
    os.kill(os.getpid(), number)


def _before_fork() -> None:
    """Hold back signals until the child has let go of the descriptor, or its signals would count as the parent's."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _Watch.current else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    _reactions.clear()
    if watch := _Watch.current:
        watch.release(-1)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
