"""The head in FP8, against torch's cross-entropy in fp32."""

from functools import partialmethod

import pytest
import torch
import torch.nn.functional as F

from mlperf_train.backends.select import open_backend
from mlperf_train.ops.chunked_loss import chunked_cross_entropy
from mlperf_train.ops.fp8 import E4M3, E5M2, cast_both_ways
from mlperf_train.ops.fp8_head import new_token_losses
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from tests.support.assets import stock_llama
from tests.support.helpers import NO_DROPOUT, relative_error, settings_of

FP8_HEAD = {"FP8": 1, "FP8_HEAD": 1}


def in_fp8(max_logits=2**25, both_ways=cast_both_ways):
    kernels = Kernels()
    kernels.fp8_head, kernels.max_logits = both_ways, max_logits
    return kernels


def both_losses(kernels, tokens, words, width=32, trained=True, compile=None, device="cpu", dtype=torch.float32):
    """Return our loss and its gradients, then torch's. Only the first 16 words are targets."""
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
    head = (torch.randn(words, width, device=device) / width**0.5).requires_grad_(trained)
    targets, weights = torch.randint(16, (tokens,), device=device), torch.rand(tokens, device=device).round() / 1e6
    losses = new_token_losses(kernels, words, width)
    if compile:
        compile(losses)
    ours = chunked_cross_entropy(hidden, head, targets, weights, kernels, losses)[0]
    theirs = F.cross_entropy(hidden.float() @ head.T, targets, reduction="none") @ weights
    return [(loss, *torch.autograd.grad(loss * 3, [hidden, head][: 1 + trained])) for loss in (ours, theirs)]


def assert_close_in_fp8(ours, theirs):
    loss, *gradients = map(relative_error, ours, theirs)
    assert loss < 0.01 and all(0.01 < error < 0.1 for error in gradients), (loss, gradients)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("tokens", "max_logits"), [(64, 2**25), (75, 20 * 256)])
def test_the_loss_and_its_gradients(tokens, max_logits, trained):
    assert_close_in_fp8(*both_losses(in_fp8(max_logits), tokens, 256, trained=trained))


def test_the_probabilities_of_a_large_vocabulary_do_not_underflow():
    ours, theirs = (results[2][16:] for results in both_losses(in_fp8(), 16, 128_256, width=16))
    assert relative_error(ours, theirs) < 0.1
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 0.4


def test_three_products_are_in_fp8_and_the_head_is_cast_once(monkeypatch):
    casts, products, multiply = [], [], torch._scaled_mm

    def both_ways(matrix, *others):
        casts.append(matrix.shape)
        return cast_both_ways(matrix, *others)

    def record(left, right, *others, **options):
        assert left.is_contiguous() and right.T.is_contiguous()  # cuBLAS takes no other layout.
        products.append((left.dtype, right.dtype))
        return multiply(left, right, *others, **options)

    monkeypatch.setattr(torch, "_scaled_mm", record)
    both_losses(in_fp8(16 * 256, both_ways), 64, 256)
    assert products == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)] * 4 and casts.count((256, 32)) == 1


@torch.no_grad()
def test_evaluation_keeps_the_plain_head():
    kernels, hidden, head = in_fp8(), torch.randn(16, 32), torch.randn(64, 32, requires_grad=True)
    targets, losses = torch.arange(16), new_token_losses(kernels, 64, 32)
    found = chunked_cross_entropy(hidden, head, targets, torch.ones(16), kernels, losses)[1]
    assert relative_error(found, F.cross_entropy(hidden @ head.T, targets, reduction="none")) < 1e-6


@pytest.mark.slow
def test_inductor_compiles_it():
    assert_close_in_fp8(*both_losses(in_fp8(32 * 256), 64, 256, compile=lambda losses: losses.compile(fullgraph=True)))


@pytest.mark.slow
def test_a_run_compiles_it_before_the_clock(aligned, train, on_marker, monkeypatch):
    graphs, settings = [], aligned["llama31"] | FP8_HEAD | {"OVERWRITTEN_NUM_LAYERS": 1}
    expected = train("llama31", settings).curve()

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend=record))
    on_marker("run_start", lambda: graphs.append("clock"))
    assert train("llama31", settings | {"COMPILE": 1}).curve() == pytest.approx(expected, abs=0.03)
    assert graphs[-1] == "clock"
    assert [code.count("torch._scaled_mm(") for code in graphs if "log_softmax" in code] == [3, 0]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama31", "llama_lora"])
def test_a_run_follows_one_with_the_plain_head(aligned, train, tmp_path, family):
    settings = aligned[family] | NO_DROPOUT[family] | {"FP8": 1}
    if family == "llama_lora":
        stock_llama(vocab_size=112).save_pretrained(tmp_path / "base")
        settings["MODEL"] = tmp_path / "base"
    plain, found = (train(family, settings | {"FP8_HEAD": flag}).curve() for flag in (0, 1))
    assert found != plain and found == pytest.approx(plain, rel=0.02)


def test_it_has_no_effect_without_fp8_and_rejects_other_sizes(aligned, train):
    settings = aligned["llama31"] | {"VOCAB_SIZE": 1000}
    assert train("llama31", settings | {"FP8_HEAD": 1}).curve() == train("llama31", settings).curve()
    train("llama31", settings | FP8_HEAD).assert_refused("FP8_HEAD=1", "multiples of 16", 1000)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [0, 1])
@pytest.mark.parametrize("trained", [False, True])
def test_the_head_on_a_gpu(compiled, trained):
    backend = open_backend(settings_of("llama31", FP8_HEAD | {"DEVICE": "cuda", "COMPILE": compiled}), Placement())
    backend.kernels.max_logits = 2**26
    compile = (lambda losses: backend.compile(losses, one_shape=True)) if compiled else None
    ours, theirs = both_losses(backend.kernels, 1000, 128_256, 256, trained, compile, "cuda", torch.bfloat16)
    assert_close_in_fp8(ours, theirs)
    assert not trained or relative_error(ours[2][16:], theirs[2][16:]) < 0.1
