"""Signals become an exception, or a call from a thread."""

import signal
import threading
import time

import pytest

from mlperf_train.host.signal_watch import on_stop_signal
from mlperf_train.host.signals import Stopped, handling, raising_stopped


def test_a_later_signal_stops_a_process_that_swallowed_the_first(monkeypatch):
    with raising_stopped():
        with pytest.raises(Stopped):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)  # A repeat within moments is ignored.
        monkeypatch.setattr(time, "monotonic", lambda later=time.monotonic() + 5: later)  # noqa: B008
        with pytest.raises(Stopped):
            signal.raise_signal(signal.SIGTERM)


def test_the_thread_reacts_even_if_pythons_handler_does_nothing():
    heard = threading.Event()
    with handling([signal.SIGTERM], lambda *_: None), on_stop_signal(lambda _: heard.set()):
        signal.raise_signal(signal.SIGTERM)
        assert heard.wait(10)
