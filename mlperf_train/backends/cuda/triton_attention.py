"""Attention within packed sequences, with dropout, in Triton.

Flash attention spends more on drawing a random number for each score than on the softmax. Here each token has two
random odd keys for each head, and a score is dropped if its query's key times its key's key, modulo 2^32, is small.
An odd factor only permutes the odd numbers, so the draws along any row or column are independent.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

HEAD_SIZES = (16, 32, 64, 128)
# Tokens that a program owns, tokens that it takes in each turn, warps and pipeline stages; tuned on an H100.
TILES = {"forward": (64, 32, 4, 3), "queries": (64, 32, 4, 3), "keys": (128, 32, 4, 3)}


def packed_attention(qkv: Tensor, boundaries: Tensor, longest: int, dropout: float) -> Tensor:
    return attend(qkv, boundaries, draw_keys(qkv) if dropout else None, longest, dropout)[0]


def draw_keys(qkv: Tensor) -> Tensor:
    tokens, _, heads, _ = qkv.shape
    return torch.randint(-(2**30), 2**30, (2, heads, tokens), dtype=torch.int32, device=qkv.device) * 2 + 1


@torch.library.custom_op("mlperf_train::attend", mutates_args=())
def attend(qkv: Tensor, boundaries: Tensor, keys: Tensor | None, longest: int, dropout: float) -> tuple[Tensor, Tensor]:
    """Also gives the base-2 logarithm of each softmax's sum."""
    output, log_sums = _outputs(qkv)
    _launch(_forward, "forward", qkv, boundaries, keys, longest, dropout, output, log_sums)
    return output, log_sums


@torch.library.custom_op("mlperf_train::attend_backward", mutates_args=())
def _attend_backward(
    qkv: Tensor,
    boundaries: Tensor,
    keys: Tensor | None,
    longest: int,
    dropout: float,
    output: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
) -> Tensor:
    gradient, deltas = qkv.new_empty(qkv.shape), torch.empty_like(log_sums)
    shared = qkv, boundaries, keys, longest, dropout, log_sums, upstream.contiguous(), deltas, gradient
    _launch(_query_gradient, "queries", *shared, output)  # Each pass owns what it writes, so neither needs atomics.
    _launch(_key_value_gradient, "keys", *shared)
    return gradient


