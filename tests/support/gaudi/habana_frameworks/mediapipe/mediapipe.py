"""A batch is read when it is queued but decoded only when it is fetched, so its inputs must stay alive until then."""

import threading
import weakref
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from habana_frameworks.mediapipe.fn import MediaExtReaderOp
from stand_in import require


class MediaPipe:
    def __init__(self, device=None, prefetch_depth=2, batch_size=1, num_threads=1, pipe_name=None):
        require(device == "legacy", "only a legacy pipe takes buffers from Python, and suits the generic iterator")
        require(prefetch_depth in (1, 2, 3), "prefetch_depth is 1, 2 or 3")
        print("MediaPipe device", device, "pipe_name", pipe_name)
        self._frame = SimpleNamespace(device=device, batch_size=batch_size, queue_depth=prefetch_depth)
        self._queued, self._batches, self._closed = deque(), None, False

    def build(self):
        self._output = source = self.definegraph()
        while not isinstance(source.operator, MediaExtReaderOp):
            source = source.inputs[0]
        self._reader = source.operator
        self._reader.build(self._frame)

    def iter_init(self):
        require(not self._closed, "the pipe is closed")
        self._queued.clear()
        self._batches = self._reader.batches()
        for _ in range(self._frame.queue_depth):
            self._queue_one()

    def run(self):
        require(self._batches is not None and not self._closed, "the pipe is not running")
        if not self._queued:
            raise StopIteration
        read = [reference() for reference in self._queued.popleft()]
        require(all(array is not None for array in read), "an input was freed while the card was reading it")
        output = np.ascontiguousarray(self._output.compute(read))
        self._queue_one()
        return output

    def close(self):
        require(not self._queued, "closed while the card was reading its inputs")
        self._closed = True

    def _queue_one(self):
        require(threading.current_thread() is threading.main_thread(), "another thread would cut the lazy graph")
        with suppress(StopIteration):
            self._queued.append([weakref.ref(array) for array in next(self._batches)])
