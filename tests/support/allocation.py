"""Measure the memory that Python and NumPy allocate."""

import tracemalloc


def peak_allocation(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_allocates_less(limit, work):
    """Python's table of interned names, which pathlib fills, may grow by megabytes in any call, but not in two."""
    assert peak_allocation(work) < limit or peak_allocation(work) < limit
