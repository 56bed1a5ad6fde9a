"""The interface that a back end implements to decode JPEGs on its device."""

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import ClassVar

import torch
from PIL import Image
from torch import Tensor

from mlperf_train.data.images import host_decoder
from mlperf_train.data.images.jpeg_batches import JpegBatch, Packer
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.images.views import View
from mlperf_train.data.loader import Batch, Collate
from mlperf_train.errors import InputError, first_line, reading

HOST_ADVICE = "DECODER=host does without it."


class DeviceDecoder(ABC):
    """A decoder serves one view and one batch size."""

    tolerance: ClassVar[float]  # The allowed mean distance from `host_decoder.reference_view`, out of 255.
    min_window = 1  # It cannot resize a crop with a shorter side than this.

    def __init__(self, view: View, batch_size: int) -> None:
        self.view, self.batch_size = view, batch_size

    @abstractmethod
    def decode(self, batches: Iterator[JpegBatch], ahead: int) -> Iterator[Tensor]:
        """Yield each batch's pixels, with up to `ahead` more batches in progress. A call cancels the previous one."""

    @abstractmethod
    def close(self) -> None: ...

    def packer(self, collate: Collate) -> Collate:
        return Packer(collate, self.view, self.min_window)

    def finish(self, steps: Iterable[list[Batch]], ahead: int = 1) -> Iterator[tuple[list[Batch], int]]:
        """Decode packed batches. Yield each step with the number of its real images that the host had to decode."""
        under_way: deque[list[JpegBatch]] = deque()

        def batches() -> Iterator[JpegBatch]:
            for step in steps:
                under_way.append([JpegBatch(batch) for batch in step])
                yield from under_way[-1]

        decoded = self.decode(batches(), ahead)
        for first in decoded:
            step = under_way.popleft()
            pixels = chain([first], decoded)
            finished = [batch.other_fields | {"pixels": next(pixels)} for batch in step]
            yield finished, sum(int(batch.other_fields["real"].numpy()[batch.host_rows].sum()) for batch in step)

    def decode_now(self, files: list[bytes], seeds: range | None) -> tuple[Tensor, int]:
        """Decode one batch of files from memory, through the same code as a run."""
        samples = [{"image": file, "origin": f"generated image {row}"} for row, file in enumerate(files)]
        batch = self.packer(ImagePipeline("device", self.view, self.view).collate)(samples, seeds)
        [([finished], fallbacks)] = self.finish([[batch | {"real": torch.ones(len(files), dtype=torch.bool)}]])
        return finished["pixels"], fallbacks

    def warm_up(self) -> None:
        """Start the library, compile and allocate, also for an image that the host has to decode."""
        side = max(500, self.view.size)
        files = [gradient(side, "JPEG")] * (self.batch_size - 1)
        try:
            for last in ("JPEG", "PNG"):
                self.decode_now([*files, gradient(side, last)], range(self.batch_size))
        except Exception as error:  # The library may lack the decoder, or the machine a C compiler.
            cause = first_line(error.__cause__ or error)
            raise InputError(f"DECODER=device does not work here: {cause}. {HOST_ADVICE}") from error


def gradient(side: int, file_format: str) -> bytes:
    file = io.BytesIO()
    Image.linear_gradient("L").resize((side, side)).convert("RGB").save(file, file_format)
    return file.getvalue()


def raise_if_damaged(batch: JpegBatch, view: View) -> None:
    """Decode a failed batch on the host to name the damaged file, which a device does not do."""
    out = torch.empty(view.size, view.size, 3, dtype=torch.uint8)
    for file, origin in zip(batch.files, batch.origins(), strict=True):
        with reading(origin):
            host_decoder.decode_view(file.tobytes(), view, (), None, out)
