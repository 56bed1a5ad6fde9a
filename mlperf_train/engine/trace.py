"""Profile a few training steps, for `run --trace` and `bench --trace`."""

import json
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from mlperf_train.backends.base import Backend
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.trace_summary import STEP, Profile, profile_rows, summarise
from mlperf_train.errors import InputError, note, reading
from mlperf_train.host.writing import drafted

TRACED_STEPS = 2
_SKIPPED_STEPS = 3  # The loaders fill their queues during these.


def trace_files(folder: Path, ranks: int, run: int | None = None) -> list[Path]:
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"  # Two commands may begin in one second.
    name = f"trace_{stamp}" + ("" if run is None else f"_run{run}")
    return [folder / f"{name}_rank{rank}.json" for rank in range(ranks)]


class Tracer:
    """Creating it loads the device's profiling library, which is slow. `stop` must follow in any case."""

    def __init__(self, backend: Backend) -> None:
        self.steps = 0
        self._backend, self._open_step, self._stopped = backend, ExitStack(), False
        if backend.name == "cpu":  # The profiler would report as an error that it finds no GPU.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._profiler = profile(activities=[ProfilerActivity.CPU] if backend.name == "cpu" else None)
        self._profiler.prepare_trace()

    def begin_step(self) -> None:
        if not self.steps:
            self._backend.synchronize()  # The trace must not hold the rest of an earlier step.
            self._profiler.start_trace()
        self.steps += 1
        self._open_step.close()
        self._open_step.enter_context(record_function(STEP))

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            if not self.steps:
                self._profiler.start_trace()  # A prepared profiler can only be released by stopping it.
            self._open_step.close()
            self._profiler.stop_trace()

    def export(self, path: Path) -> None:
        with drafted(path) as draft:
            self._profiler.export_chrome_trace(str(draft))
            if not draft.exists():  # The profiler only logs a failed write.
                raise OSError("the profiler could not finish it; the disk may be full")


def read_profile(path: Path) -> Profile:
    with reading(path):
        return summarise(json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"])


class TracedSteps(Observer):
    """Profile steps before the next evaluation, at which the run may end. The trace is written after `run_stop`."""

    def __init__(self, label: str, backend: Backend, evaluation_steps: Sequence[int], path: Path, shown: bool) -> None:
        self._label, self._backend, self._evaluation_steps = label, backend, evaluation_steps
        self._path, self._shown = path, shown
        self._steps = range(0)  # Counted from 0.

    def __enter__(self) -> "TracedSteps":
        self._tracer = Tracer(self._backend)
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._tracer.stop()
        if kind and not issubclass(kind, Exception):  # After a signal, the run must end at once.
            return
        try:
            self._report()
        except InputError as fault:  # The run is over, and its result stands.
            note(f"{self._label}: warning: {fault}")

    def queueing(self, step: int) -> None:
        if not self._steps:
            block_end = next(end for end in self._evaluation_steps if end > step)
            self._steps = range(step, min(block_end, step + _SKIPPED_STEPS + TRACED_STEPS))[-TRACED_STEPS:]
        if step in self._steps:
            self._tracer.begin_step()
        elif step == self._steps.stop:
            self._tracer.stop()

    def trained(self, step: int, loss: float, learning_rate: float, samples_per_second: float) -> None:
        if step == self._steps.stop:
            self._tracer.stop()

    def _report(self) -> None:
        if not self._tracer.steps:
            if self._shown:
                note(f"{self._label}: there is no trace, because the run ended before the profiled steps")
            return
        self._tracer.export(self._path)
        if self._shown:
            first, last = self._steps.start + 1, self._steps.start + self._tracer.steps
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            rows = [*profile_rows(read_profile(self._path)), ("trace", str(self._path))]
            lines = [f"{self._label}: the profiler slowed {steps}, and the run's time includes that"]
            note("\n".join(lines + [f"  {label:<12}{text}" for label, text in rows]))
