"""Retrieval accuracy: how often a text's nearest image is its own, and the reverse, over the evaluation set."""

import hashlib
from collections.abc import Hashable, Set

import torch
from torch import Tensor

from mlperf_train.errors import InputError

_KEY_PARTS, _PART_BYTES = 3, 3  # fp32 holds each part exactly.
_QUERIES_AT_ONCE = 256


def image_key(encoded: bytes) -> list[int]:
    """Hash an image file, so that copies of it get the same key."""
    digest = hashlib.sha256(encoded).digest()
    return [int.from_bytes(digest[part * _PART_BYTES :][:_PART_BYTES], "big") for part in range(_KEY_PARTS)]


def require_wrong_answers(pairs: Set[tuple[Hashable, Hashable]]) -> None:
    """Reject an evaluation set in which every answer is right. `pairs` are its tokenized texts with their images."""
    texts, images = (len(set(side)) for side in zip(*pairs, strict=True))
    if len(pairs) == texts * images:
        raise InputError(
            f"the evaluation set has {texts:,} different text(s) and {images:,} different image(s), and pairs each "
            "with each, so any model would score 1. Give it different pairs, or raise HELD_OUT; if the texts differ "
            "only at their ends, raise MAX_SEQ_LENGTH."
        )


def retrieval_accuracy(texts: Tensor, images: Tensor, text_keys: Tensor, image_keys: Tensor) -> Tensor:
    """Recall at 1, as the mean of both directions. Each argument has a row for each pair.

    Rows with equal keys hold the same text or image, and an answer is right if any row pairs it with the query.
    """
    text_ids, image_ids = (keys.unique(dim=0, return_inverse=True)[1] for keys in (text_keys, image_keys))
    require_wrong_answers(set(zip(text_ids.tolist(), image_ids.tolist(), strict=True)))
    if not (texts.isfinite().all() and images.isfinite().all()):
        return torch.tensor(torch.nan)
    return (_recall(texts, images, text_ids, image_ids) + _recall(images, texts, image_ids, text_ids)) / 2


def _recall(queries: Tensor, answers: Tensor, query_ids: Tensor, answer_ids: Tensor) -> Tensor:
    nearest = torch.cat([(some @ answers.T).argmax(1) for some in queries.split(_QUERIES_AT_ONCE)])
    first_pair = query_ids * len(queries)
    return torch.isin(first_pair + answer_ids[nearest], first_pair + answer_ids).to(queries.dtype).mean()
