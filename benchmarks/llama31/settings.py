from dataclasses import dataclass
from pathlib import Path

from mlperf_train.errors import SettingError
from mlperf_train.rules.facts import Facts, facts_for
from mlperf_train.settings import SplittableSettings, setting

ROW_LENGTH = 8192
EVALUATION_SAMPLES = {"8b": 1024, "405b": 5760}
# The keys are LlamaShape's fields. 405B has a small vocabulary because it uses Mixtral's tokenizer.
SIZES = {
    "8b": {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "intermediate": 14336, "vocabulary": 128256},
    "405b": {"layers": 126, "hidden": 16384, "heads": 128, "kv_heads": 8, "intermediate": 53248, "vocabulary": 32000},
}
SIZE_SETTINGS = {
    "layers": "overwritten_num_layers",
    "hidden": "hidden_size",
    "heads": "num_heads",
    "kv_heads": "num_kv_heads",
    "intermediate": "ffn_size",
    "vocabulary": "vocab_size",
}


@dataclass(frozen=True)
class Llama31Settings(SplittableSettings):
    """An empty value takes the rules' value for MODEL_SIZE. schedule.py derives those that depend on the batch."""

    family = "llama31"

    model_size: str = setting("8b", choices=tuple(SIZES))
    tokenizer_path: Path | None = None
    minibs: int = setting(2, at_least=1)

    lr: float | None = setting(None, above=0)
    min_lr: float | None = setting(None, at_least=0)
    warmup_steps: int | None = setting(None, at_least=0)
    opt_lr_decay_steps: int | None = setting(None, at_least=1)
    max_steps: int | None = setting(None, at_least=1, below=10**7)

    val_check_interval: int | None = setting(None, at_least=1)
    skip_evals: int | None = setting(None, at_least=0)
    val_samples: int | None = setting(None, at_least=1)

    hidden_size: int | None = setting(None, at_least=1)
    num_heads: int | None = setting(None, at_least=1)
    num_kv_heads: int | None = setting(None, at_least=1)
    ffn_size: int | None = setting(None, at_least=1)
    vocab_size: int | None = setting(None, at_least=2)
    seq_length: int = setting(ROW_LENGTH, at_least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        hidden, heads, kv_heads = (self.sizes[name] for name in ("hidden", "heads", "kv_heads"))
        if hidden % (2 * heads):  # RoPE rotates a head's dimensions in pairs.
            message = f"HIDDEN_SIZE={hidden} is not a multiple of twice NUM_HEADS={heads}"
            raise SettingError(message, "HIDDEN_SIZE", "NUM_HEADS")
        if heads % kv_heads:
            message = f"NUM_HEADS={heads} is not a multiple of NUM_KV_HEADS={kv_heads}"
            raise SettingError(message, "NUM_HEADS", "NUM_KV_HEADS")

    @property
    def facts(self) -> Facts:
        return facts_for(self.family, self.model_size)

    @property
    def is_slice(self) -> bool:
        """A model of another width is not a slice: OVERWRITTEN_NUM_LAYERS then states its full depth."""
        whole, layers = SIZES[self.model_size], self.sizes["layers"]
        return layers < whole["layers"] and self.sizes == whole | {"layers": layers}

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of MODEL_SIZE, with any that the settings override."""
        return {size: getattr(self, name) or SIZES[self.model_size][size] for size, name in SIZE_SETTINGS.items()}

    @property
    def evaluation_samples(self) -> int:
        return self.val_samples or EVALUATION_SAMPLES[self.model_size]


SETTINGS = Llama31Settings
