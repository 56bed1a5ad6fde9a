"""Stable Diffusion's step as diffusers' text-to-image example takes it, from latents that are already sampled."""

import diffusers
import torch
import torch.nn.functional as F
import transformers
from cases import BATCHES, Case

from mlperf_train.benchmarks.stable_diffusion.saving import SCHEDULER, diffusers_config


def build(case: Case, device: str, variant: str) -> tuple:
    shape = case.shape
    layout = torch.channels_last if device == "cuda" else torch.contiguous_format
    unet = diffusers.UNet2DConditionModel(**diffusers_config(shape)).to(memory_format=layout)
    config = transformers.CLIPTextConfig(
        hidden_size=shape.text_width,
        intermediate_size=4 * shape.text_width,
        num_attention_heads=shape.text_width // 64,
        num_hidden_layers=shape.text_layers,
        hidden_act="gelu",
    )
    text = transformers.CLIPTextModel(config).requires_grad_(False).to(torch.bfloat16 if "bf16" in variant else None)
    with torch.device("cpu"):
        scheduler = diffusers.DDIMScheduler(**SCHEDULER)
    batches = []
    for _ in range(BATCHES):
        latents, noise = torch.randn(2, case.batch, 4, shape.latent_size, shape.latent_size)
        times, tokens = (
            torch.randint(1000, (case.batch,)),
            torch.randint(shape.vocabulary, (case.batch, shape.text_length)),
        )
        noisy = scheduler.add_noise(latents, noise, times).contiguous(memory_format=layout)
        batches.append((noisy, times, tokens, scheduler.get_velocity(latents, noise, times)))

    def loss_of(batch: tuple) -> torch.Tensor:
        noisy, times, tokens, target = batch
        return F.mse_loss(unet(noisy, times, text(tokens)[0]).sample.float(), target)

    return unet, [], loss_of, batches, None
