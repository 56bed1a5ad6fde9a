from dataclasses import dataclass

from mlperf_train.settings import BatchSettings, CheckpointSettings, setting


@dataclass(frozen=True)
class StableDiffusionSettings(BatchSettings, CheckpointSettings):
    """The defaults are those of the reference runs at a global batch of 256."""

    family = "stable_diffusion"
    takes_fp8 = False
    shardings = ("optimizer",)

    batchsize: int = setting(32, at_least=1)
    base_lr: float = setting(2.8e-7, above=0)
    lr: float | None = setting(None, above=0)
    warmup_steps: int = setting(1000, at_least=0)
    max_steps: int = setting(10_000, at_least=1)
    checkpoint_steps: int | None = setting(None, at_least=1)
    norm_groups: int | None = setting(None, at_least=1)

    clip_target: float | None = setting(None, at_least=-1, below=1)
    sampling_steps: int = setting(50, at_least=1, below=1000)
    guidance: float = setting(8.0, at_least=0)

    image_size: int = setting(512, at_least=8, below=4097)
    image_column: str = ""
    text_column: str = ""
    held_out: float = setting(0.05, above=0, below=1)

    @property
    def quality_targets(self) -> dict[str, float]:
        return super().quality_targets | ({} if self.clip_target is None else {"CLIP": self.clip_target})

    @property
    def has_stand_ins(self) -> bool:
        """Whether the mini's small frozen networks replace those in MODEL."""
        return self.mini and not self.model


SETTINGS = StableDiffusionSettings
