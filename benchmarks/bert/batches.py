"""Samples laid side by side in one padded batch, with what the loss and the metric need to leave the padding out."""

from bisect import bisect_left, insort
from dataclasses import replace

import numpy as np
import torch

from mlperf_train.benchmarks.bert.shapes import ROW_COUNTS_AS, BatchShape, Grid, shape_for_rows, shapes_for_samples
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample

IGNORED = -100  # The label of a slot that holds no word or no sample. torch's cross-entropy leaves it out.

_Rows = list[list[int]]  # The numbers of the samples in each row.


def batch_of_samples(samples: list[Sample], grid: Grid, longest: int, shape: BatchShape | None = None) -> Batch:
    """In `shape`, or else in the smallest shape that holds them."""
    lengths = [len(sample["tokens"]) for sample in samples]
    rows = _best_fit(lengths, grid.positions) if grid.whole_rows else []
    needed = len(rows) * grid.positions if grid.whole_rows else sum(lengths)
    shape = shape or next(each for each in shapes_for_samples(grid, len(samples), longest) if each.tokens >= needed)
    spans = _in_rows(rows, lengths, shape, grid.positions) if grid.whole_rows else _end_to_end(lengths, shape)
    return _fill(samples, *spans, shape, counts_as=len(samples))


def batch_of_rows(rows: list[list[Sample]], grid: Grid, most_words: int) -> Batch:
    samples, shape = [sample for row in rows for sample in row], shape_for_rows(grid, len(rows), most_words)
    numbers, lengths = iter(range(len(samples))), [len(sample["tokens"]) for sample in samples]
    spans = _in_rows([[next(numbers) for _ in row] for row in rows], lengths, shape, grid.positions)
    return _fill(samples, *spans, shape, counts_as=ROW_COUNTS_AS * len(rows))


def _best_fit(lengths: list[int], width: int) -> _Rows:
    """Longest first, each into the fullest row that has room for it."""
    rows: _Rows = []
    rooms: list[tuple[int, int]] = []  # Free tokens and the row's number, in ascending order.
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        place = bisect_left(rooms, (lengths[number], 0))
        room, row = rooms.pop(place) if place < len(rooms) else (width, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(number)
        insort(rooms, (room - lengths[number], row))
    return rows


def _in_rows(rows: _Rows, lengths: list[int], shape: BatchShape, width: int) -> tuple[list[int], list[int]]:
    """Where each sample begins, and where each stretch of padding does."""
    firsts, padding = [0] * len(lengths), []
    for index, start in enumerate(range(0, shape.tokens, width)):
        for number in rows[index] if index < len(rows) else ():
            firsts[number] = start
            start += lengths[number]
        padding.append(start)
    return firsts, padding


def _end_to_end(lengths: list[int], shape: BatchShape) -> tuple[list[int], list[int]]:
    """The padding is shared out over all spare sequences, since attention costs the square of a length."""
    *firsts, end = np.cumsum([0, *lengths]).tolist()
    spare = shape.sequences - len(lengths)
    return firsts, [end + (shape.tokens - end) * part // spare for part in range(spare)]


def _fill(samples: list[Sample], firsts: list[int], padding: list[int], shape: BatchShape, counts_as: int) -> Batch:
    """`counts_as` is what the batch adds to the global batch size. A sample with no masked word adds to no mean."""
    next_sentence = [sample["next_sentence"] if len(sample["masked"]) else IGNORED for sample in samples]
    predicting = len(samples) - next_sentence.count(IGNORED)
    counted = counts_as * predicting / max(1, len(samples))
    words = sum(len(sample["masked"]) for sample in samples)
    while shape.masked < words:  # Masked more densely than the official data. Doubling keeps such shapes few.
        shape = replace(shape, masked=2 * shape.masked)
    tokens, positions, segments = np.zeros((3, shape.tokens), np.int64)
    masked, labels, owners = np.zeros((3, shape.masked), np.int64)
    labels[words:], slot = IGNORED, 0
    for number, (sample, first) in enumerate(zip(samples, firsts, strict=True)):
        span, slots = slice(first, first + len(sample["tokens"])), slice(slot, slot := slot + len(sample["masked"]))
        tokens[span], segments[span], positions[span] = sample["tokens"], sample["segments"], range(span.stop - first)
        masked[slots], labels[slots], owners[slots] = sample["masked"], sample["labels"], number
        masked[slots] += first  # Only now, since the stored type may be too narrow.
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
        # They turn each of the two summed losses into its mean, times the samples. The 1e-5 is the reference's.
        "loss_weights": np.array([counted / (words + 1e-5), counted / max(1, predicting)], np.float32),
        "counted": np.array([counted], np.float32),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
