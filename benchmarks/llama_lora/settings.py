from dataclasses import dataclass
from pathlib import Path

from mlperf_train.settings import SplittableSettings, setting


@dataclass(frozen=True)
class LlamaLoraSettings(SplittableSettings):
    """The defaults are the reference's at a global batch of 8, on eight devices."""

    family = "llama_lora"
    freezes_weights = True

    lr: float = setting(4e-4, above=0)
    max_steps: int = setting(1024, at_least=1, below=10**7)
    warmup_steps: int = setting(0, at_least=0)
    lora_dropout: float = setting(0.1, at_least=0, below=1)
    val_check_interval: int = setting(384, at_least=1)
    skip_evals: int | None = setting(None, at_least=0)

    # Only text that `prepare` tokenizes needs these.
    tokenizer_path: Path | None = None
    seq_length: int | None = setting(None, at_least=2, below=2**24)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps >= self.max_steps:
            self.reject("{} must be less than {}", "warmup_steps", "max_steps")


SETTINGS = LlamaLoraSettings
