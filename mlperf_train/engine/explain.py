"""Turn the training errors that a user can fix into messages. Any other error of ours keeps its traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError

from mlperf_train.backends.base import Backend
from mlperf_train.errors import InputError, first_line, users_code
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.world import World, lost_a_rank

# On a CPU and on Gaudi, torch raises a plain RuntimeError with these words.
_OUT_OF_MEMORY = ("can't allocate memory", "Allocation failed for size")
_COMPILER_ADVICE = (
    "It needs a C and C++ compiler and Python.h (on Debian, build-essential and python3-dev); COMPILE=0 does without."
)


@contextmanager
def explained(benchmark: Benchmark, backend: Backend, world: World) -> Iterator[None]:
    facts = benchmark.settings.facts
    with nullcontext() if facts.is_built_in else users_code(facts.family, among_ours=True):
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            if message := _explanation(error, benchmark, backend, world):
                raise InputError(message) from error
            raise


def _explanation(error: Exception, benchmark: Benchmark, backend: Backend, world: World) -> str | None:
    in_words = any(words in str(error) for words in _OUT_OF_MEMORY)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or in_words:
        return (
            f"{backend.describe()} is out of memory with micro-batches of {benchmark.batching.micro}. Lower BATCHSIZE "
            "or MBS, raise GRADIENT_STEPS, set RECOMPUTE=1, or use a larger device, as the benchmark allows."
        ) + " OVERWRITTEN_NUM_LAYERS keeps fewer layers, for `bench`." * benchmark.settings.splits_model
    if isinstance(error, BackendCompilerFailed | InductorError):
        cause = first_line(error.inner_exception)  # The outer first line names only the compiler.
        return f"torch.compile failed: {cause}. {_COMPILER_ADVICE}"
    if _triton_cannot_build(error):
        return f"Triton cannot build its launcher with this machine's C compiler. {_COMPILER_ADVICE}"
    if lost_a_rank(error):
        return f"rank {world.rank} stops, because another rank has"
    if isinstance(error, RuntimeError) and "DataLoader worker" in str(error):
        return f"{first_line(error)} Check host memory and /dev/shm, or lower NUM_WORKERS."
    return None


def _triton_cannot_build(error: Exception) -> bool:
    """Our own kernels call Triton without torch.compile, and its build errors have no exception type of their own."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "triton.runtime.build" for frame, _ in frames)
