"""The work that each contender is timed on: the same shapes and data for all, and no recomputation."""

from dataclasses import dataclass, field, replace

import numpy as np

from mlperf_train.benchmarks.llama31.settings import SIZES
from mlperf_train.benchmarks.llama31.shape import llama31_shape
from mlperf_train.models.bert import BertShape
from mlperf_train.models.bridgetower import BridgeTowerShape
from mlperf_train.models.llama import LlamaShape

BATCHES = 4  # Steps rotate through this many different batches.
SMOLLM2_135M = LlamaShape(30, 576, 9, 3, 64, 1536, 49152, rope_theta=1e5, tied_head=True)


@dataclass(frozen=True)
class Case:
    benchmark: str
    description: str
    batch: int
    peers: tuple[str, ...]
    shape: BertShape | BridgeTowerShape | LlamaShape | None = None
    length: int = 0
    ours: dict[str, str] = field(default_factory=lambda: {"ours": ""})  # Contenders, and their settings.
    rounds: int = 5

    def small(self) -> "Case":
        """With the same blocks to compile. In LoRA the first differs from the second."""
        if isinstance(self.shape, BridgeTowerShape):
            return replace(self, shape=replace(self.shape, layers=3, cross_layers=3))
        return replace(self, shape=self.shape and replace(self.shape, layers=2, vocabulary=1024))


def _on_a_gpu(benchmark: str, description: str, batch: int, *model: object, **ours: str) -> Case:
    contenders = {f"ours, {precision}": settings for precision, settings in ours.items()}
    return Case(benchmark, description, batch, ("stock", "stock compiled"), *model, ours=contenders, rounds=3)


_SLICE_OF_70B, _SLICE_OF_8B = (replace(shape, layers=4) for shape in (LlamaShape(), llama31_shape(SIZES["8b"])))
CASES = {
    "cpu": [
        Case("resnet", "ResNet-50, 16 x 224 x 224", 16, ("stock", "stock channels-last")),
        Case("bert", "BERT-large, 2 x 512, half filled", 2, ("stock",), BertShape(), 512),
        Case("llama_lora", "LoRA, SmolLM2-135M's shape, 1 x 256", 1, ("stock",), SMOLLM2_135M, 256, rounds=15),
    ],
    "cuda": [
        _on_a_gpu("resnet", "ResNet-50, 400 x 224 x 224", 400, bf16="CUDA_GRAPHS=1"),
        _on_a_gpu(
            "bert",
            "BERT-large, 64 x 512, half filled",
            64,
            BertShape(),
            512,
            fp8="FP8=1 CUDA_GRAPHS=1",
            bf16="CUDA_GRAPHS=1",
        ),
        _on_a_gpu(
            "llama_lora",
            "LoRA, 4 layers of Llama 2 70B, 1 x 8192",
            1,
            _SLICE_OF_70B,
            8192,
            fp8="FP8=1 FP8_ACT=1",
            bf16="",
        ),
        _on_a_gpu(
            "llama31",
            "4 layers of Llama 3.1 8B, 2 micro-batches of 1 x 8192",
            2,
            _SLICE_OF_8B,
            8192,
            fp8="FP8=1",
            bf16="",
        ),
        Case("bridgetower", "BridgeTower-large, 48 pairs", 48, ("stock",), BridgeTowerShape(), 128, rounds=3),
    ],
}


def half_filled_samples(case: Case, seed: int) -> list[dict]:
    """Lengths from an eighth to seven eighths of the row, in pairs that fill exactly half; 15% are masked."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(case.length // 8, case.length * 7 // 8, case.batch // 2)
    samples = []
    for length in (*lengths, *(case.length - lengths)):
        tokens = rng.integers(case.shape.vocabulary, size=length)
        masked = rng.choice(length, round(0.15 * length), replace=False)
        segments = (np.arange(length) > length // 2).astype(int)
        samples.append(
            {"tokens": tokens, "segments": segments, "masked": masked, "labels": tokens[masked], "next_sentence": 0}
        )
    return samples
