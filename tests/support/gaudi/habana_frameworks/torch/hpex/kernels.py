"""Fused attention and RoPE. As on any autograd function, `apply` takes no keywords."""

from stand_in import require
from stand_in.watch import ran

import torch
import torch.nn.functional as F


class FusedSDPA:
    @staticmethod
    def apply(
        q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, softmax_mode="None", recompute_mode=None, /
    ):
        require(q.ndim == k.ndim == v.ndim == 4 and q.shape[1] % k.shape[1] == 0, "want [batch, heads, length, size]")
        require(q.dtype == k.dtype == v.dtype, "q, k and v must have one type")
        require(isinstance(dropout_p, float) and isinstance(is_causal, bool), "dropout_p and is_causal are misplaced")
        require(softmax_mode in ("None", "fast"), "softmax_mode is 'None' or 'fast'")
        require(is_causal or not (recompute_mode and softmax_mode == "fast"), "fast recomputation must be causal")
        if attn_mask is not None:
            require(attn_mask.ndim == 4 and attn_mask.dtype == q.dtype, "the mask is 4-D, additive and of q's type")
            require(not is_causal, "causal attention takes no mask")
            attn_mask = attn_mask.float()
        with torch.autocast("cpu", enabled=False):
            out = F.scaled_dot_product_attention(
                q.float(), k.float(), v.float(), attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True
            )
        return ran(out.to(q.dtype), "FusedSDPA")


class RotaryPosEmbeddingHelperV1:
    @staticmethod
    def apply(p, cos, sin, offset, /):
        table = (p.shape[0], *[1] * (p.ndim - 2), p.shape[-1] + offset)
        require(cos.shape == sin.shape == table, "p has its length first, and cos and sin are [length, 1, 1, size]")
        with torch.autocast("cpu", enabled=False):
            first, second = p.float().chunk(2, dim=-1)
            out = p.float() * cos[..., offset:] + torch.cat([-second, first], dim=-1) * sin[..., offset:]
        return ran(out.to(torch.promote_types(p.dtype, cos.dtype)), "RotaryPosEmbeddingHelperV1")
