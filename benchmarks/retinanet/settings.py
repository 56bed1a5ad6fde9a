from dataclasses import dataclass

from mlperf_train.settings import CheckpointSettings, ImageSettings, setting

_BACKBONE_STRIDE = 32


@dataclass(frozen=True)
class RetinaNetSettings(ImageSettings, CheckpointSettings):
    """The defaults are the official model, with the hyperparameters of the reference's runs on eight devices."""

    family = "retinanet"
    takes_fp8 = False

    batchsize: int = setting(32, at_least=1)
    evalbatchsize: int | None = setting(None, at_least=1)
    lr: float = setting(1e-4, above=0)
    numepochs: int = setting(8, at_least=1, below=100_000)
    warmup_epochs: int = setting(1, at_least=0)
    warmup_factor: float = setting(1e-3, at_least=0, below=1)

    resnext_depth: str = setting("50", choices=("14", "26", "50"))
    resnext_groups: int = setting(32, at_least=1, below=257)
    resnext_stem: int = setting(64, at_least=1, below=65)
    pyramid_width: int = setting(256, at_least=1, below=2049)
    trainable_backbone_layers: int = setting(3, at_least=0, below=6)
    image_size: int = setting(800, at_least=_BACKBONE_STRIDE, below=4097)
    anchor_size: int = setting(32, at_least=4, below=1025)
    flip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size % _BACKBONE_STRIDE:
            self.reject(f"{{}} is not a multiple of {_BACKBONE_STRIDE}, the backbone's stride", "image_size")

    def batch_sizes(self) -> tuple[int, int, int]:
        return self.batchsize, self.micro_batch, self.evalbatchsize or self.micro_batch


SETTINGS = RetinaNetSettings
