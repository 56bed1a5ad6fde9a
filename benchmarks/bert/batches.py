"""Check samples and concatenate them into one padded batch, whose padding the loss and the metric ignore."""

from bisect import bisect_left, insort
from dataclasses import replace

import numpy as np
import torch

from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.benchmarks.bert.shapes import ROW_COUNTS_AS, BatchShape, Grid, shape_for_rows, shapes_for_samples
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample
from mlperf_train.errors import InputError

IGNORED = -100  # The label of an unused word or sample slot. torch's cross-entropy ignores it.

_Rows = list[list[int]]  # The indices of the samples in each row.


def check_sample(sample: Sample, shape: BertShape) -> None:
    """Report a sample that does not fit the model before it reaches the device."""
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


def batch_of_samples(samples: list[Sample], grid: Grid, longest: int, shape: BatchShape | None = None) -> Batch:
    """Build a batch in `shape`, or by default in the smallest shape that holds the samples."""
    lengths = [len(sample["tokens"]) for sample in samples]
    rows = _best_fit(lengths, grid.positions) if grid.whole_rows else []
    needed = len(rows) * grid.positions if grid.whole_rows else sum(lengths)
    shape = shape or next(each for each in shapes_for_samples(grid, len(samples), longest) if each.tokens >= needed)
    spans = _in_rows(rows, lengths, shape, grid.positions) if grid.whole_rows else _end_to_end(lengths, shape)
    return _fill(samples, *spans, shape, counts_as=len(samples))


def batch_of_rows(rows: list[list[Sample]], grid: Grid, max_masked: int) -> Batch:
    samples, shape = [sample for row in rows for sample in row], shape_for_rows(grid, len(rows), max_masked)
    numbers, lengths = iter(range(len(samples))), [len(sample["tokens"]) for sample in samples]
    spans = _in_rows([[next(numbers) for _ in row] for row in rows], lengths, shape, grid.positions)
    return _fill(samples, *spans, shape, counts_as=ROW_COUNTS_AS * len(rows))


def _best_fit(lengths: list[int], width: int) -> _Rows:
    """Put each sample, longest first, into the fullest row that has room for it."""
    rows: _Rows = []
    rooms: list[tuple[int, int]] = []  # (free tokens, row index), in ascending order.
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        place = bisect_left(rooms, (lengths[number], 0))
        room, row = rooms.pop(place) if place < len(rooms) else (width, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(number)
        insort(rooms, (room - lengths[number], row))
    return rows


def _in_rows(rows: _Rows, lengths: list[int], shape: BatchShape, width: int) -> tuple[list[int], list[int]]:
    """Return the start of each sample, and the start of each row's padding."""
    firsts, padding = [0] * len(lengths), []
    for index, start in enumerate(range(0, shape.tokens, width)):
        for number in rows[index] if index < len(rows) else ():
            firsts[number] = start
            start += lengths[number]
        padding.append(start)
    return firsts, padding


def _end_to_end(lengths: list[int], shape: BatchShape) -> tuple[list[int], list[int]]:
    """Like `_in_rows`, but spread the padding over all spare sequences, since attention is quadratic in length."""
    *firsts, end = np.cumsum([0, *lengths]).tolist()
    spare = shape.sequences - len(lengths)
    return firsts, [end + (shape.tokens - end) * part // spare for part in range(spare)]


def _fill(samples: list[Sample], firsts: list[int], padding: list[int], shape: BatchShape, counts_as: int) -> Batch:
    """Build a batch that counts as `counts_as` samples. A sample with no masked word is left out of the loss."""
    next_sentence = [sample["next_sentence"] if len(sample["masked"]) else IGNORED for sample in samples]
    predicting = len(samples) - next_sentence.count(IGNORED)
    counted = counts_as * predicting / max(1, len(samples))
    words = sum(len(sample["masked"]) for sample in samples)
    while shape.masked < words:  # The data has more masks than the official set. Doubling keeps the shapes few.
        shape = replace(shape, masked=2 * shape.masked)
    tokens, positions, segments = np.zeros((3, shape.tokens), np.int64)
    masked, labels, owners = np.zeros((3, shape.masked), np.int64)
    labels[words:], slot = IGNORED, 0
    for number, (sample, first) in enumerate(zip(samples, firsts, strict=True)):
        span, slots = slice(first, first + len(sample["tokens"])), slice(slot, slot := slot + len(sample["masked"]))
        tokens[span], segments[span], positions[span] = sample["tokens"], sample["segments"], range(span.stop - first)
        masked[slots], labels[slots], owners[slots] = sample["masked"], sample["labels"], number
        masked[slots] += first  # Add after the copy, since the stored integer type could overflow.
    starts, unused = sorted(firsts + padding), shape.samples - len(samples)
    arrays = {
        "tokens": tokens,
        "positions": positions,
        "segments": segments,
        "boundaries": np.array(starts + [shape.tokens] * (shape.sequences + 1 - len(starts)), np.int32),
        "masked": masked,
        "labels": labels,
        "masked_sample": owners,
        "firsts": np.array(firsts + [0] * unused, np.int64),
        "next_sentence": np.array(next_sentence + [IGNORED] * unused, np.int64),
        # These turn each summed loss into its mean times the sample count. The 1e-5 comes from the reference.
        "loss_weights": np.array([counted / (words + 1e-5), counted / max(1, predicting)], np.float32),
        "counted": np.array([counted], np.float32),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
