"""Write the UNet and its noise schedule as diffusers reads them."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from mlperf_train.benchmarks.stable_diffusion.diffusion import BETAS, TIMES
from mlperf_train.benchmarks.stable_diffusion.shape import Shape
from mlperf_train.weights.save import write_tensors

_RENAMES = {
    r"^linear_": "time_embedding.linear_",
    r"(attentions\.\d+)\.up\.": r"\1.transformer_blocks.0.ff.net.0.proj.",
    r"(attentions\.\d+)\.down\.": r"\1.transformer_blocks.0.ff.net.2.",
    r"(attentions\.\d+)\.(?=(norm|attn)\d)": r"\1.transformer_blocks.0.",
    r"(down|up)(_blocks\.\d+)\.resample": r"\1\2.\1samplers.0.conv",
}
SCHEDULER = {
    "num_train_timesteps": TIMES,
    "beta_start": BETAS[0],
    "beta_end": BETAS[1],
    "beta_schedule": "scaled_linear",
    "prediction_type": "v_prediction",
    "steps_offset": 1,
    "clip_sample": False,
    "set_alpha_to_one": False,
}
_LOADER = '''\
"""Load this folder with diffusers.AutoModel.from_pretrained(folder, trust_remote_code=True)."""

from diffusers import UNet2DConditionModel


class TwoGroupUNet(UNet2DConditionModel):
    """`norm_num_groups` holds two numbers: one for the residual blocks, and one for the transformers."""

    @classmethod
    def from_config(cls, config, **options):
        groups, transformer_groups = config["norm_num_groups"]
        unet = UNet2DConditionModel.from_config({**config, "norm_num_groups": groups}, **options)
        for name, module in unet.named_modules():
            if name.endswith(".norm") and ".attentions." in name:
                module.num_groups = transformer_groups
        unet.register_to_config(norm_num_groups=[groups, transformer_groups])
        return unet
'''


def diffusers_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return views of a UNet's tensors, with diffusers' names and its order of a convolution's axes."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor
    return renamed


def diffusers_config(shape: Shape) -> dict[str, Any]:
    attending = len(shape.widths) - 1
    return {
        "sample_size": shape.latent_size,
        "block_out_channels": list(shape.widths),
        "layers_per_block": shape.blocks,
        "down_block_types": ["CrossAttnDownBlock2D"] * attending + ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * attending,
        "attention_head_dim": [width // shape.head_size for width in shape.widths],  # It counts the heads.
        "cross_attention_dim": shape.text_width,
        "use_linear_projection": True,
        "norm_num_groups": shape.groups,
    }


def save_unet(tensors: dict[str, Tensor], shape: Shape, folder: Path) -> None:
    """diffusers' class has one number of groups. Given two it fails, where with one it would compute something else."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = {name: each.detach().cpu().contiguous().clone() for name, each in diffusers_tensors(tensors).items()}
    write_tensors(folder / "diffusion_pytorch_model.safetensors", copies)
    config = {"_class_name": "UNet2DConditionModel", **diffusers_config(shape)}
    if shape.groups != shape.transformer_groups:
        config["norm_num_groups"] = [shape.groups, shape.transformer_groups]
        config["auto_map"] = {"AutoModel": "two_group_unet.TwoGroupUNet"}
        (folder / "two_group_unet.py").write_text(_LOADER)
    for name, content in ("config", config), ("scheduler_config", {"_class_name": "DDIMScheduler", **SCHEDULER}):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")
