from dataclasses import dataclass
from pathlib import Path

from mlperf_train.settings import BatchSettings, CheckpointSettings, setting


@dataclass(frozen=True)
class BertSettings(BatchSettings, CheckpointSettings):
    """The defaults are the reference's at a global batch of 448, on eight devices."""

    family = "bert"
    trains_with_lamb = True

    evaldir: Path | None = None
    packed_rows: bool = False

    batchsize: int = setting(56, at_least=1)
    lr: float = setting(0.000425, above=0)
    max_steps: int = setting(6700, at_least=1, below=10**7)
    warmup_steps: int = setting(0, at_least=0)
    start_warmup_step: int = setting(0, at_least=-(10**9), below=1)
    opt_lamb_beta_1: float = setting(0.9, at_least=0, below=1)
    opt_lamb_beta_2: float = setting(0.999, at_least=0, below=1)
    weight_decay_rate: float = setting(0.01, at_least=0)
    dropout: float = setting(0.1, at_least=0, below=1)
    eval_iter_samples: int | None = setting(None, at_least=1)


SETTINGS = BertSettings
