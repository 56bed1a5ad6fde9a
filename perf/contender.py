"""Run each contender in its own process, so that none benefits from another's global settings."""

import gc
import math
import multiprocessing
import resource
import sys
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch
from cases import Case

WARM_UP_STEPS = {"cpu": 1, "cuda": 4}
SECONDS_PER_ROUND = {"cpu": 3, "cuda": 1.5}
_MEMORY_TO_COMPILE_IN = 0.12  # As a fraction of the GPU's memory.


class Contender:
    """The process starts its imports immediately, but uses the device only on request."""

    def __init__(self, case: Case, device: str, name: str) -> None:
        context, self.name, self._case = multiprocessing.get_context("spawn"), name, case
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, case, device, name))
        self._process.start()
        theirs.close()

    def tell(self, command: str) -> None:
        self._pipe.send(command)

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit(
                f"{self.name} died on {self._case.description}; without a traceback above, it ran out of memory"
            ) from None

    def ask(self, command: str) -> Any:
        self.tell(command)
        return self.answer()

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def _serve(pipe: Connection, case: Case, device: str, name: str) -> None:
    worker = _Worker(case, device, name)
    with suppress(EOFError):
        while True:
            pipe.send(getattr(worker, pipe.recv())())


class _Worker:
    def __init__(self, case: Case, device: str, name: str) -> None:
        self._case, self._device, self._name = case, device, name
        self._stack = import_module(name.split()[0])
        import_module("torch._inductor.compile_fx")
        torch._functorch.config.force_non_lazy_backward_lowering = True  # Compile both passes before either runs.

    def compile(self) -> None:
        """Fill the compiler's cache, in parallel with other contenders. Kernels are autotuned later, on an idle GPU."""
        torch._inductor.config.autotune_local_cache = False
        torch.cuda.set_per_process_memory_fraction(_MEMORY_TO_COMPILE_IN)
        with suppress(torch.OutOfMemoryError):
            self._build(self._case.small())
            self._step()
        self._step = None
        gc.collect()
        torch.cuda.empty_cache()

    def warm_up(self) -> float | None:
        """Return the FLOPs per sample, which only our own stack reports."""
        flops = self._build(self._case)
        self._seconds = self._seconds_per_step(WARM_UP_STEPS[self._device])
        if self._device == "cuda":
            self._seconds = self._seconds_per_step(2)
        return flops

    def time(self) -> tuple[float, float]:
        """Return samples/s and the peak memory in GiB."""
        self._seconds = self._seconds_per_step(math.ceil(SECONDS_PER_ROUND[self._device] / self._seconds))
        if self._device == "cuda":
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return self._case.batch / self._seconds, peak / 2**30

    def profile(self) -> str:
        with torch.profiler.profile() as profile:
            self._seconds_per_step(1)
        column = "self_device_time_total" if self._device == "cuda" else "self_cpu_time_total"
        events = [event for event in profile.key_averages() if event.device_type.name.lower() == self._device]
        events = sorted((e for e in events if not e.is_user_annotation), key=lambda event: -getattr(event, column))
        lines = [f"{getattr(e, column) / 1000:9.2f} ms {e.count:5} x  {e.key[:150]}" for e in events[:45]]
        return "\n".join([*lines, f"{sum(getattr(event, column) for event in events) / 1000:9.2f} ms in all"])

    def _build(self, case: Case) -> float | None:
        torch.manual_seed(0)
        self._step, flops = self._stack.build_step(case, self._device, self._name)
        return flops

    def _seconds_per_step(self, steps: int) -> float:
        began = time.perf_counter()
        losses = [self._step() for _ in range(steps)]
        if not math.isfinite(losses[-1].item()):  # This also waits for the device.
            raise SystemExit(f"{self._name} diverged, so its timing would mean nothing")
        return (time.perf_counter() - began) / steps
