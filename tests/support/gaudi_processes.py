"""The stand-in changes torch for good, so whatever uses it runs in a forked process."""

import os
import sys

from tests.support.helpers import ROOT
from tests.support.ranks import _CONTEXT

STAND_IN = str(ROOT / "tests/support/gaudi")


def install(**variables):
    sys.path.insert(0, STAND_IN)
    os.environ.update(variables)


def _call(environment, function, arguments):
    os.environ.clear()
    install(**environment)
    function(*arguments)


def passes(function, *arguments):
    """Its traceback is in the captured output."""
    process = _CONTEXT.Process(target=_call, args=(dict(os.environ), function, arguments))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode == 0
