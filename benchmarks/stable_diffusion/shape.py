"""The sizes of the UNet and of its text encoder."""

from dataclasses import dataclass

LATENT_CHANNELS = 4


@dataclass(frozen=True)
class Shape:
    """The defaults are MLPerf's model."""

    widths: tuple[int, ...] = (320, 640, 1280, 1280)  # Every level but the last has transformers.
    blocks: int = 2
    head_size: int = 64
    groups: int = 16
    transformer_groups: int = 32
    zero_start: bool = True  # Whether the last layer of each block starts at zero.
    latent_size: int = 64
    text_width: int = 1024
    text_layers: int = 23  # The layers that run. The checkpoint has one more.
    text_length: int = 77
    vocabulary: int = 49_408

    @property
    def time_width(self) -> int:
        return 4 * self.widths[0]
