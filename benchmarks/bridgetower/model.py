"""BridgeTower for contrastive learning: a RoBERTa and a CLIP ViT, whose last layers feed a cross-modal encoder."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.ops.kernels import Kernels

VISION_HEAD_SIZE = 64
_QUICK_GELU = 1.702


@dataclass(frozen=True)
class BridgeTowerShape:
    layers: int = 24  # In each tower.
    cross_layers: int = 6
    hidden: int = 1024  # This and the next two apply to the text tower and the cross-modal encoder.
    heads: int = 16
    intermediate: int = 4096
    vocabulary: int = 50265
    positions: int = 514
    pad_token: int = 1
    vision_hidden: int = 1024
    image_size: int = 294
    patch_size: int = 14
    contrastive: int = 512
    norm_epsilon: float = 1e-5
    pixel_means: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)  # This and the next two come from CLIP.
    pixel_deviations: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    start_scale: float = 2.6592  # The logarithm of the factor that scales the cosines in the loss.

    @property
    def image_tokens(self) -> int:
        return (self.image_size // self.patch_size) ** 2 + 1

    @property
    def longest_text(self) -> int:
        """RoBERTa's position ids start after the id of its padding token."""
        return self.positions - self.pad_token - 1


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int, kernels: Kernels) -> None:
        super().__init__()
        self.hidden, self.heads, self.kernels = hidden, heads, kernels
        self.qkv, self.output = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, context: Tensor | None, mask: Tensor | None, dropout: float) -> Tensor:
        """Take keys and values from `context`, or from `x` if `context` is None."""
        if context is None:
            parts = self.qkv(x).chunk(3, dim=-1)
        else:
            weights, biases = (t.split([self.hidden, 2 * self.hidden]) for t in (self.qkv.weight, self.qkv.bias))
            parts = (F.linear(x, weights[0], biases[0]), *F.linear(context, weights[1], biases[1]).chunk(2, dim=-1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return self.output(self.kernels.attention(query, key, value, mask, dropout).transpose(1, 2).flatten(2))


class VisionLayer(nn.Module):
    def __init__(self, shape: BridgeTowerShape, kernels: Kernels) -> None:
        super().__init__()
        hidden = shape.vision_hidden
        self.attention_norm, self.expand_norm = (nn.LayerNorm(hidden, shape.norm_epsilon) for _ in range(2))
        self.attention = Attention(hidden, hidden // VISION_HEAD_SIZE, kernels)
        self.expand, self.contract = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), None, None, 0.0)
        expanded = self.expand(self.expand_norm(x))
        return x + self.contract(expanded * torch.sigmoid(_QUICK_GELU * expanded))


class _PostNormLayer(nn.Module):
    def __init__(self, shape: BridgeTowerShape, dropout: float, kernels: Kernels) -> None:
        super().__init__()
        self.dropout, self.kernels = dropout, kernels
        self.attention = Attention(shape.hidden, shape.heads, kernels)
        self.attention_norm, self.output_norm = (nn.LayerNorm(shape.hidden, shape.norm_epsilon) for _ in range(2))
        self.expand = nn.Linear(shape.hidden, shape.intermediate)
        self.contract = nn.Linear(shape.intermediate, shape.hidden)

    @property
    def _rate(self) -> float:
        return self.dropout if self.training else 0.0

    def _add(self, x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        return norm(x + self.kernels.dropout(update, self._rate)).to(x.dtype)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self._add(x, self.contract(F.gelu(self.expand(x))), self.output_norm)


class TextLayer(_PostNormLayer):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self._feed_forward(self._add(x, self.attention(x, None, mask, self._rate), self.attention_norm))


class CrossLayer(_PostNormLayer):
    """One stream of a cross-modal layer. The last layer computes only the first token, which the poolers read."""

    def __init__(self, shape: BridgeTowerShape, dropout: float, kernels: Kernels, last: bool) -> None:
        super().__init__(shape, dropout, kernels)
        self.last = last
        self.cross_attention = Attention(shape.hidden, shape.heads, kernels)
        self.cross_norm = nn.LayerNorm(shape.hidden, shape.norm_epsilon)

    def forward(self, x: Tensor, mask: Tensor | None, other: Tensor, other_mask: Tensor | None) -> Tensor:
        x, context = (x[:, :1], x) if self.last else (x, None)
        x = self._add(x, self.attention(x, context, mask, self._rate), self.attention_norm)
        return self._feed_forward(self._add(x, self.cross_attention(x, other, other_mask, self._rate), self.cross_norm))


class TextEmbedding(nn.Module):
    def __init__(self, shape: BridgeTowerShape, dropout: float, kernels: Kernels) -> None:
        super().__init__()
        self.dropout, self.kernels, self.first_position = dropout, kernels, shape.pad_token + 1
        self.words = nn.Embedding(shape.vocabulary, shape.hidden, shape.pad_token)
        self.positions, self.segment = nn.Embedding(shape.positions, shape.hidden), nn.Embedding(1, shape.hidden)
        self.norm = nn.LayerNorm(shape.hidden, shape.norm_epsilon)

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed the tokens. Padding comes last and nothing attends to it, so its positions do not matter."""
        positions = self.positions.weight.narrow(0, self.first_position, tokens.shape[1])
        x = self.norm(self.words(tokens) + (positions + self.segment.weight))
        return self.kernels.dropout(x, self.dropout if self.training else 0.0)


class ImageEmbedding(nn.Module):
    def __init__(self, shape: BridgeTowerShape) -> None:
        super().__init__()
        self.shape = shape
        self.patches = nn.Parameter(torch.empty(shape.vision_hidden, 3, shape.patch_size, shape.patch_size))
        self.first = nn.Parameter(torch.empty(shape.vision_hidden))
        self.positions = nn.Embedding(shape.image_tokens, shape.vision_hidden)
        self.norm = nn.LayerNorm(shape.vision_hidden, shape.norm_epsilon)

    def forward(self, pixels: Tensor) -> Tensor:
        """Embed the patches. They do not overlap, so their convolution is one matmul."""
        shape, side = self.shape, self.shape.image_size // self.shape.patch_size
        grid = pixels.reshape(-1, side, shape.patch_size, side, 3 * shape.patch_size).transpose(2, 3)
        planes = grid.reshape(len(pixels), side * side, -1, 3).float().unbind(-1)
        channels = zip(planes, shape.pixel_means, shape.pixel_deviations, strict=True)
        patches = torch.cat([(values - 255 * mean) / (255 * deviation) for values, mean, deviation in channels], -1)
        x = F.linear(patches, self.patches.flatten(1)).float()
        return self.norm(torch.cat([self.first.expand(len(x), 1, -1), x], dim=1) + self.positions.weight)


class Projection(nn.Module):
    """Projects the towers' outputs into the cross-modal encoder. All bridges share it."""

    def __init__(self, shape: BridgeTowerShape) -> None:
        super().__init__()
        self.image_norm = nn.LayerNorm(shape.vision_hidden, shape.norm_epsilon)
        self.text, self.image = nn.Linear(shape.hidden, shape.hidden), nn.Linear(shape.vision_hidden, shape.hidden)
        self.modalities = nn.Embedding(2, shape.hidden)

    def forward(self, text: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        return F.linear(text, self.text.weight, self.text.bias + self.modalities.weight[0]), self.of_image(image)

    def of_image(self, image: Tensor) -> Tensor:
        return F.linear(self.image_norm(image), self.image.weight, self.image.bias + self.modalities.weight[1])


class Bridge(nn.Module):
    def __init__(self, shape: BridgeTowerShape) -> None:
        super().__init__()
        self.text_norm, self.image_norm = (nn.LayerNorm(shape.hidden, shape.norm_epsilon) for _ in range(2))

    def forward(self, text: Tensor, image: Tensor, below: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
        """Add `below`, the previous cross-modal layer's output if there is one, and normalise."""
        if below is not None:
            text, image = text + below[0], image + below[1]
        return self.text_norm(text).to(text.dtype), self.image_norm(image).to(image.dtype)


class BridgeTower(nn.Module):
    """Takes uint8 pixels of [n, size, size, 3], and tokens of [n, length] that end in padding."""

    def __init__(self, shape: BridgeTowerShape, dropout: float, kernels: Kernels) -> None:
        super().__init__()
        self.shape, hidden = shape, shape.hidden
        self.text_embedding, self.image_embedding = TextEmbedding(shape, dropout, kernels), ImageEmbedding(shape)
        self.text_layers = nn.ModuleList(TextLayer(shape, dropout, kernels) for _ in range(shape.layers))
        self.vision_layers = nn.ModuleList(VisionLayer(shape, kernels) for _ in range(shape.layers))
        self.projection = Projection(shape)
        self.bridges = nn.ModuleList(Bridge(shape) for _ in range(shape.cross_layers))
        lasts = [index == shape.cross_layers - 1 for index in range(shape.cross_layers)]
        self.cross_text_layers = nn.ModuleList(CrossLayer(shape, dropout, kernels, last) for last in lasts)
        self.cross_image_layers = nn.ModuleList(CrossLayer(shape, dropout, kernels, last) for last in lasts)
        self.text_pooler, self.image_pooler = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
        self.text_head, self.image_head = nn.Linear(hidden, shape.contrastive), nn.Linear(hidden, shape.contrastive)
        self.joint_head = nn.Linear(2 * hidden, shape.contrastive)
        self.logit_scale = nn.Parameter(torch.empty(()))

    @torch.no_grad()
    def randomize(self) -> None:
        """Draw weights from torch's CPU generator, so that a seed produces the same weights on every device."""
        for name, parameter in self.named_parameters():
            if name.endswith("norm.weight"):
                parameter.fill_(1)
            elif parameter.ndim < 2:
                parameter.zero_()
            else:
                parameter.copy_(torch.randn(parameter.shape, device="cpu").mul_((3 * parameter[0].numel()) ** -0.5))
        self.logit_scale.fill_(self.shape.start_scale)

    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        """Return the three-way contrastive loss, summed over samples. Negatives come from the same micro-batch."""
        unbridged = self.shape.layers - self.shape.cross_layers
        text, image, mask = self._towers(pixels, tokens, unbridged)
        crossed = None
        for index, bridge in enumerate(self.bridges):
            text, image = self.text_layers[unbridged + index](text, mask), self.vision_layers[unbridged + index](image)
            words, patches = bridge(*self.projection(text, image), crossed)
            crossed = (
                self.cross_text_layers[index](words, mask, patches, None),
                self.cross_image_layers[index](patches, None, words, mask),
            )
        assert crossed is not None
        pooled = torch.cat([self.text_pooler(crossed[0][:, 0]), self.image_pooler(crossed[1][:, 0])], dim=1).tanh()
        (texts, images), joints = self._vectors(text, image), _unit(self.joint_head(pooled))
        # Avoid a matmul, which autocast would round to bf16 before it is scaled by up to 100.
        queries, keys = torch.stack([texts, texts, images]), torch.stack([images, joints, joints])
        cosines = (queries[:, :, None] * keys[:, None]).sum(-1)
        return -(cosines * self.logit_scale.exp()).log_softmax(-1).diagonal(dim1=1, dim2=2).sum() / 3

    def embed(self, pixels: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit vectors for the texts and for the images, each computed by its own tower alone."""
        return self._vectors(*self._towers(pixels, tokens, self.shape.layers)[:2])

    def _towers(self, pixels: Tensor, tokens: Tensor, layers: int) -> tuple[Tensor, Tensor, Tensor]:
        text, image, mask = self.text_embedding(tokens), self.image_embedding(pixels), tokens != self.shape.pad_token
        if torch.is_autocast_enabled(text.device.type):  # Autocast alone would pass fp32 from layer to layer.
            text, image = (x.to(torch.get_autocast_dtype(x.device.type)) for x in (text, image))
        for index in range(layers):
            text, image = self.text_layers[index](text, mask), self.vision_layers[index](image)
        return text, image, mask

    def _vectors(self, text: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        return _unit(self.text_head(text[:, 0])), _unit(self.image_head(self.projection.of_image(image[:, 0])))


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)
