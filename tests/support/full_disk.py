"""Simulate a full disk with a limit on file sizes: a write stops part-way, and the next one fails."""

import resource
import sys
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with patch.object(sys, "dont_write_bytecode", True):  # An import would leave a truncated .pyc.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
