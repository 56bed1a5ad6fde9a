"""The device stage for each value of DECODER."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.images import jpeg_crop
from mlperf_train.data.images.device_decoder import DeviceDecoder
from mlperf_train.data.loader import Batch, Collate
from mlperf_train.data.split import Sample
from mlperf_train.errors import note
from mlperf_train.host.c_library import fallback_warning
from mlperf_train.parallel.placement import launcher_rank

FALLBACKS = "host_fallbacks"  # The count of images that the device could not decode, and left to the host.


class HostDecoding(DeviceStage):
    """The loader's workers have decoded the images already."""

    def __init__(self, device_can_decode: bool, decodes_crops: bool = False) -> None:
        """`decodes_crops` builds `jpeg_crop`, which speeds up random crops."""
        self._device_can_decode, self._decodes_crops = device_can_decode, decodes_crops

    def wrap_collate(self, collate: Collate) -> Collate:
        if not self._decodes_crops:
            return collate
        if not (error := jpeg_crop.build()):
            return _WithJpegCrop(collate)
        _warn_once(error)
        return collate

    def log_values(self) -> dict[str, Any]:
        return {"decoder": "host"}

    def counts(self) -> dict[str, int]:
        return {FALLBACKS: 0}

    def advice(self) -> list[str]:
        return ["set DECODER=device, which moves the decoding of JPEG files off the cores"] * self._device_can_decode


@cache
def _warn_once(build_error: str) -> None:
    """A command opens a loader for each of its runs."""
    if launcher_rank() == 0:
        note(fallback_warning("libjpeg decodes the training images, to the same pixels but more slowly", build_error))


class _WithJpegCrop:
    """A forked worker inherits the rank's build. Any other unpickles this as it starts, and so builds its own."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate
        jpeg_crop.build()

    def __call__(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        return self._collate(samples, seeds)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WithJpegCrop, (self._collate,)


class DeviceDecoding(DeviceStage):
    useful_workers = 6  # The workers only read files.

    def __init__(self, decoder: DeviceDecoder) -> None:
        self._decoder, self._fallbacks = decoder, 0

    def wrap_collate(self, collate: Collate) -> Collate:
        return self._decoder.packer(collate)

    def warm_up(self) -> None:
        self._decoder.warm_up()

    def process(self, steps: Iterator[list[Batch]], ahead: int) -> Iterator[list[Batch]]:
        for step, fallbacks in self._decoder.finish(steps, ahead):
            self._fallbacks += fallbacks
            yield step

    def log_values(self) -> dict[str, Any]:
        return {"decoder": "device"}

    def counts(self) -> dict[str, int]:
        return {FALLBACKS: self._fallbacks}

    def summary(self, totals: dict[str, int]) -> str:
        return f"{totals[FALLBACKS]:,} image(s) went through the host, as the device cannot decode them"

    def advice(self) -> list[str]:
        return ["try DECODER=host, since the device's decoder may be the limit"]

    def close(self) -> None:
        self._decoder.close()
