"""Report each module that a rank or its loader's workers import on the clock.

The process must be new, or forked from the tests' server, so that no earlier test has imported anything in it.
"""

import sys
from types import SimpleNamespace

from mlperf_train.cli import main
from mlperf_train.data import loader
from mlperf_train.errors import note
from mlperf_train.mllog.run_log import RunLog

WATCHED_COMMAND = [sys.executable, "-m", "tests.support.timed_imports"]
_WATCHING, _IMPORTED = "watching for imports", "imported on the clock: "
_FINDER = SimpleNamespace(find_spec=lambda name, *_: note(_IMPORTED + name))
_start_worker = loader._start_worker


def watch_imports():
    write, hand_over = RunLog.write, RunLog.hand_over

    def write_and_watch(log, key, *value, **metadata):
        write(log, key, *value, **metadata)
        if key == "run_start":
            _start()
        elif key == "run_stop":
            _stop()

    RunLog.write, RunLog.hand_over = write_and_watch, lambda log: _stop() or hand_over(log)
    loader._start_worker = _start_watched_worker


def timed_imports(result):
    assert _WATCHING in result.err, result.err
    return {line.removeprefix(_IMPORTED) for line in result.err.splitlines() if line.startswith(_IMPORTED)}


def _start_watched_worker(number):
    """A worker that has started is idle until the clock runs."""
    _start_worker(number)
    _start()


def _start():
    note(_WATCHING)
    sys.meta_path.insert(0, _FINDER)


def _stop():
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _FINDER]


if __name__ == "__main__":
    watch_imports()
    sys.exit(main())
