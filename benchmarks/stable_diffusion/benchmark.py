"""Stable Diffusion's batches, loss, schedule, metrics and log keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.stable_diffusion import diffusion, libraries, mini, own_pictures
from mlperf_train.benchmarks.stable_diffusion.data import Data, find_data
from mlperf_train.benchmarks.stable_diffusion.frozen import OFFICIAL_SIZES, FrozenFiles, find_frozen, text_tensors
from mlperf_train.benchmarks.stable_diffusion.model import StableDiffusion, TextEncoder
from mlperf_train.benchmarks.stable_diffusion.order import ResampledShards
from mlperf_train.benchmarks.stable_diffusion.quality import PictureQuality, check_statistics, read_statistics
from mlperf_train.benchmarks.stable_diffusion.saving import save_unet
from mlperf_train.benchmarks.stable_diffusion.settings import StableDiffusionSettings
from mlperf_train.benchmarks.stable_diffusion.shape import LATENT_CHANNELS, Shape
from mlperf_train.benchmarks.stable_diffusion.unet import UNet
from mlperf_train.data.conversion import Conversion
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.loader import Batch
from mlperf_train.data.order import Order
from mlperf_train.data.split import Sample
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark, Inputs
from mlperf_train.interface.metric import Metric
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.optim import AdamWOptions

_SAMPLES_BETWEEN_CHECKPOINTS = 512_000
_FIRST_RATE = 1e-6  # As a fraction of the peak.
# Published logs state the middle. The download was never counted here, so this allows half a shard either way.
_TRAINING_SAMPLES = range(6_513_144 - 3900, 6_513_144 + 3901)


@dataclass(frozen=True)
class StableDiffusionInputs(Inputs):
    shape: Shape
    frozen: FrozenFiles | None  # The mini has none, and `plan`, `bench` and `doctor` need none.


class StableDiffusionBenchmark(Benchmark[StableDiffusionSettings, StableDiffusionInputs]):
    useful_workers = 4
    official_traits: ClassVar[dict[str, Any]] = {
        "model": Shape(),
        **OFFICIAL_SIZES,
        "training samples": _TRAINING_SAMPLES,
        "evaluation samples": 30_000,
        "cadence": "the rules'",
        "CLIP target": 0.15,
        "SAMPLING_STEPS": 50,
        "GUIDANCE": 8,
    }
    mini_traits: ClassVar[dict[str, Any]] = {
        "model": mini.SHAPE,
        "CLIP target": 0.9,
        "SAMPLING_STEPS": 10,
        "GUIDANCE": 2,
    }

    @staticmethod
    def find_conversion(settings: StableDiffusionSettings, datadir: Path) -> Conversion | None:
        return own_pictures.find_conversion(settings, datadir, len(_usual_shape(settings).widths) - 1)

    @staticmethod
    def find_inputs(settings: StableDiffusionSettings, datadir: Path | None) -> StableDiffusionInputs:
        data, frozen = find_data(datadir), None if settings.has_stand_ins else find_frozen(settings.model)
        if frozen:
            libraries.require_extra()
        elif data.latent_size != mini.SHAPE.latent_size:
            raise InputError(f"MODEL is not set, and the mini's own frozen networks do not suit the data in {datadir}")
        inputs = make_inputs(settings, data, frozen)
        check_statistics(_statistics(inputs), libraries.INCEPTION_FEATURES if frozen else mini.FEATURES)
        return inputs

    @staticmethod
    def build_mini_data(settings: StableDiffusionSettings, folder: Path) -> None:
        if settings.model:
            raise InputError("the mini's data suits only its own frozen networks: set DATADIR, or unset MODEL")
        mini.write_data(folder)

    def verify_weights(self) -> None:
        if self.inputs.frozen:
            self._text_encoder(Kernels(), torch.device("meta"))
            libraries.LibraryJudges(self.inputs.frozen, torch.device("cpu")).verify()

    def verify_evaluation(self) -> None:
        read_statistics(_statistics(self.inputs))

    def order(self, count: int, seed: int) -> Order:
        return ResampledShards(self.inputs.train.starts, seed)

    def open_device_stage(self, backend: Backend, batch_size: int, training: bool) -> DeviceStage:
        self._tokens([""])  # The workers inherit the tokenizer, which takes seconds to import.
        return DeviceStage()

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        """All randomness comes from the sample, so ranks, micro-batches and a graph's replays cannot repeat any."""
        tokens, size = self._tokens([sample["text"] for sample in samples]), self.inputs.shape.latent_size
        if "moments" not in samples[0]:
            noise = np.stack([diffusion.draw((LATENT_CHANNELS, size, size), each["number"])[1] for each in samples])
            return {"tokens": tokens, "empty": self._tokens([""] * len(samples)), "noise": torch.from_numpy(noise)}
        pairs = zip(samples, seeds or range(len(samples)), strict=True)
        noisy, targets, times = zip(
            *(diffusion.noised(_moments(each, size), seed) for each, seed in pairs), strict=True
        )
        return {
            "tokens": tokens,
            "noisy": torch.from_numpy(np.stack(noisy)),
            "targets": torch.from_numpy(np.stack(targets)),
            "times": torch.tensor(times, dtype=torch.float32),
        }

    def _tokens(self, captions: Sequence[str]) -> Tensor:
        return (mini if self.settings.has_stand_ins else libraries).tokenize(captions, self.inputs.shape.text_length)

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        shape = self.inputs.shape
        noisy, noise = torch.randn(2, size, LATENT_CHANNELS, shape.latent_size, shape.latent_size, generator=generator)
        return {
            "tokens": torch.randint(shape.vocabulary, (size, shape.text_length), generator=generator),
            "noisy": noisy.clone(),
            "targets": noise - noisy,
            "times": torch.randint(diffusion.TIMES, (size,), generator=generator).float(),
        }

    def build_model(self, backend: Backend) -> nn.Module:
        """The UNet starts from random weights, although the checkpoint has a trained one."""
        text = self._text_encoder(backend.kernels, backend.device).compute_in(backend.compute_dtype)
        unet = UNet(self.inputs.shape, backend.kernels).to(backend.device)
        # A lazy device would otherwise compile all of the sampler's steps as one graph.
        unet.register_forward_hook(lambda module, *_: None if module.training else backend.mark_step())
        return StableDiffusion(text, unet)

    def _text_encoder(self, kernels: Kernels, device: torch.device) -> TextEncoder:
        if not (checkpoint := self.inputs.checkpoint):
            with torch.random.fork_rng(devices=[]):  # The mini's encoder is the same in every run.
                torch.default_generator.manual_seed(0)
                return TextEncoder(self.inputs.shape, kernels).to(device)
        with torch.device("meta"):
            encoder = TextEncoder(self.inputs.shape, kernels)
        checkpoint.load(text_tensors(encoder.to_empty(device=device)))
        return encoder

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, StableDiffusion)
        return [*model.text.resblocks, *model.unet.blocks()]

    @property
    def adamw(self) -> AdamWOptions:
        return AdamWOptions(weight_decay=0.01)

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """The reference decays biases and norms too."""
        options = self.adamw
        return torch.optim.AdamW(parameters, 0.0, options.betas, options.epsilon, options.weight_decay, fused=True)

    @property
    def last_step(self) -> int:
        return self.settings.max_steps

    @property
    def _peak_rate(self) -> float:
        return self.settings.lr or self.settings.base_lr * self.batching.global_size

    def learning_rate(self, step: int) -> float:
        if step >= self.settings.warmup_steps:
            return self._peak_rate
        return self._peak_rate * (_FIRST_RATE + (1 - _FIRST_RATE) * step / self.settings.warmup_steps)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        predicted = model(batch["noisy"], batch["times"], batch["tokens"])
        return (predicted - batch["targets"]).square().mean((1, 2, 3)).sum()

    @property
    def _rules_interval(self) -> int:
        return -(-_SAMPLES_BETWEEN_CHECKPOINTS // self.batching.global_size)

    def evaluation_steps(self) -> Iterator[int]:
        interval = self.settings.checkpoint_steps or self._rules_interval
        return count(interval, interval)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        assert isinstance(model, StableDiffusion)
        contexts, settings = (model.text(batch["tokens"]), model.text(batch["empty"])), self.settings
        latents = diffusion.generate(model.unet, batch["noise"], *contexts, settings.sampling_steps, settings.guidance)
        return latents, batch["tokens"]

    def build_metric(self, backend: Backend) -> Metric:
        frozen, device = self.inputs.frozen, backend.device
        judges = libraries.LibraryJudges(frozen, device) if frozen else mini.StandInJudges(device)
        return PictureQuality(judges, _statistics(self.inputs))

    def hyperparameters(self) -> dict[str, Any]:
        return self.adamw.log_values() | {
            "opt_base_learning_rate": self._peak_rate,  # In spite of its name, published logs state the peak.
            "opt_learning_rate_warmup_steps": self.settings.warmup_steps,
        }

    def traits(self) -> dict[str, Any]:
        interval, frozen = next(self.evaluation_steps()), self.inputs.frozen
        return super().traits() | {
            "model": self.inputs.shape,
            **(frozen.sizes() if frozen else OFFICIAL_SIZES),
            "cadence": "the rules'" if interval == self._rules_interval else f"every {interval} steps",
            "CLIP target": self.settings.quality_targets["CLIP"],
        }

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, StableDiffusion)
        save_unet(model.unet.state_dict(), self.inputs.shape, folder)


