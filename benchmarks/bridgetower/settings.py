from dataclasses import dataclass

from mlperf_train.settings import CheckpointSettings, ImageSettings, setting


@dataclass(frozen=True)
class BridgeTowerSettings(ImageSettings, CheckpointSettings):
    """The defaults are those of the published runs."""

    family = "bridgetower"
    takes_fp8 = False

    image_column: str = ""
    text_column: str = ""
    held_out: float = setting(0.05, above=0, below=1)
    max_seq_length: int = setting(128, at_least=3)

    batchsize: int = setting(48, at_least=2)
    lr: float = setting(1e-5, above=0)
    numepochs: int = setting(5, at_least=1, below=100_000)
    warmup_steps: int = setting(0, at_least=0)
    wd: float = setting(0.0, at_least=0)
    adam_epsilon: float = setting(1e-8, above=0)
    dropout: float = setting(0.1, at_least=0, below=1)
    eval_period: int | None = setting(None, at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.micro_batch == 1:
            self.reject("{} leaves one pair, and the loss needs two to contrast", "gradient_steps")


SETTINGS = BridgeTowerSettings
