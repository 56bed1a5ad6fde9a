from dataclasses import dataclass
from pathlib import Path

from mlperf_train.settings import BatchSettings, setting

STRIP = 8  # Tables are divided by columns, in multiples of this many. That is 32 bytes, the least that a GPU reads.


@dataclass(frozen=True)
class DlrmSettings(BatchSettings):
    """The defaults are the official model, with the hyperparameters of NVIDIA's entries for eight GPUs."""

    family = "dlrm"
    takes_fp8 = False

    evaldir: Path | None = None
    batchsize: int = setting(6912, at_least=1)
    val_mbs: int | None = setting(None, at_least=1)
    lr: float = setting(0.004, above=0)
    numepochs: int = setting(1, at_least=1, below=100_000)
    evals_per_epoch: int = setting(20, at_least=1)

    embedding_dim: int = setting(128, at_least=STRIP, below=513)
    max_table_rows: int | None = setting(None, at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embedding_dim % STRIP:
            self.reject(f"{{}} is not a multiple of {STRIP}", "embedding_dim")

    def batch_sizes(self) -> tuple[int, int, int]:
        return self.batchsize, self.micro_batch, self.val_mbs or self.micro_batch

    def checked_paths(self) -> dict[str, str]:
        """No GPU was at hand when the tables' Triton kernels were written, or their exchange in a CUDA graph."""
        paths = super().checked_paths() | ({"CUDA_GRAPHS": "0"} if self.cuda_graphs else {})
        return paths if self.compile is False else paths | {"COMPILE": "0"}


SETTINGS = DlrmSettings
