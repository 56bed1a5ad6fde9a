"""A signal ends a user's log, and does to the process what it would have done without one."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.own_loops import ending, evaluated_at

pytestmark = pytest.mark.slow
KILLED, STOPPED = -signal.SIGTERM, "signal: stopped by SIGTERM"
EXPECTED = {
    "terminated": (KILLED, STOPPED),
    "hung_up": (-signal.SIGHUP, "signal: stopped by SIGHUP"),
    "interrupted": (1, "signal: stopped by SIGINT"),
    "before_the_clock": (KILLED, STOPPED),
    "stuck_in_c": (KILLED, STOPPED),
    "after_the_run": (KILLED, "success"),
    "handler_that_exits": (7, STOPPED),
    "handler_that_chains_and_goes_on": (0, STOPPED),
    "handler_for_one_signal": (0, STOPPED),
    "ignored": (0, "success"),
    "handler_in_c": (0, "success"),
    "within_asyncio": (0, "success"),
    "around_asyncio": (KILLED, STOPPED),
    "with_children": (0, "success"),
    "nested": (KILLED, STOPPED),
}


def test_every_program_ends_as_it_should(tmp_path):
    command = [sys.executable, "-m", "tests.loop.signalled", *EXPECTED]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    found = {name: (code, ending(tmp_path / name)) for name, code in json.loads(done.stdout).items()}
    assert found == EXPECTED, done.stderr
    assert evaluated_at(tmp_path / "with_children") == [2, 3] and "called in a child process" in done.stderr
    assert ending(tmp_path / "outer") == STOPPED
