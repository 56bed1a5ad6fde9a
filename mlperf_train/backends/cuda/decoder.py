"""Decode JPEGs with nvJPEG and resize them in one kernel. A thread does this ahead of the step, on a side stream."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from mlperf_train.data.images.device_decoder import HOST_ADVICE, DeviceDecoder, raise_if_damaged
from mlperf_train.data.images.jpeg_batches import JpegBatch
from mlperf_train.data.images.views import View
from mlperf_train.errors import InputError, first_line


class CudaDecoder(DeviceDecoder):
    """The thread only decodes. The caller waits for the loader's workers, so that it notices when one dies."""

    tolerance = 3.0  # nvJPEG repeats subsampled chroma values, where libjpeg interpolates them.

    def __init__(self, view: View, batch_size: int, device: torch.device) -> None:
        super().__init__(view, batch_size)
        try:
            from torchvision.io import ImageReadMode, decode_jpeg

            from mlperf_train.backends.cuda.triton_resize import resize_into
        except Exception as error:  # A torchvision built for another torch raises RuntimeError.
            raise InputError(
                f"DECODER=device needs Triton, and the torchvision that was built for torch {torch.__version__} "
                f"(install it with pip's --no-deps): {first_line(error)}. {HOST_ADVICE}"
            ) from error
        self._decode_jpeg, self._rgb, self._resize_into = decode_jpeg, ImageReadMode.RGB, resize_into
        self._device, self._side = device, _side_stream(device)
        self._pending: deque[Future[Tensor]] = deque()

    def decode(self, batches: Iterator[JpegBatch], ahead: int) -> Iterator[Tensor]:
        self.close()
        for batch in batches:
            self._pending.append(self._side.submit(self._pixels, batch))
            if len(self._pending) > ahead:
                yield self._pending.popleft().result()
        while self._pending:
            yield self._pending.popleft().result()

    def close(self) -> None:
        running = [future for future in self._pending if not future.cancel()]
        self._pending.clear()
        for future in running:
            future.exception()  # This blocks until the future is done.

    def _pixels(self, batch: JpegBatch) -> Tensor:
        pixels = torch.empty(batch.count, self.view.size, self.view.size, 3, dtype=torch.uint8, device=self._device)
        if batch.files:
            images = self._whole_images(batch)
            self._resize_into(pixels, batch.device_rows, images, batch.cuts, self.view)
        if len(batch.host_rows):
            rows = torch.from_numpy(batch.host_rows).to(self._device, non_blocking=True)
            pixels.index_copy_(0, rows, batch.host_pixels.to(self._device, non_blocking=True))
        # nvJPEG's engine ignores streams, so it could overwrite freed memory that a queued kernel has yet to read.
        _drain_stream()
        return pixels

    def _whole_images(self, batch: JpegBatch) -> list[Tensor]:
        try:
            return self._nvjpeg(batch.files)
        except RuntimeError as error:
            if "out of memory" in str(error):  # torchvision loses the error's type.
                raise torch.OutOfMemoryError(str(error)) from error
            raise_if_damaged(batch, self.view)
            culprit = self._first_to_fail(batch)
            raise InputError(f"nvJPEG cannot decode {culprit}: {first_line(error)}. {HOST_ADVICE}") from error

    def _first_to_fail(self, batch: JpegBatch) -> str:
        for file, origin in zip(batch.files, batch.origins(), strict=True):
            try:
                self._nvjpeg([file])
            except RuntimeError:
                return origin
        return f"the batch that holds {origin}"

    def _nvjpeg(self, files: list[np.ndarray]) -> list[Tensor]:
        """Decode to three planes, also for grey images. This blocks until it is done, and releases the GIL."""
        images = self._decode_jpeg([torch.from_numpy(file) for file in files], mode=self._rgb, device=self._device)
        return [image.contiguous() for image in images]


@cache
def _side_stream(device: torch.device) -> ThreadPoolExecutor:
    """Return the process's one decoding thread, with its own stream. A process has only one nvJPEG decoder."""

    def enter() -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))  # Its few kernels run before the step's.

    return ThreadPoolExecutor(1, "decoder", enter)


def _drain_stream() -> None:
    done = torch.cuda.Event(blocking=True)
    done.record()
    done.synchronize()
