"""The noise schedule, a training sample's input and target, and the DDIM sampler. The model predicts v."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

TIMES = 1000
BETAS = (0.00085, 0.012)
LATENT_SCALE = 0.18215
_LOG_VARIANCES = (-30, 20)

_ALPHA_BARS = np.cumprod(1 - np.linspace(BETAS[0] ** 0.5, BETAS[1] ** 0.5, TIMES) ** 2)
_SIGNAL, _NOISE = np.sqrt(_ALPHA_BARS).tolist(), np.sqrt(1 - _ALPHA_BARS).tolist()


def draw(shape: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the deviates of a sample's latent, its noise and its time step."""
    generator = np.random.default_rng(seed)
    deviates, noise = generator.standard_normal((2, *shape), np.float32)
    return deviates, noise, int(generator.integers(TIMES))


def noised(moments: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the UNet's input, its target and the time step. `moments` holds the means, then the log variances."""
    mean, log_variance = np.split(moments, 2)
    deviates, noise, time = draw(mean.shape, seed)
    latent = LATENT_SCALE * (mean + np.exp(log_variance.clip(*_LOG_VARIANCES) / 2) * deviates)
    return _SIGNAL[time] * latent + _NOISE[time] * noise, _SIGNAL[time] * noise - _NOISE[time] * latent, time


def generate(
    unet: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    captions: Tensor,
    empty: Tensor,
    steps: int,
    guidance: float,
) -> Tensor:
    """Turn the noise `x` into latents for the VAE. `captions` and `empty` are the contexts with and without a text."""
    stride, context = TIMES // steps, torch.cat([empty, captions])
    times = [1 + stride * step for step in reversed(range(steps))]
    # A number that changes between calls would make a Gaudi compile each step anew, so these are tensors.
    rows = [[each, _SIGNAL[each], _NOISE[each], *_earlier(each - stride)] for each in times]
    for time, signal, noise, next_signal, next_noise in torch.tensor(rows).to(x.device):
        unguided, guided = unet(torch.cat([x, x]), time.expand(len(context)), context).chunk(2)
        v = unguided + guidance * (guided - unguided)
        x = next_signal * (signal * x - noise * v) + next_noise * (signal * v + noise * x)
    return x / LATENT_SCALE


def _earlier(time: int) -> tuple[float, float]:
    """The last step ends at time 0, and not at a picture without noise."""
    return _SIGNAL[max(time, 0)], _NOISE[max(time, 0)]
