"""The UNet, under diffusers' names. Activations are [images, height, width, channels], and so channels-last."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.benchmarks.stable_diffusion.shape import LATENT_CHANNELS, Shape
from mlperf_train.ops.kernels import Kernels


class Convolution(nn.Module):
    """The weight is [outputs, height, width, inputs], so that it stays channels-last in any flat buffer."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.kernels, self.stride, bound = kernels, stride, (inputs * size**2) ** -0.5  # This is torch's own start.
        self.weight = nn.Parameter(torch.empty(outputs, size, size, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.pixel_convolution(x, self.weight, self.bias, self.stride)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.norm1, self.conv1 = nn.GroupNorm(shape.groups, inputs), Convolution(inputs, outputs, kernels)
        self.time_emb_proj = nn.Linear(shape.time_width, outputs)
        self.norm2, self.conv2 = nn.GroupNorm(shape.groups, outputs), Convolution(outputs, outputs, kernels)
        self.conv_shortcut = Convolution(inputs, outputs, kernels, size=1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor, kept: Tensor | None = None) -> Tensor:
        x = x if kept is None else torch.cat([x, kept], dim=-1)
        y = self.conv1(self.kernels.group_norm(x, self.norm1))
        return self.conv2(self.kernels.group_norm(y, self.norm2, self.time_emb_proj(time))) + self.conv_shortcut(x)


class Attention(nn.Module):
    def __init__(self, width: int, source_width: int, head_size: int, kernels: Kernels) -> None:
        super().__init__()
        self.head_size, self.kernels = head_size, kernels
        self.to_q, self.to_k, self.to_v = (nn.Linear(each, width, False) for each in (width, *[source_width] * 2))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        if context is None:
            parts = self._project(x, self.to_q, self.to_k, self.to_v)
        else:
            parts = self._project(x, self.to_q) + self._project(context, self.to_k, self.to_v)
        attended = self.kernels.attention(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2)
        return self.to_out(attended)

    def _project(self, x: Tensor, *layers: nn.Linear) -> list[Tensor]:
        """Apply the layers in one matmul, and return [images, heads, tokens, size] for each."""
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        parts = F.linear(x, weight).unflatten(-1, (len(layers), -1, self.head_size)).unbind(2)
        return [part.transpose(1, 2) for part in parts]


class Transformer(nn.Module):
    def __init__(self, width: int, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.norm, self.proj_in = nn.GroupNorm(shape.transformer_groups, width, 1e-6), nn.Linear(width, width)
        self.norm1, self.attn1 = nn.LayerNorm(width), Attention(width, width, shape.head_size, kernels)
        self.norm2, self.attn2 = nn.LayerNorm(width), Attention(width, shape.text_width, shape.head_size, kernels)
        self.norm3, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.proj_out = nn.Linear(width, width)

    def forward(self, images: Tensor, context: Tensor) -> Tensor:
        x = self.proj_in(self.kernels.group_norm(images, self.norm, silu=False).flatten(1, 2))
        x = x + self.attn1(self.norm1(x))
        x = x + self.attn2(self.norm2(x), context)
        x = x + self.down(self.kernels.geglu(self.up(self.norm3(x))))
        return images + self.proj_out(x).view(images.shape)


class Level(nn.Module):
    """Residual blocks with these input widths. A transformer follows each of the first `transformers`."""

    def __init__(self, inputs: list[int], width: int, transformers: int, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(each, width, shape, kernels) for each in inputs)
        self.attentions = nn.ModuleList(Transformer(width, shape, kernels) for _ in range(transformers))
        self.resample: Convolution | None = None

    def blocks(self) -> Iterator[nn.Module]:
        for number, residual in enumerate(self.resnets):
            yield from (residual, *self.attentions[number : number + 1])

    def forward(self, number: int, x: Tensor, time: Tensor, context: Tensor, kept: Tensor | None = None) -> Tensor:
        x = self.resnets[number](x, time, kept)
        return self.attentions[number](x, context) if number < len(self.attentions) else x


class UNet(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.shape, self.kernels, width, last = shape, kernels, shape.widths[0], len(shape.widths) - 1
        self.linear_1, self.linear_2 = nn.Linear(width, shape.time_width), nn.Linear(shape.time_width, shape.time_width)
        self.conv_in, kept, down, up = Convolution(LATENT_CHANNELS, width, kernels), [width], [], []
        for depth, wider in enumerate(shape.widths):
            inputs, width = [width] + [wider] * (shape.blocks - 1), wider
            down.append(level := Level(inputs, width, shape.blocks * (depth < last), shape, kernels))
            level.resample = Convolution(width, width, kernels, stride=2) if depth < last else None
            kept += [width] * (shape.blocks + (depth < last))
        self.down_blocks, self.mid_block = nn.ModuleList(down), Level([width] * 2, width, 1, shape, kernels)
        for depth, narrower in reversed(list(enumerate(shape.widths))):
            inputs, width = [each + kept.pop() for each in [width] + [narrower] * shape.blocks], narrower
            up.append(level := Level(inputs, width, len(inputs) * (depth < last), shape, kernels))
            level.resample = Convolution(width, width, kernels) if depth else None
        self.up_blocks, self.conv_norm_out = nn.ModuleList(up), nn.GroupNorm(shape.groups, width)
        self.conv_out = Convolution(width, LATENT_CHANNELS, kernels)
        ends = [block.conv2 if isinstance(block, Residual) else block.proj_out for block in self.blocks()]
        for parameter in nn.ModuleList([*ends, self.conv_out]).parameters() if shape.zero_start else ():  # type: ignore[list-item]
            nn.init.zeros_(parameter)

    def blocks(self) -> list[nn.Module]:
        """Return the residual blocks and transformers, in the order of use."""
        return [block for level in self.modules() if isinstance(level, Level) for block in level.blocks()]

    def forward(self, latents: Tensor, times: Tensor, context: Tensor) -> Tensor:
        """`latents` and the result are [images, channels, height, width] in fp32."""
        half = self.shape.widths[0] // 2
        angles = times[:, None] * torch.exp(torch.arange(half, device=times.device) * (-math.log(10_000) / half))
        time = F.silu(self.linear_2(F.silu(self.linear_1(torch.cat([angles.cos(), angles.sin()], dim=1)))))
        kept = [x := self.conv_in(latents.permute(0, 2, 3, 1).contiguous())]
        for level in self.down_blocks:
            for number in range(self.shape.blocks):
                kept.append(x := level(number, x, time, context))
            if isinstance(level.resample, Convolution):
                kept.append(x := level.resample(x))
        x = self.mid_block(1, self.mid_block(0, x, time, context), time, context)
        for level in self.up_blocks:
            for number in range(self.shape.blocks + 1):
                x = level(number, x, time, context, kept.pop())
            if isinstance(layer := level.resample, Convolution):
                x = self.kernels.doubling_convolution(x, layer.weight, layer.bias)
        return self.conv_out(self.kernels.group_norm(x, self.conv_norm_out)).permute(0, 3, 1, 2).float()
