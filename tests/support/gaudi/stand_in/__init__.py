"""A strict stand-in for Intel's Gaudi software, which computes on the CPU. Put the parent folder on `sys.path`.

Signatures and rules follow gaudi-pytorch-bridge 1.19.0 and habana-pyhlml 1.24. docs/hardware.md says what it proves.
The variable STAND_IN_CARDS sets how many cards there are.
"""

import os
from importlib import import_module


class Rejected(Exception):
    """A Gaudi would fail here, compute something else, or compile in the timed region."""


def require(condition, message):
    if not condition:
        raise Rejected(message)


def cards():
    return int(os.environ.get("STAND_IN_CARDS", 8))


def autoload():
    """torch calls this at the end of its own import."""
    if os.environ.get("PT_HPU_AUTOLOAD") != "0":
        import_module("habana_frameworks.torch")
