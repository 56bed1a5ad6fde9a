"""Compare each image decoder with the plain method: decode the whole file, then crop and resize it."""

import io
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from typing import get_args

from PIL import Image, ImageEnhance
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.commands.bench.photographs import photograph
from mlperf_train.commands.doctor.checks import Check, NotOffered
from mlperf_train.commands.doctor.compare import Measured, WrongResult
from mlperf_train.data.images import host_decoder, jpeg_crop
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.images.views import CenterCrop, Filter, RandomCrop, View
from mlperf_train.errors import InputError

_FOR_THE_HOST = ("PNG", "CMYK")  # A device decoder must leave these files to the host.


def decoder_checks(backend: Backend) -> Iterator[Check]:
    views: dict[str, View] = {}
    for kind in get_args(Filter):
        views[f"random crop, {kind}"] = RandomCrop(224, kind, 0.2, True)
        views[f"centre, {kind}"] = CenterCrop(224, kind, 256)
    for name, view in views.items():
        yield Check("decoder", f"host: {name}", partial(_on_host, view))
    for name, view in views.items():
        yield Check("decoder", f"device: {name}", partial(_on_device, backend, view))


def _on_host(view: View) -> Measured:
    jpeg_crop.build()  # Without a compiler, this checks libjpeg, which a run would then use.
    samples = [{"image": file, "origin": name} for name, file in _files().items()]
    pixels = ImagePipeline("host", view, view).collate(samples, _seeds(view))["pixels"]
    return _largest_distance(pixels, view, host_decoder.TOLERANCE)


def _on_device(backend: Backend, view: View) -> Measured:
    try:
        decoder = backend.open_decoder(view, len(_files()))
    except InputError as refusal:
        raise NotOffered(str(refusal)) from refusal
    with closing(decoder):
        pixels, fallbacks = decoder.decode_now(list(_files().values()), _seeds(view))
        pixels = pixels.cpu()
    if fallbacks != len(_FOR_THE_HOST):
        raise WrongResult(f"the host decoded {fallbacks} images, and not {len(_FOR_THE_HOST)}")
    return _largest_distance(pixels, view, decoder.tolerance)


def _largest_distance(pixels: Tensor, view: View, tolerance: float) -> Measured:
    """Return the largest mean pixel difference of any image, on a scale of 0 to 255."""
    distances, seeds = {}, _seeds(view)
    for row, (name, file) in enumerate(_files().items()):
        image = host_decoder.decode(file)
        cut = view.cut(image.shape[0], image.shape[1], (), seeds[row] if seeds else None)
        distances[name] = float((pixels[row].float() - host_decoder.reference_view(image, view, cut)).abs().mean())
    worst = max(distances, key=distances.__getitem__)
    return Measured(distances[worst], tolerance, f"in the {worst} image" if distances[worst] > tolerance else "")


def _seeds(view: View) -> range | None:
    return range(len(_files())) if isinstance(view, RandomCrop) else None


@cache
def _files() -> dict[str, bytes]:
    """Return a file for each decoding path. Blur hides differences in filters; strong colour shows swapped channels."""

    def saved(seed: int, size: tuple[int, int], mode: str = "RGB", format: str = "JPEG", **options: str) -> bytes:
        file = io.BytesIO()
        image = Image.open(io.BytesIO(photograph(seed))).resize((125, 94), Image.Resampling.LANCZOS)
        image = ImageEnhance.Color(image).enhance(2)
        image.resize(size, Image.Resampling.BICUBIC).convert(mode).save(file, format, quality=92, **options)
        return file.getvalue()

    return {
        "4:2:0": saved(0, (500, 375)),
        "PNG": saved(1, (320, 240), format="PNG"),
        "4:2:2": saved(2, (333, 500), subsampling="4:2:2"),
        "4:4:4": saved(3, (501, 377), subsampling="4:4:4"),
        "grey": saved(4, (500, 375), "L"),
        "CMYK": saved(5, (320, 240), "CMYK"),
        "small": saved(6, (250, 190)),
        "large": saved(7, (2100, 1601)),
    }
