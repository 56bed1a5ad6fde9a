"""The settings of a user's benchmark. A subclass sets `facts`, and may add fields or change defaults."""

from dataclasses import dataclass
from typing import Any, ClassVar

from mlperf_train.rules.facts import Facts
from mlperf_train.settings import BatchSettings, setting


@dataclass(frozen=True)
class DatasetSettings(BatchSettings):
    facts: ClassVar[Facts]
    defined_by: ClassVar[Any]  # The user's subclass of `OwnBenchmark`.
    takes_fp8 = False
    shardings = ("fsdp", "zero1", "zero2", "zero3")

    target: float | None = setting(None, below=float("inf"))
    nexp: int = setting(0, at_least=1)  # The default stands for the facts' `runs`.
    compile: bool | None = False  # Not every model compiles into one graph.
    batchsize: int = setting(32, at_least=1)
    lr: float = setting(1e-3, above=0)
    wd: float = setting(0.0, at_least=0)
    warmup_steps: int = setting(0, at_least=0)
    numepochs: int = setting(10, at_least=1, below=100_000)
    max_steps: int | None = setting(None, at_least=1, below=10**7)
    eval_steps: int | None = setting(None, at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nexp", self.nexp or self.facts.runs or 1)
        if self.mini:
            self.reject(f"{{}} is not available for {self.family}, which has no mini version", "mini")

    def checked_paths(self) -> dict[str, str]:
        """That check needs a small model without dropout, which only the benchmark's author could supply."""
        return {}
