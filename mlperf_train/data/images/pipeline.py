"""Turn encoded images into a batch of pixels, for every benchmark that has images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mlperf_train.data.images import host_decoder
from mlperf_train.data.images.views import View
from mlperf_train.data.loader import Batch, empty_batch
from mlperf_train.data.split import Sample
from mlperf_train.errors import reading


@dataclass(frozen=True)
class ImagePipeline:
    decoder: str  # The value of DECODER.
    training: View
    evaluation: View

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        """Decode each sample's "image" into "pixels", uint8 [n, h, w, 3]. Any "objects" guide the crop.

        A sample that the device stage has marked "on_device" is skipped here, and decoded on the device.
        """
        view = self.evaluation if seeds is None else self.training
        rows = [row for row, sample in enumerate(samples) if not sample.get("on_device")]
        pixels = empty_batch((len(rows), view.size, view.size, 3), torch.uint8)
        for row, out in zip(rows, pixels, strict=True):
            sample, seed = samples[row], None if seeds is None else seeds[row]
            with reading(sample["origin"]):
                host_decoder.decode_view(sample["image"], view, sample.get("objects", ()), seed, out)
        return {"pixels": pixels}
