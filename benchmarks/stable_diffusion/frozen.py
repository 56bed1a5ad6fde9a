"""Find the frozen networks' files under MODEL, and read their sizes from the headers."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mlperf_train.benchmarks.stable_diffusion.model import TextEncoder
from mlperf_train.benchmarks.stable_diffusion.shape import Shape
from mlperf_train.benchmarks.stable_diffusion.sources import CHECKPOINT, CLIP, CLIP_CONFIG, INCEPTION
from mlperf_train.data.listing import files_under, listed
from mlperf_train.errors import InputError, reading
from mlperf_train.weights.checkpoint import Checkpoint, SafetensorsFile, TorchFile, WeightFile, read_json
from mlperf_train.weights.lightning import LightningFile

VAE, _TEXT = "first_stage_model.", "cond_stage_model.model."
_ADVICE = (
    f"MODEL must be a folder with {CHECKPOINT}, {CLIP} and {INCEPTION}. `mlperf-train prepare --download` fetches them."
)
_VIT_H_14: dict[str, Any] = {
    "embed_dim": 1024,
    "vision_cfg": {"image_size": 224, "layers": 32, "width": 1280, "head_width": 80, "patch_size": 14},
    "text_cfg": {"context_length": 77, "vocab_size": 49_408, "width": 1024, "heads": 16, "layers": 24},
}
_TEXT_NAMES = {"resblocks.": "transformer.resblocks.", "in_proj.": "attn.in_proj_", "out_proj.": "attn.out_proj."}
_TEXT_NAMES |= {"c_fc.": "mlp.c_fc.", "c_proj.": "mlp.c_proj."}
OFFICIAL_SIZES = {"VAE widths": (128, 256, 512, 512), "CLIP width and layers": (1280, 32)}


@dataclass(frozen=True)
class FrozenFiles:
    diffusion: WeightFile  # It has the VAE and the text encoder. Its UNet is never read.
    clip: WeightFile
    inception: WeightFile
    clip_config: dict[str, Any]

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.diffusion.path, [self.diffusion, self.clip, self.inception])

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self.diffusion.shapes:
            raise InputError(
                f"{self.diffusion.path} has no tensor {name}, so it is not a Stable Diffusion 2 checkpoint"
            )
        return self.diffusion.shapes[name]

    def count(self, prefix: str) -> int:
        """Return the length of the list of layers with this name."""
        found = (re.match(rf"{re.escape(prefix)}(\d+)\.", name) for name in self.diffusion.shapes)
        return len({match[1] for match in found if match})

    def with_text_sizes(self, shape: Shape) -> Shape:
        vocabulary, width = self.shape_of(f"{_TEXT}token_embedding.weight")
        length, layers = self.shape_of(f"{_TEXT}positional_embedding")[0], self.count(f"{_TEXT}transformer.resblocks.")
        return replace(shape, text_width=width, text_layers=layers - 1, text_length=length, vocabulary=vocabulary)

    @property
    def vae_widths(self) -> tuple[int, ...]:
        levels = range(max(1, self.count(f"{VAE}encoder.down.")))
        return tuple(self.shape_of(f"{VAE}encoder.down.{level}.block.0.conv1.weight")[0] for level in levels)

    def sizes(self) -> dict[str, tuple[int, ...]]:
        with reading(self.clip.path.with_name(CLIP_CONFIG)):
            vision = self.clip_config["vision_cfg"]
            return dict(zip(OFFICIAL_SIZES, (self.vae_widths, (vision["width"], vision["layers"])), strict=True))


def find_frozen(model: str) -> FrozenFiles:
    if not model or not (folder := Path(os.path.expanduser(model))).is_dir():  # noqa: PTH111
        raise InputError(f"{f'MODEL={model} is not a folder' if model else 'MODEL is not set'}. {_ADVICE}")
    files = list(files_under(folder))

    def only(official: str, pattern: str) -> Path:
        others = [path for path in files if re.fullmatch(pattern, path.name, re.IGNORECASE)]
        found = [path for path in files if path.name == official] or others
        if not found:
            raise InputError(f"MODEL={model} lacks {official}. {_ADVICE}")
        if len(found) > 1:
            raise InputError(f"MODEL={model} has several files in place of {official}: {listed(found)}")
        return found[0]

    diffusion, clip = only(CHECKPOINT, r"(?!open_clip).*\.(ckpt|safetensors)"), only(CLIP, r"open_clip.*\.safetensors")
    config = read_json(path) if (path := clip.with_name(CLIP_CONFIG)).exists() else _VIT_H_14
    opened = (_open(each) for each in (diffusion, clip, only(INCEPTION, r".*inception.*\.pth")))
    return FrozenFiles(next(opened), next(opened), next(opened), config.get("model_cfg", config))


def _open(path: Path) -> WeightFile:
    return {".safetensors": SafetensorsFile, ".ckpt": LightningFile}.get(path.suffix.lower(), TorchFile)(path)


def text_tensors(encoder: TextEncoder) -> dict[str, Tensor]:
    """Return the encoder's tensors under the checkpoint's names."""
    pattern = re.compile("|".join(map(re.escape, _TEXT_NAMES)))
    state = encoder.state_dict()
    return {_TEXT + pattern.sub(lambda match: _TEXT_NAMES[match[0]], name): each for name, each in state.items()}
