"""The VAE from diffusers, the tokenizer and CLIP from OpenCLIP, and Inception from pytorch-fid.

They belong to an extra, so each is imported where it is used.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mlperf_train.benchmarks.stable_diffusion.frozen import VAE, FrozenFiles
from mlperf_train.benchmarks.stable_diffusion.quality import Judges, as_pillow
from mlperf_train.errors import InputError, reading
from mlperf_train.weights.checkpoint import WeightFile

INCEPTION_FEATURES = 2048
_CACHED_WORDS = 100_000


def require_extra() -> None:
    if missing := [module for module in ("diffusers", "open_clip", "pytorch_fid") if not find_spec(module)]:
        advice = 'In a clone: pip install ".[train,diffusion]"'
        raise InputError(f"the frozen networks need the diffusion extra ({missing[0]} is missing). {advice}")


@cache
def _tokenizer() -> tuple[Any, dict[str, str]]:
    from open_clip.tokenizer import SimpleTokenizer

    tokenizer = SimpleTokenizer()
    return tokenizer, dict(tokenizer.cache)


def tokenize(captions: Sequence[str], length: int) -> Tensor:
    """Each row has a start token, the caption, an end token, and then zeros."""
    tokenizer, special = _tokenizer()
    if len(tokenizer.cache) > _CACHED_WORDS:  # It would keep every word that it has seen.
        tokenizer.cache = dict(special)
    return tokenizer(list(captions), length)


class LibraryJudges(Judges):
    """Each network is loaded on first use, and computes in fp32."""

    def __init__(self, files: FrozenFiles, device: torch.device) -> None:
        self._files, self._device = files, device

    def verify(self) -> None:
        for network in (self._vae, self._inception, self._clip):
            if not all(each.isfinite().all() for each in network.parameters()):
                raise InputError(f"the weights of {type(network).__name__} under MODEL hold NaN or infinity")

    def encode(self, pictures: Tensor) -> Tensor:
        """Return the moments of pictures, mapped to the range that `decode` maps back."""
        return self._vae.encode(2 * pictures - 1).latent_dist.parameters

    def decode(self, latents: Tensor) -> Tensor:
        return ((self._vae.decode(latents).sample + 1) / 2).clamp(0, 1)

    def features(self, pictures: Tensor) -> Tensor:
        return self._inception(pictures)[0].flatten(1)

    def embed(self, pictures: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        from open_clip import image_transform

        prepare = image_transform(self._clip.visual.image_size, is_train=False)
        pixels = torch.stack(list(map(prepare, as_pillow(pictures)))).to(self._device)
        return self._clip.encode_image(pixels), self._clip.encode_text(tokens)

    @cached_property
    def _vae(self) -> Any:
        from diffusers import AutoencoderKL
        from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

        files, widths = self._files, self._files.vae_widths
        config: dict[str, Any] = {
            "block_out_channels": widths,
            "layers_per_block": files.count(f"{VAE}encoder.down.0.block."),
            "down_block_types": ["DownEncoderBlock2D"] * len(widths),
            "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        }
        with reading(files.diffusion.path):
            state = convert_ldm_vae_checkpoint(_state(files.diffusion, VAE), config)
            network: Any = AutoencoderKL(**config)  # Its type is a placeholder until diffusers has found torch.
            return self._loaded(network, state)

    @cached_property
    def _clip(self) -> Any:
        from open_clip import CLIP

        with reading(self._files.clip.path):
            return self._loaded(CLIP(**self._files.clip_config), _state(self._files.clip))

    @cached_property
    def _inception(self) -> nn.Module:
        from pytorch_fid import inception

        file = self._files.inception  # The library takes its weights only from a download.
        with reading(file.path), patch.object(inception, "load_state_dict_from_url", return_value=_state(file)):
            return inception.InceptionV3().to(self._device).eval()

    def _loaded(self, network: nn.Module, state: dict[str, Tensor]) -> nn.Module:
        try:
            network.load_state_dict(state)
        except RuntimeError as error:  # Its first line names no tensor.
            raise ValueError(" ".join(str(error).split())[:300]) from error
        return network.to(self._device).eval().requires_grad_(False)


def _state(file: WeightFile, prefix: str = "") -> dict[str, Tensor]:
    names = [name for name in file.shapes if name.startswith(prefix)]
    return dict(zip(names, file.tensors(names), strict=True))