def make_inputs(settings: StableDiffusionSettings, data: Data, frozen: FrozenFiles | None) -> StableDiffusionInputs:
    """Only MLPerf's data gets the reference's two numbers of groups, which diffusers' own class cannot express."""
    shape = replace(_usual_shape(settings), latent_size=data.latent_size)
    usual = shape.groups if len(data.train) in _TRAINING_SAMPLES else shape.transformer_groups
    shape = replace(shape, groups=settings.norm_groups or usual)
    if shape.widths[0] % shape.groups:
        settings.reject(f"{{}} does not divide the UNet's {shape.widths[0]} channels", "norm_groups")
    if shape.latent_size % (factor := 2 ** (len(shape.widths) - 1)):
        raise InputError(f"the moments have size {shape.latent_size}, and the UNet needs a multiple of {factor}")
    if not frozen:
        return StableDiffusionInputs(data.train, data.evaluation, None, shape, None)
    shape, checkpoint = frozen.with_text_sizes(shape), frozen.checkpoint()
    with torch.device("meta"):
        checkpoint.check(text_tensors(TextEncoder(shape, Kernels())), unused=lambda _: True)
    return StableDiffusionInputs(data.train, data.evaluation, checkpoint, shape, frozen)


def _usual_shape(settings: StableDiffusionSettings) -> Shape:
    return mini.SHAPE if settings.mini else Shape()


def _statistics(inputs: Inputs) -> Path:
    return list(inputs.evaluation.shards[0].files())[-1]


def _moments(sample: Sample, size: int) -> np.ndarray:
    moments, wanted = sample["moments"], (2 * LATENT_CHANNELS, size, size)
    if moments.shape not in (wanted, (1, *wanted)) or moments.dtype.kind != "f":
        raise InputError(
            f"{sample['origin']} is {moments.dtype} {list(moments.shape)}, and must be floats {list(wanted)}"
        )
    if not np.isfinite(moments).all():
        raise InputError(f"{sample['origin']} holds NaN or infinity")
    return moments.reshape(wanted).astype(np.float32, copy=False)


BENCHMARK = StableDiffusionBenchmark
