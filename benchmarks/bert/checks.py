"""Check samples against the model's sizes, so that a bad one is reported before it reaches the device."""

import numpy as np

from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.data.split import Sample
from mlperf_train.errors import InputError


def check_sample(sample: Sample, shape: BertShape) -> None:
    length = len(sample["tokens"])
    if not 0 < length <= shape.positions or len(sample["segments"]) != length:
        found = f"{length} tokens and {len(sample['segments'])} segment ids"
        raise InputError(f"{sample['origin']} has {found}, but the model takes 1 to {shape.positions} of each")
    if len(sample["masked"]) != len(sample["labels"]):
        found = f"{len(sample['masked'])} masked positions and {len(sample['labels'])} labels"
        raise InputError(f"{sample['origin']} has {found}")
    limits = {"tokens": shape.vocabulary, "labels": shape.vocabulary, "segments": shape.segments, "masked": length}
    for name, limit in (limits | {"next_sentence": 2}).items():
        values = np.asarray(sample[name])
        if values.size and not 0 <= values.min() <= values.max() < limit:
            found = f"{name} from {values.min()} to {values.max()}"
            raise InputError(f"{sample['origin']} has {found}, but only 0 to {limit - 1} are valid")
