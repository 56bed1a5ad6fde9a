"""ImageNet's archives, with the MD5s that torchvision checks."""

from mlperf_train.benchmarks.resnet.settings import ResNetSettings
from mlperf_train.interface.sources import Source

_ARCHIVES = {
    "ILSVRC2012_img_train.tar": "1d675b47d978889d74fa0da5fadfb00e",
    "ILSVRC2012_img_val.tar": "29b22e2961454d5413ddabcf34fc5622",
    "ILSVRC2012_devkit_t12.tar.gz": "fa75699e90414af021442c21a62c3abf",
}
_ADVICE = f"With an account at https://image-net.org, download {', '.join(_ARCHIVES)} into DATADIR."


def sources(settings: ResNetSettings) -> list[Source]:
    return [Source("DATADIR", _ARCHIVES, advice=_ADVICE)]


SOURCES = sources
