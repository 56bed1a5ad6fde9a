"""Build a C file with the machine's own compiler, and load it."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mlperf_train.errors import first_line


def build_library(source: Path, flags: Sequence[str], libraries: Sequence[str] = ()) -> ctypes.CDLL | str:
    """Return the library or the build's error message. Each process builds it, since nodes may have different CPUs."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            built = f"{scratch}/{source.stem}.so"
            command = [*compiler, *flags, str(source), "-o", built, *libraries]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            return ctypes.CDLL(built)
    except subprocess.CalledProcessError as error:
        return error.stderr.strip().partition("\n")[0] or f"{compiler[0]} failed"
    except OSError as error:
        return first_line(error)


def fallback_warning(consequence: str, build_error: str, needs_openmp: bool = False) -> str:
    """Return the warning for a run that goes on without a library. `consequence` says what is slower."""
    compiler = "a C compiler with OpenMP" if needs_openmp else "a C compiler"
    advice = f"Install {compiler}, such as gcc, or set COMPILE=0."
    return f"warning: {consequence}, since our C code does not build ({build_error}). {advice}"
