"""Write a run's curves as TensorBoard's event files."""

import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mlperf_train.engine.observer import Observer
from mlperf_train.errors import first_line, note
from mlperf_train.host.writing import writing

_SECONDS_BETWEEN_WRITES = 0.5


class Curves(Observer):
    """The training thread only appends to a queue. TensorBoard's own writer would block it on a slow disk."""

    def __init__(self, folder: Path, metric: str) -> None:
        self._folder, self._metric = folder, metric
        self._unwritten: deque[tuple[float, int, dict[str, float] | None]] = deque()  # None starts a session.
        self._started, self._ended = False, threading.Event()

    def __enter__(self) -> "Curves":
        with writing(f"TensorBoard's events to {self._folder}"):
            self._folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a run's files in the order of their names, so each attempt takes the next number.
            attempts = [path.suffix[1:] for path in self._folder.glob("events.out.tfevents.*")]
            attempt = max((int(number) + 1 for number in attempts if number.isdecimal()), default=0)
            records = RecordWriter((self._folder / f"events.out.tfevents.{attempt:06d}").open("xb"))
        self._thread = ThreadPoolExecutor(1)
        self._writing = self._thread.submit(self._write_until_the_end, records)
        return self

    def __exit__(self, *error: Any) -> None:
        self._ended.set()
        self._thread.shutdown()
        if fault := self._writing.exception():
            note(f"warning: the curves in {self._folder} are incomplete: {first_line(fault)}")

    def queueing(self, step: int) -> None:
        if not self._started:  # TensorBoard drops what an earlier attempt wrote from a session's first step on.
            self._started = True
            self._add(step + 1, None)

    def trained(self, step: int, loss: float, learning_rate: float, samples_per_second: float) -> None:
        values = {"loss": loss, "learning_rate": learning_rate, "samples_per_second": samples_per_second}
        self._add(step, {f"train/{name}": value for name, value in values.items()})

    def evaluated(self, step: int, quality: float) -> None:
        self._add(step, {f"eval/{self._metric}": quality})

    def _add(self, step: int, scalars: dict[str, float] | None) -> None:
        if not self._writing.done():
            self._unwritten.append((time.time(), step, scalars))

    def _write_until_the_end(self, records: RecordWriter) -> None:
        with closing(records):
            records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            ended = False
            while not ended:
                ended = self._ended.wait(_SECONDS_BETWEEN_WRITES)
                while self._unwritten:
                    records.write(_event(*self._unwritten.popleft()).SerializeToString())
                records.flush()


def _event(wall_time: float, step: int, scalars: dict[str, float] | None) -> Event:
    if scalars is None:
        return Event(wall_time=wall_time, step=step, session_log=SessionLog(status=SessionLog.START))
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    return Event(wall_time=wall_time, step=step, summary=Summary(value=values))
