"""Open Images and the backbone, which their makers host."""

from pathlib import Path

from mlperf_train.benchmarks.retinanet.settings import RetinaNetSettings
from mlperf_train.interface.sources import Fetch, Public, Source

BACKBONE_SHA256 = "7cdf4587"  # torchvision publishes the start of it, in the file's name.
BACKBONE = f"resnext50_32x4d-{BACKBONE_SHA256}.pth"


def _fill_datadir(folder: Path, fetch: Fetch) -> None:
    from mlperf_train.benchmarks.retinanet.open_images import download  # It needs the train extra.

    download(folder, fetch)


def _fill_model(folder: Path, fetch: Fetch) -> None:
    fetch([(f"https://download.pytorch.org/models/{BACKBONE}", folder / BACKBONE)])


def sources(settings: RetinaNetSettings) -> list[Source]:
    labels = "train/labels/openimages-mlperf.json", "validation/labels/openimages-mlperf.json"
    licence = "CC BY 4.0 for the annotations; the images are listed as CC BY 2.0"
    images = Public("Open Images V6", licence, 374 * 10**9, labels, _fill_datadir)
    backbone = Public("ResNeXt-50 32x4d", "torchvision's terms for its weights", 100_441_675, (BACKBONE,), _fill_model)
    return [Source("DATADIR", {}, public=images), Source("MODEL", {}, public=backbone)]


SOURCES = sources
