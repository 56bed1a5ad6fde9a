from dataclasses import dataclass

from mlperf_train.errors import InputError
from mlperf_train.rules.facts import facts_for
from mlperf_train.settings import Settings, model_setting, setting

ROW_LENGTH = 8192
EVALUATION_SAMPLES = {"8b": 1024, "405b": 5760}
# Under the names of LlamaShape's fields. 405B reads Mixtral's tokens, hence its small vocabulary.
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
class Llama31Settings(Settings):
    """An empty value means what the rules give for MODEL_SIZE. schedule.py has those that follow the global batch."""

    family = "llama31"
    splits_model = True

    model_size: str = setting("8b", choices=tuple(SIZES))
    model: str = model_setting()

    minibs: int = setting(2, at_least=1)
    mbs: int = setting(1, at_least=1)
    val_mbs: int | None = setting(None, at_least=1)
    recompute: bool = False

    lr: float | None = setting(None, above=0)
    min_lr: float | None = setting(None, at_least=0)
    warmup_steps: int | None = setting(None, at_least=0)
    opt_lr_decay_steps: int | None = setting(None, at_least=1)
    max_steps: int | None = setting(None, at_least=1, below=10**7)

    val_check_interval: int | None = setting(None, at_least=1)
    skip_evals: int | None = setting(None, at_least=0)
    val_samples: int | None = setting(None, at_least=1)

    overwritten_num_layers: int | None = setting(None, at_least=1)
    hidden_size: int | None = setting(None, at_least=1)
    num_heads: int | None = setting(None, at_least=1)
    num_kv_heads: int | None = setting(None, at_least=1)
    ffn_size: int | None = setting(None, at_least=1)
    vocab_size: int | None = setting(None, at_least=2)
    seq_length: int = setting(ROW_LENGTH, at_least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("minibs", "mbs")
        hidden, heads, kv_heads = (self.sizes[name] for name in ("hidden", "heads", "kv_heads"))
        if hidden % (2 * heads):  # RoPE turns a head's dimensions in pairs.
            raise InputError(f"HIDDEN_SIZE={hidden} is not a multiple of twice NUM_HEADS={heads}")
        if heads % kv_heads:
            raise InputError(f"NUM_HEADS={heads} is not a multiple of NUM_KV_HEADS={kv_heads}")

    @property
    def quality_target(self) -> float | None:
        facts = facts_for(self.family, self.model_size)
        return self.target or (facts.mini_target if self.mini else facts.official_target)

    @property
    def sizes(self) -> dict[str, int]:
        """Those of MODEL_SIZE, with the changes that the settings ask for."""
        return {size: getattr(self, name) or SIZES[self.model_size][size] for size, name in SIZE_SETTINGS.items()}

    @property
    def evaluation_samples(self) -> int:
        return self.val_samples or EVALUATION_SAMPLES[self.model_size]


SETTINGS = Llama31Settings
