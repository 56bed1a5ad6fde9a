"""The work that each contender is timed on: the same shapes, data, precision and recomputation for all."""

from dataclasses import dataclass, replace

import numpy as np

from mlperf_train.models.bert import BertShape
from mlperf_train.models.llama import LlamaShape

BATCHES = 4  # Steps rotate through this many different batches.
SMOLLM2_135M = LlamaShape(30, 576, 9, 3, 64, 1536, 49152, rope_theta=1e5, tied_head=True)


@dataclass(frozen=True)
class Case:
    benchmark: str
    description: str
    batch: int
    peers: tuple[str, ...]
    shape: BertShape | LlamaShape | None = None
    length: int = 0
    recompute: bool = False
    rounds: int = 5


_GPU_PEERS = ("stock", "stock compiled")
CASES = {
    "cpu": [
        Case("resnet", "ResNet-50, 16 x 224 x 224", 16, ("stock", "stock channels-last")),
        Case("bert", "BERT-large, 2 x 512, half filled", 2, ("stock",), BertShape(), 512),
        Case("llama_lora", "LoRA, SmolLM2-135M's shape, 1 x 256", 1, ("stock",), SMOLLM2_135M, 256, rounds=15),
    ],
    "cuda": [
        Case("resnet", "ResNet-50, 400 x 224 x 224", 400, _GPU_PEERS),
        Case("bert", "BERT-large, 64 x 512, half filled", 64, _GPU_PEERS, BertShape(), 512),
        Case(
            "llama_lora",
            "LoRA, 4 layers of Llama 2 70B, 1 x 8192, recomputed",
            1,
            _GPU_PEERS,
            replace(LlamaShape(), layers=4),
            8192,
            recompute=True,
        ),
    ],
}


def half_filled_samples(case: Case, seed: int) -> list[dict]:
    """Lengths from an eighth to seven eighths of the row, in pairs that fill exactly half; 15% are masked."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(case.length // 8, case.length * 7 // 8, case.batch // 2)
    samples = []
    for length in (*lengths, *(case.length - lengths)):
        tokens, masked = rng.integers(1000, 30000, length), rng.choice(length, round(0.15 * length), replace=False)
        segments = (np.arange(length) > length // 2).astype(int)
        samples.append(
            {"tokens": tokens, "segments": segments, "masked": masked, "labels": tokens[masked], "next_sentence": 0}
        )
    return samples
