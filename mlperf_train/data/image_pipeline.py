"""From encoded images to a batch of pixels, for every benchmark that has images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mlperf_train.data import images
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample
from mlperf_train.data.views import View
from mlperf_train.errors import reading


@dataclass(frozen=True)
class ImagePipeline:
    decoder: str
    training: View
    evaluation: View

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        """From each sample's "image" and, if it has them, "objects". The model gets "pixels": uint8 [n, h, w, 3]."""
        view = self.evaluation if seeds is None else self.training
        pixels = torch.empty(len(samples), view.size, view.size, 3, dtype=torch.uint8)
        for index, sample in enumerate(samples):
            with reading(sample["origin"]):
                seed = None if seeds is None else seeds[index]
                images.decode_view(sample["image"], view, sample.get("objects", ()), seed, pixels[index])
        return {"pixels": pixels}
