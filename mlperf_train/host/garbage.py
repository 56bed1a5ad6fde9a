"""Pause the garbage collector while many objects are made, since it would scan the growing heap again and again."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Later collections skip the modules too, which shortens their pauses in a timed run, and the process's exit."""
    modules = len(sys.modules)
    with without_collection():
        try:
            yield
        finally:
            if len(sys.modules) > modules:
                gc.freeze()
