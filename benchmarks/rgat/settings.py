import re
from dataclasses import dataclass

from mlperf_train.settings import BatchSettings, setting

_MAX_HOPS, _MAX_FAN_OUT = 4, 64  # sampler.c has the second limit too.


@dataclass(frozen=True)
class RgatSettings(BatchSettings):
    """The defaults are the official model, with the hyperparameters of NVIDIA's v4.1 entry for eight H100."""

    family = "rgat"
    takes_fp8 = False

    batchsize: int = setting(2048, at_least=1)
    val_mbs: int | None = setting(None, at_least=1)
    lr: float = setting(0.002, above=0)
    numepochs: int = setting(2, at_least=1, below=100_000)
    eval_frequency: float = setting(0.05, above=0)
    feature_dtype: str = setting("fp16", choices=("fp16", "fp8"))
    feature_memory: str = setting("host", choices=("host", "device"))

    neighbours: str = "15,10,5"
    hidden_size: int = setting(512, at_least=1, below=8193)
    num_heads: int = setting(4, at_least=1)
    num_classes: int = setting(2983, at_least=2, below=100_000)
    dropout: float = setting(0.2, at_least=0, below=1)
    validation_frac: float = setting(0.005, above=0, below=0.4)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("hidden_size", "num_heads")
        if self.eval_frequency > 1:
            self.reject("{} must be a fraction of an epoch, such as 0.05", "eval_frequency")
        is_list = re.fullmatch(r"[0-9]{1,9}([, ]+[0-9]{1,9})*", self.neighbours)
        if not is_list or len(self.fan_out) > _MAX_HOPS or not all(0 < each <= _MAX_FAN_OUT for each in self.fan_out):
            self.reject(f"{{}} must be up to {_MAX_HOPS} numbers from 1 to {_MAX_FAN_OUT}, as in 15,10,5", "neighbours")

    @property
    def fan_out(self) -> tuple[int, ...]:
        """The edges to draw for each node and relation, in each hop from the seeds."""
        return tuple(map(int, re.split("[, ]+", self.neighbours)))

    def batch_sizes(self) -> tuple[int, int, int]:
        return self.batchsize, self.micro_batch, self.val_mbs or self.micro_batch

    def offloading_changes(self) -> dict[str, str]:
        return {"feature_memory": "host"} if self.feature_memory == "device" else {}


SETTINGS = RgatSettings