def _outputs(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, _three, heads, size = qkv.shape
    return qkv.new_empty(tokens, heads, size), qkv.new_empty(heads, tokens, dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.numbers = inputs[3:]


def _backward(context: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = context.saved_tensors
    return _attend_backward(*saved[:3], *context.numbers, *saved[3:], upstream), None, None, None, None


attend.register_fake(_outputs)
attend.register_autograd(_backward, setup_context=_remember)
_attend_backward.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))


def _launch(
    kernel: Any,
    name: str,
    qkv: Tensor,
    boundaries: Tensor,
    keys: Tensor | None,
    longest: int,
    dropout: float,
    *tensors: Tensor,
) -> None:
    (tokens, _, heads, size), (own, turn, warps, stages) = qkv.shape, TILES[name]
    threshold = min(round(dropout * 2**32), 2**32 - 1) - 2**31
    kernel[triton.cdiv(longest, own), heads, len(boundaries) - 1](
        qkv.contiguous(), boundaries, None if keys is None else keys.contiguous(), *tensors, tokens,
        heads, size, size**-0.5, threshold, 1 / (1 - dropout), own, turn, num_warps=warps, num_stages=stages,
    )  # fmt: skip


@triton.jit
def _tile(tensor, tokens, stride: tl.constexpr, SIZE: tl.constexpr):
    return tensor + tokens[:, None] * stride + tl.arange(0, SIZE)


@triton.jit
def _load(tensor, tokens, stop, stride: tl.constexpr, SIZE: tl.constexpr):
    return tl.load(_tile(tensor, tokens, stride, SIZE), tokens[:, None] < stop, 0.0)


@triton.jit
def _drop(values, keys, row_keys, column_keys, columns, stop, THRESHOLD: tl.constexpr):
    if keys is not None:
        products = row_keys[:, None] * tl.load(keys + column_keys + columns, columns < stop, 1)[None, :]
        values = tl.where(products >= THRESHOLD, values, 0.0)
    return values


@triton.jit
def _forward(
    qkv, boundaries, keys, output, log_sums, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
    THRESHOLD: tl.constexpr, GAIN: tl.constexpr, OWN: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(boundaries + sequence), tl.load(boundaries + sequence + 1)
    if start + tl.program_id(0) * OWN >= stop:
        return
    WIDTH: tl.constexpr = HEADS * SIZE
    qkv += head * SIZE
    rows = start + tl.program_id(0) * OWN + tl.arange(0, OWN)
    query = _load(qkv, rows, stop, 3 * WIDTH, SIZE)
    row_keys = rows if keys is None else tl.load(keys + head * tokens + rows, rows < stop, 1)
    largest, sums = tl.full([OWN], -float("inf"), tl.float32), tl.zeros([OWN], tl.float32)
    attended = tl.zeros([OWN, SIZE], tl.float32)
    for first in range(start, stop, TURN):
        columns = first + tl.arange(0, TURN)
        scores = tl.dot(query, _load(qkv + WIDTH, columns, stop, 3 * WIDTH, SIZE).T)
        scores = scores * (SCALE * 1.44269504) + tl.where(columns < stop, 0.0, -float("inf"))[None, :]
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        largest, sums = new_largest, sums * shrink + tl.sum(weights, 1)
        weights = _drop(weights, keys, row_keys, (HEADS + head) * tokens, columns, stop, THRESHOLD)
        value = _load(qkv + 2 * WIDTH, columns, stop, 3 * WIDTH, SIZE)
        attended = tl.dot(weights.to(value.dtype), value, attended * shrink[:, None])
    tl.store(_tile(output + head * SIZE, rows, WIDTH, SIZE), attended * (GAIN / sums)[:, None], rows[:, None] < stop)
    tl.store(log_sums + head * tokens + rows, largest + tl.log2(sums), rows < stop)


@triton.jit
def _query_gradient(
    qkv, boundaries, keys, log_sums, upstream, deltas, gradient, output, tokens, HEADS: tl.constexpr,
    SIZE: tl.constexpr, SCALE: tl.constexpr, THRESHOLD: tl.constexpr, GAIN: tl.constexpr, OWN: tl.constexpr,
    TURN: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(boundaries + sequence), tl.load(boundaries + sequence + 1)
    if start + tl.program_id(0) * OWN >= stop:
        return
    WIDTH: tl.constexpr = HEADS * SIZE
    qkv += head * SIZE
    rows = start + tl.program_id(0) * OWN + tl.arange(0, OWN)
    query, errors = _load(qkv, rows, stop, 3 * WIDTH, SIZE), _load(upstream + head * SIZE, rows, stop, WIDTH, SIZE)
    delta = tl.sum(errors.to(tl.float32) * _load(output + head * SIZE, rows, stop, WIDTH, SIZE), 1) / GAIN
    tl.store(deltas + head * tokens + rows, delta, rows < stop)
    log_sum = tl.load(log_sums + head * tokens + rows, rows < stop, 0.0)
    row_keys = rows if keys is None else tl.load(keys + head * tokens + rows, rows < stop, 1)
    total = tl.zeros([OWN, SIZE], tl.float32)
    for first in range(start, stop, TURN):
        columns = first + tl.arange(0, TURN)
        key = _load(qkv + WIDTH, columns, stop, 3 * WIDTH, SIZE)
        weights = tl.exp2(tl.minimum(tl.dot(query, key.T) * (SCALE * 1.44269504) - log_sum[:, None], 0.0))
        slopes = tl.dot(errors, _load(qkv + 2 * WIDTH, columns, stop, 3 * WIDTH, SIZE).T)
        slopes = _drop(slopes, keys, row_keys, (HEADS + head) * tokens, columns, stop, THRESHOLD)
        # A column past the end has a key of zeros, and so adds nothing.
        total = tl.dot((weights * (slopes - delta[:, None])).to(key.dtype), key, total)
    tl.store(_tile(gradient + head * SIZE, rows, 3 * WIDTH, SIZE), total * (SCALE * GAIN), rows[:, None] < stop)


@triton.jit
def _key_value_gradient(
    qkv, boundaries, keys, log_sums, upstream, deltas, gradient, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr,
    SCALE: tl.constexpr, THRESHOLD: tl.constexpr, GAIN: tl.constexpr, OWN: tl.constexpr, TURN: tl.constexpr,
):  # fmt: skip
    """Its rows are keys and its columns queries."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(boundaries + sequence), tl.load(boundaries + sequence + 1)
    if start + tl.program_id(0) * OWN >= stop:
        return
    WIDTH: tl.constexpr = HEADS * SIZE
    qkv += head * SIZE
    rows = start + tl.program_id(0) * OWN + tl.arange(0, OWN)
    key, value = _load(qkv + WIDTH, rows, stop, 3 * WIDTH, SIZE), _load(qkv + 2 * WIDTH, rows, stop, 3 * WIDTH, SIZE)
    row_keys = rows if keys is None else tl.load(keys + (HEADS + head) * tokens + rows, rows < stop, 1)
    key_total, value_total = tl.zeros([OWN, SIZE], tl.float32), tl.zeros([OWN, SIZE], tl.float32)
    for first in range(start, stop, TURN):
        columns = first + tl.arange(0, TURN)
        query = _load(qkv, columns, stop, 3 * WIDTH, SIZE)
        errors = _load(upstream + head * SIZE, columns, stop, WIDTH, SIZE)
        log_sum = tl.load(log_sums + head * tokens + columns, columns < stop, 0.0)
        weights = tl.exp2(tl.dot(key, query.T) * (SCALE * 1.44269504) - log_sum[None, :])
        kept = _drop(weights, keys, row_keys, head * tokens, columns, stop, THRESHOLD)
        value_total = tl.dot(kept.to(errors.dtype), errors, value_total)
        delta = tl.load(deltas + head * tokens + columns, columns < stop, 0.0)
        slopes = kept * tl.dot(value, errors.T) - weights * delta[None, :]
        key_total = tl.dot(slopes.to(query.dtype), query, key_total)
    gradient += head * SIZE
    tl.store(_tile(gradient + WIDTH, rows, 3 * WIDTH, SIZE), key_total * (SCALE * GAIN), rows[:, None] < stop)
    tl.store(_tile(gradient + 2 * WIDTH, rows, 3 * WIDTH, SIZE), value_total * GAIN, rows[:, None] < stop)
