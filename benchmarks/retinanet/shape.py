"""The sizes of a RetinaNet."""

from dataclasses import dataclass

from mlperf_train.benchmarks.retinanet.settings import RetinaNetSettings

GROUP_WIDTH = 4  # The channels of one group in the first stage: the "4d" of ResNeXt-50 32x4d.
STAGES = 5  # The stem and four layers.
_BLOCKS = {"14": (1, 1, 1, 1), "26": (2, 2, 2, 2), "50": (3, 4, 6, 3)}


@dataclass(frozen=True)
class RetinaNetShape:
    blocks: tuple[int, ...] = _BLOCKS["50"]
    groups: int = 32
    stem: int = 64  # Its channels. The layers put out 4, 8, 16 and 32 times as many.
    pyramid_width: int = 256
    trained_stages: int = 3
    image_size: int = 800
    anchor_size: int = 32
    classes: int = 264

    @staticmethod
    def of(settings: RetinaNetSettings, classes: int) -> "RetinaNetShape":
        backbone = _BLOCKS[settings.resnext_depth], settings.resnext_groups, settings.resnext_stem
        rest = settings.pyramid_width, settings.trainable_backbone_layers, settings.image_size, settings.anchor_size
        return RetinaNetShape(*backbone, *rest, classes)

    @property
    def grids(self) -> list[int]:
        """The sides of the levels P3 to P7."""
        return [-(-self.image_size // 2**level) for level in range(3, 8)]

    @property
    def anchor_sizes(self) -> list[list[int]]:
        return [[int((self.anchor_size << level) * 2 ** (third / 3)) for third in range(3)] for level in range(5)]
