"""The mini: pictures of a coloured figure on a coloured ground, a small UNet, and stand-ins for the frozen networks."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlperf_train.benchmarks.stable_diffusion.diffusion import LATENT_SCALE
from mlperf_train.benchmarks.stable_diffusion.quality import FeatureSums, Judges
from mlperf_train.benchmarks.stable_diffusion.shape import LATENT_CHANNELS, Shape
from mlperf_train.benchmarks.stable_diffusion.shards import write_moments, write_prompts
from mlperf_train.errors import InputError

_COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1), "white": (1, 1, 1), "black": (-1, -1, -1)}
_FIGURES = {
    "bars": "#### .... #### ....",
    "ring": "#### #..# #..# ####",
    "cross": "#..# .##. .##. #..#",
    "stairs": "#... ##.. ###. ####",
}
_WORDS = ["<padding>", "<start>", "<end>", *_COLOURS, *_FIGURES, "on"]
_DEVIATION = 0.05  # Of the latents as the UNet sees them, whose means are -1 and 1.
_SIZE, _ENLARGEMENT = 4, 16

CAPTIONS = [
    f"{colour} {figure} on {ground}"
    for colour, figure, ground in product(_COLOURS, _FIGURES, _COLOURS)
    if colour != ground
]
SHARDS, SHARD_SAMPLES, FEATURES = 4, 240, 16
SHAPE = Shape(
    widths=(32, 32),
    blocks=1,
    head_size=16,
    groups=8,
    transformer_groups=8,
    latent_size=_SIZE,
    text_width=32,
    text_layers=1,
    text_length=7,
    vocabulary=len(_WORDS),
)


def tokenize(captions: Sequence[str], length: int) -> Tensor:
    rows = []
    for caption in captions:
        if caption and caption not in CAPTIONS:
            raise InputError(f"the mini's text encoder does not know the caption {caption!r:.80}: set MODEL")
        rows.append([_WORDS.index(word) for word in ("<start>", *caption.split(), "<end>")])
    return torch.tensor([row + [0] * (length - len(row)) for row in rows])


def _latent(caption: str) -> np.ndarray:
    """The first three channels are the picture, and the fourth marks the figure."""
    colour, figure, _, ground = caption.split()
    rows = _FIGURES[figure].split()
    pixels = [[(*_COLOURS[colour], 1) if cell == "#" else (*_COLOURS[ground], -1) for cell in row] for row in rows]
    return np.array(pixels, np.float32).transpose(2, 0, 1) / LATENT_SCALE


class StandInJudges(Judges):
    """Features come from a fixed random convolution. A caption's embedding is the picture that it describes."""

    def __init__(self, device: torch.device) -> None:
        filters = np.random.default_rng(0).standard_normal((FEATURES, 3, 3, 3), np.float32)
        self._filters, self._device = torch.from_numpy(filters).to(device), device

    def decode(self, latents: Tensor) -> Tensor:
        pictures = (latents[:, :3] * LATENT_SCALE + 1) / 2
        return F.interpolate(pictures.clamp(0, 1), scale_factor=_ENLARGEMENT)

    def features(self, pictures: Tensor) -> Tensor:
        return 10 * F.conv2d(2 * F.avg_pool2d(pictures, _ENLARGEMENT) - 1, self._filters, padding=1).relu().mean((2, 3))

    def embed(self, pictures: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        described = self.draw([" ".join(_WORDS[token] for token in row[1:5]) for row in tokens.tolist()])
        return pictures.flatten(1) - 0.5, described.flatten(1) - 0.5

    def draw(self, captions: Sequence[str]) -> Tensor:
        return self.decode(torch.from_numpy(np.stack(list(map(_latent, captions)))).to(self._device))


def write_data(
    folder: Path, counts: Sequence[int] = (SHARD_SAMPLES,) * SHARDS, prompts: Sequence[str] = CAPTIONS
) -> None:
    generator, judges, sums = np.random.default_rng(0), StandInJudges(torch.device("cpu")), FeatureSums(FEATURES)
    log_variances = np.full((LATENT_CHANNELS, _SIZE, _SIZE), 2 * np.log(_DEVIATION / LATENT_SCALE))
    for part in ("train", "evaluation"):
        (folder / part).mkdir(parents=True)
    for number, count in enumerate(counts):
        captions = [CAPTIONS[each % len(CAPTIONS)] for each in generator.permutation(SHARD_SAMPLES)[:count]]
        samples = ((np.concatenate([_latent(caption), log_variances]), caption) for caption in captions)
        write_moments(folder / f"train/{number:05}.tar", samples)
    write_prompts(folder / "evaluation/captions.tsv", prompts)
    sums.add(judges.features(judges.draw(prompts)))
    sums.save(folder / "evaluation/statistics.npz")
