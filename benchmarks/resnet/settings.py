from dataclasses import dataclass

from mlperf_train.settings import ImageSettings, setting


@dataclass(frozen=True)
class ResNetSettings(ImageSettings):
    """The defaults are the official model, with the hyperparameters of NVIDIA's v4.0 entry for eight H100."""

    family = "resnet"
    takes_fp8 = False

    batchsize: int = setting(400, at_least=2)
    lr: float = setting(11.0, above=0)
    numepochs: int = setting(37, at_least=1, below=100_000)
    warmup_epochs: int = setting(2, at_least=0)
    wd: float = setting(5e-5, at_least=0)
    mom: float = setting(0.9, at_least=0, below=1)
    larseta: float = setting(0.001, above=0)
    labelsmoothing: float = setting(0.1, at_least=0, below=1)
    optimizer: str = setting("lars", choices=("lars", "sgdwfastlars"))  # The second is NVIDIA's name for it.
    lrsched: str = setting("pow2", choices=("pow2",))
    eval_offset: int = setting(2, at_least=0)
    eval_period: int = setting(4, at_least=1)

    resnet_depth: str = setting("50", choices=("14", "26", "50"))
    resnet_width: int = setting(64, at_least=1, below=1025)
    image_size: int = setting(224, at_least=8, below=4097)
    crop_min_area: float = setting(0.05, above=0, below=1)
    flip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.micro_batch == 1:
            self.reject("{} leaves one image for batch norm, which needs two", "gradient_steps")
        if self.warmup_epochs > self.numepochs:
            self.reject("{} is more than {}", "warmup_epochs", "numepochs")


SETTINGS = ResNetSettings
