"""Decode, crop, resize and flip JPEGs with Gaudi's media pipe. Importing this file needs Intel's software."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from itertools import count
from typing import Any

import numpy as np
import torch
from habana_frameworks.mediapipe import fn
from habana_frameworks.mediapipe.media_types import dtype, ftype, imgtype, readerOutType
from habana_frameworks.mediapipe.mediapipe import MediaPipe
from habana_frameworks.mediapipe.operators.reader_nodes.reader_nodes import (
    media_ext_reader_op_impl,
    media_ext_reader_op_tensor_info,
)
from habana_frameworks.mediapipe.plugins.iterator_pytorch import HPUGenericPytorchIterator
from torch import Tensor

from mlperf_train.data.images.device_decoder import HOST_ADVICE, DeviceDecoder, gradient, raise_if_damaged
from mlperf_train.data.images.jpeg_batches import JpegBatch, padded
from mlperf_train.data.images.views import View
from mlperf_train.errors import InputError, first_line

_Inputs = tuple[np.ndarray, np.ndarray, np.ndarray]  # Files, windows and flips.

_FILTERS = {"bilinear": ftype.BI_LINEAR, "bicubic": ftype.BICUBIC}
_MIN_SIDE, _MAX_ENLARGEMENT = 48, 224 / 76  # Intel's own loader keeps its crops within these limits.
_PREFETCHED = 2
_HOST_IMAGES_AT_ONCE = 16
_PIPE_NUMBERS = count()


class HpuDecoder(DeviceDecoder):
    """The pipe prefetches by itself. It requests its input on the caller's thread, which lazy mode requires."""

    tolerance = 10.0  # The card has its own resampling filters, and crops at whole pixels.

    def __init__(self, view: View, batch_size: int, device: torch.device, mark_step: Callable[[], None]) -> None:
        super().__init__(view, batch_size)
        self.min_window = max(_MIN_SIDE, math.ceil(view.size / _MAX_ENLARGEMENT))
        self._device, self._mark_step = device, mark_step
        self._padding = np.frombuffer(padded(gradient(max(view.size, _MIN_SIDE), "JPEG")), np.uint8)
        self._waiting: Iterator[JpegBatch] = iter(())
        self._pending: deque[tuple[JpegBatch, _Inputs]] = deque()  # The pipe holds only the inputs' addresses.
        with redirect_stdout(sys.stderr):  # It prints, and standard output is reserved for results.
            self._pipe = _Pipe(view, batch_size, lambda: self._next_inputs())  # It would deep-copy a bound method.
            self._outputs = HPUGenericPytorchIterator(mediapipe=self._pipe)

    def decode(self, batches: Iterator[JpegBatch], ahead: int) -> Iterator[Tensor]:
        self._flush()
        self._waiting = batches
        try:
            for (pixels,) in self._outputs:
                yield self._with_host_images(pixels, self._pending.popleft()[0])
        except RuntimeError as error:
            for batch, _ in self._pending:
                raise_if_damaged(batch, self.view)
            if "Media API" not in str(error):  # Other errors, such as a dead worker, are not the pipe's.
                raise
            firsts = " and ".join(origin for batch, _ in self._pending for origin in batch.origins()[:1])
            raise InputError(
                f"the media pipe fails on the batches that begin with {firsts}: {first_line(error)} {HOST_ADVICE}"
            ) from error

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._pipe.close()

    def _flush(self) -> None:
        if self._pending:
            self._waiting = iter(())
            iter(self._outputs)
            self._pending.clear()

    def _next_inputs(self) -> _Inputs:
        """Return the next batch for the pipe. Its batch size is fixed, so padding replaces host-decoded images."""
        batch = next(self._waiting)
        files = np.empty(self.batch_size, object)
        files.fill(self._padding)
        for row, file in zip(batch.device_rows, batch.files, strict=True):
            files[row] = file
        top, left, bottom, right = (batch.cuts[:, :4] / np.tile(batch.sizes, 2)).T
        windows = np.tile(np.array([0, 0, 1, 1], np.float32), (self.batch_size, 1))
        windows[batch.device_rows] = np.stack([left, top, right - left, bottom - top], axis=1)
        flips = np.zeros(self.batch_size, np.uint8)
        flips[batch.device_rows] = batch.cuts[:, 4]
        self._pending.append((batch, (files, windows, flips)))
        return files, windows, flips

    def _with_host_images(self, pixels: Tensor, batch: JpegBatch) -> Tensor:
        """Copy host-decoded images into `pixels`. Each fixed-size group is one graph, so nothing recompiles."""
        for first in range(0, len(batch.host_rows), _HOST_IMAGES_AT_ONCE):
            group = np.arange(first, first + _HOST_IMAGES_AT_ONCE).clip(max=len(batch.host_rows) - 1)
            rows, images = (torch.from_numpy(array[group]) for array in (batch.host_rows, batch.host_pixels.numpy()))
            pixels.index_copy_(0, rows.to(self._device, non_blocking=True), images.to(self._device, non_blocking=True))
            self._mark_step()
        return pixels


class _Pipe(MediaPipe):
    def __init__(self, view: View, batch_size: int, next_inputs: Callable[[], _Inputs]) -> None:
        name = f"images:{next(_PIPE_NUMBERS)}"
        super().__init__(device="legacy", prefetch_depth=_PREFETCHED, batch_size=batch_size, pipe_name=name)
        self._read = fn.MediaExtReaderOp(impl=_Reader, num_outputs=3, priv_params={"next_inputs": next_inputs})
        self._decode = fn.ImageDecoder(
            device="hpu", output_format=imgtype.RGB_P, resize=[view.size] * 2, resampling_mode=_FILTERS[view.filter]
        )
        self._flip = fn.RandomFlip(horizontal=1, device="hpu", dtype=dtype.UINT8)
        self._channels_last = fn.Transpose(permutation=[2, 0, 1, 3], tensorDim=4, device="hpu", dtype=dtype.UINT8)

    def definegraph(self) -> Any:
        files, windows, flips = self._read()
        return self._channels_last(self._flip(self._decode(files, windows), flips))


class _Reader(media_ext_reader_op_impl):
    def __init__(self, params: dict[str, Any], fw_params: Any) -> None:
        self._next_inputs, self._batch_size = params["priv_params"]["next_inputs"], fw_params.batch_size

    def gen_output_info(self) -> list[Any]:
        """Describe the outputs. Intel's shapes list the fastest dimension first."""
        size = self._batch_size
        outputs = [(dtype.NDT, [size]), (dtype.FLOAT32, [4, size]), (dtype.UINT8, [size])]
        return [media_ext_reader_op_tensor_info(kind, np.array(shape, np.uint32), "") for kind, shape in outputs]

    def get_media_output_type(self) -> int:
        return readerOutType.BUFFER_LIST

    def get_largest_file(self) -> str:
        return ""  # Intel's own buffer reader returns this too.

    def __len__(self) -> int:
        return 1  # The pipe only reports this. It reads until `__next__` stops.

    def __iter__(self) -> "_Reader":
        return self

    def __next__(self) -> _Inputs:
        return self._next_inputs()
