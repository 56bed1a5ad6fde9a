"""The trained UNet together with the frozen text encoder, which runs in every step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.benchmarks.stable_diffusion.shape import Shape
from mlperf_train.benchmarks.stable_diffusion.unet import UNet
from mlperf_train.ops.kernels import Kernels

_TEXT_HEAD_SIZE = 64


class TextLayer(nn.Module):
    def __init__(self, width: int, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.heads = kernels, max(1, width // _TEXT_HEAD_SIZE)
        self.ln_1, self.in_proj, self.out_proj = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.ln_2, self.c_fc, self.c_proj = (
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.in_proj(self.ln_1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out_proj(self.kernels.causal_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.c_proj(F.gelu(self.c_fc(self.ln_2(x))))


class TextEncoder(nn.Module):
    """OpenCLIP's text tower without its last layer. No mask hides the padding."""

    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(shape.vocabulary, shape.text_width)
        self.positional_embedding = nn.Parameter(torch.randn(shape.text_length, shape.text_width))
        self.resblocks = nn.Sequential(*(TextLayer(shape.text_width, kernels) for _ in range(shape.text_layers)))
        self.ln_final = nn.LayerNorm(shape.text_width)
        self.requires_grad_(False)

    def compute_in(self, dtype: torch.dtype) -> "TextEncoder":
        """Cast the matmuls' weights once, which autocast would do in every step."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)
        return self

    def forward(self, tokens: Tensor) -> Tensor:
        return self.ln_final(self.resblocks(self.token_embedding(tokens) + self.positional_embedding))


class StableDiffusion(nn.Module):
    def __init__(self, text: TextEncoder, unet: UNet) -> None:
        super().__init__()
        self.text, self.unet = text, unet

    def forward(self, latents: Tensor, times: Tensor, tokens: Tensor) -> Tensor:
        return self.unet(latents, times, self.text(tokens))
