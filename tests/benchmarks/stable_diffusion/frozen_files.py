"""Small random networks, in the files and under the names of the official ones."""

import json
import re
from unittest.mock import patch

import open_clip
import torch
from diffusers import AutoencoderKL
from pytorch_fid import inception

from mlperf_train.benchmarks.stable_diffusion import sources

CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 28, "layers": 1, "width": 32, "head_width": 16, "patch_size": 14},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 128, "heads": 2, "layers": 3},
}


class ModelCheckpoint:
    """The official file names Lightning's class of this name."""


def stock_vae(widths=(32, 32), layers=1):
    blocks = {
        f"{way.lower()}_block_types": [f"{way}{part}Block2D"] * len(widths)
        for way, part in [("Down", "Encoder"), ("Up", "Decoder")]
    }
    return AutoencoderKL(block_out_channels=widths, layers_per_block=layers, **blocks).eval()


def latent_diffusion_state(vae, clip):
    """Name the tensors as Stability AI's code does. Its decoder counts levels from the finest."""
    last = len(vae.config.block_out_channels) - 1
    renames = {
        r"down_blocks\.(\d)": r"down.\1",
        r"up_blocks\.(\d)": lambda match: f"up.{last - int(match[1])}",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"(down|up)samplers\.0": r"\1sample",
        r"to_(?=[qkv])|group_|conv_(?=norm_out)": "",
        r"to_out\.0": "proj_out",
        "resnets": "block",
        "conv_shortcut": "nin_shortcut",
    }
    state = {f"cond_stage_model.model.{name}": each for name, each in clip.state_dict().items() if "visual" not in name}
    for name, tensor in vae.state_dict().items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        state[f"first_stage_model.{name}"] = tensor[..., None, None] if tensor.ndim == 2 else tensor
    return state | {"model.diffusion_model.out.2.bias": torch.ones(4), "model_ema.num_updates": torch.tensor(7)}


def write_frozen(folder):
    """Return the VAE, CLIP and Inception that the files hold."""
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    vae, clip = stock_vae((32, 64)), open_clip.CLIP(**CLIP_CONFIG).eval()
    for norm in (each for each in clip.modules() if isinstance(each, torch.nn.LayerNorm)):
        norm.weight.data.uniform_(0.5, 1.5)
    trainer = {"epoch": 3, "callbacks": {ModelCheckpoint: {"best_model_score": None}}}
    torch.save(trainer | {"state_dict": latent_diffusion_state(vae, clip)}, folder / sources.CHECKPOINT)
    torch.save(clip.state_dict(), folder / sources.CLIP)
    (folder / sources.CLIP_CONFIG).write_text(json.dumps({"model_cfg": CLIP_CONFIG}))
    with patch.object(inception, "load_state_dict_from_url"), patch.object(torch.nn.Module, "load_state_dict"):
        network = inception.fid_inception_v3().eval()
    for layer in (each for each in network.modules() if isinstance(each, torch.nn.Conv2d)):
        layer.weight.data *= 6**0.5  # Otherwise the features would vanish.
    state = {name: each for name, each in network.state_dict().items() if "num_batches" not in name}
    torch.save(state, folder / sources.INCEPTION, _use_new_zipfile_serialization=False)
    return vae, clip, network
