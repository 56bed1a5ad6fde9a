from dataclasses import dataclass

from mlperf_train.errors import InputError
from mlperf_train.settings import Settings, model_setting, setting


@dataclass(frozen=True)
class LlamaLoraSettings(Settings):
    """The defaults are the reference's at a global batch of 8, on eight devices."""

    family = "llama_lora"
    splits_model = True
    freezes_weights = True

    model: str = model_setting()
    overwritten_num_layers: int | None = setting(None, at_least=1)

    minibs: int = setting(1, at_least=1)
    mbs: int = setting(1, at_least=1)
    val_mbs: int | None = setting(None, at_least=1)
    lr: float = setting(4e-4, above=0)
    max_steps: int = setting(1024, at_least=1, below=10**7)
    warmup_steps: int = setting(0, at_least=0)
    lora_dropout: float = setting(0.1, at_least=0, below=1)
    recompute: bool = False
    val_check_interval: int = setting(384, at_least=1)
    skip_evals: int | None = setting(None, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("minibs", "mbs")
        if self.warmup_steps >= self.max_steps:
            raise InputError(f"WARMUP_STEPS={self.warmup_steps} must be less than MAX_STEPS={self.max_steps}")


SETTINGS = LlamaLoraSettings
