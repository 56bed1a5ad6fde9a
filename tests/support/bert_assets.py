"""Make BERT samples of chosen lengths, and write them as TFRecords."""

import struct

import numpy as np

from mlperf_train.data.formats.tensorflow import masked_crc, parse_message
from tests.support.assets import POSITIONS, VOCABULARY


def official_lengths(rng, count):
    """Draw lengths like the official ones: a quarter are 512, the mean is 254 and the deviation is 180."""
    return np.where(rng.random(count) < 0.24, 512, 5 + 507 * rng.beta(1, 2.02, count)).astype(int)


def sample_of(length, seed, masked_share=0.15):
    rng = np.random.default_rng([length, seed])
    masked = np.sort(rng.choice(np.arange(1, length), round(masked_share * length), replace=False))
    return {
        "input_ids": rng.integers(1, VOCABULARY, length),
        "segment_ids": (np.arange(length) > length // 2).astype(int),
        "masked_lm_positions": masked,
        "masked_lm_ids": rng.integers(1, 4, len(masked)),
        "next_sentence_labels": rng.integers(2),
    }


def rows_of_two_on_average(count):
    """Return rows that hold one, three and two samples in turn."""
    rng = np.random.default_rng(0)
    sizes = [(1, 3, 2)[number % 3] for number in range(count)]
    return [
        [sample_of(rng.integers(5, POSITIONS // size + 1), 3 * number + place) for place in range(size)]
        for number, size in enumerate(sizes)
    ]


def write_tfrecord(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for sample in samples:
            example, words = parse_message("Example", b""), len(sample["masked_lm_ids"])
            for name, values in (sample | {"input_mask": [1] * len(sample["input_ids"])}).items():
                width = 1 if name.startswith("next") else 6 if name.startswith("masked") else POSITIONS
                padded = np.pad(np.ravel(values), (0, width - np.size(values))).tolist()
                example.features.feature.add(key=name).value.int64_list.value.extend(padded)
            weights = example.features.feature.add(key="masked_lm_weights").value.float_list.value
            weights.extend([1] * words + [0] * (6 - words))
            payload = example.SerializeToString()
            for field in (struct.pack("<Q", len(payload)), payload):
                file.write(field + struct.pack("<I", masked_crc(field)))
    return path
