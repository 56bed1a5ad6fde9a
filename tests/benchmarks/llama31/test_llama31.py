"""Llama 3.1 pretraining against transformers, and the ways in which it could depart from the reference."""

from itertools import islice

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mlperf_train.benchmarks.llama31.schedule import closed_division_breaches, schedule_of
from mlperf_train.benchmarks.llama31.settings import SIZES
from mlperf_train.benchmarks.llama31.shape import llama31_shape
from mlperf_train.benchmarks.llm.model import Llama
from mlperf_train.ops.kernels import Kernels
from tests.support.assets import LLAMA31_ROPE, stock_llama
from tests.support.helpers import make_benchmark, make_stepper, read_all, relative_error, settings_of

SIZES_OF_TINY = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 96}


def stock_llama31(**changes):
    return stock_llama(
        **SIZES_OF_TINY | {"rope_parameters": dict(LLAMA31_ROPE), "max_position_embeddings": 2**17} | changes
    )


def stock_losses(stock, rows):
    logits = stock(input_ids=rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), rows[:, 1:], reduction="none").mean(1)


def schedule(size, batch, **settings):
    return schedule_of(settings_of("llama31", {"MODEL_SIZE": size} | settings), batch)


def test_loss_and_gradients_match_transformers_with_scaled_rope(tiny, tmp_path):
    """Rows are long enough for the scaling to count, and a head has frequencies in all three of its bands."""
    stock = stock_llama31()
    stock.save_pretrained(tmp_path)
    benchmark = make_benchmark("llama31", tiny["llama31"] | {"MODEL": tmp_path, "SEQ_LENGTH": 300, "VAL_SAMPLES": 1})
    assert benchmark.inputs.shape == make_benchmark("llama31", tiny["llama31"]).inputs.shape
    model, batch = make_stepper(benchmark).model, benchmark.collate(read_all(benchmark.inputs.train), None)
    loss, expected = benchmark.loss(model, batch), stock_losses(stock, batch["labels"]).sum()
    assert relative_error(loss, expected) < 1e-6
    (loss + expected).backward()
    layer, block = stock.model.layers[0], model.blocks[0]
    attention = layer.self_attn
    pairs = [
        (model.llama.embedding, [stock.model.embed_tokens]),
        (model.llama.head, [stock.lm_head]),
        (block.qkv, [attention.q_proj, attention.k_proj, attention.v_proj]),
        (block.gate_up, [layer.mlp.gate_proj, layer.mlp.up_proj]),
        (block.attention_norm, [layer.input_layernorm]),
    ]
    for ours, theirs in pairs:
        assert relative_error(ours.weight.grad, torch.cat([part.weight.grad for part in theirs])) < 1e-4
    plain = stock_llama31(rope_parameters={"rope_type": "default", "rope_theta": 500_000.0})
    stock_losses(plain, batch["labels"]).sum().backward()
    assert relative_error(model.llama.embedding.weight.grad, plain.model.embed_tokens.weight.grad) > 1e-2


def test_a_whole_run_follows_transformers_under_the_references_recipe(tiny, train, tmp_path, monkeypatch):
    """The weights depend on clipping, epsilon, the betas, each step's rate and the norms' lack of weight decay."""
    stock = stock_llama31()
    stock.save_pretrained(tmp_path / "start")
    settings = tiny["llama31"] | {"MODEL": tmp_path / "start", "SAVE_DIR": tmp_path / "end", "OPT_LR_DECAY_STEPS": 3}
    benchmark, seen = make_benchmark("llama31", settings), []
    collate = type(benchmark).collate

    def spy(self, samples, seeds):
        batch = collate(self, samples, seeds)
        seen.extend(batch["labels"] if seeds else [])
        return batch

    monkeypatch.setattr(type(benchmark), "collate", spy)
    result = train("llama31", settings)
    norms = [parameter for name, parameter in stock.named_parameters() if "norm" in name]
    others = [parameter for name, parameter in stock.named_parameters() if "norm" not in name]
    groups = [{"params": norms, "weight_decay": 0}, {"params": others, "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    for rows, rate in zip(torch.stack(seen).split(4), (0.005, 0.01, 0.0055, 0.001), strict=True):
        optimizer.zero_grad()
        stock_losses(stock, rows).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0) > 1
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    held_out = collate(benchmark, read_all(benchmark.inputs.evaluation), None)["labels"]
    assert result.curve()[-1] == pytest.approx(stock_losses(stock, held_out).mean().item(), rel=1e-5)
    saved = load_file(next((tmp_path / "end").glob("*.safetensors")))
    for name, expected in stock.named_parameters():
        assert relative_error(saved[name], expected) < 5e-5, name


def test_weights_trained_from_scratch_load_in_transformers(tiny, train, tmp_path):
    result = train("llama31", tiny["llama31"] | {"SAVE_DIR": tmp_path / "saved"})
    stock, report = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values()) and stock.config.rope_parameters == LLAMA31_ROPE
    benchmark = make_benchmark("llama31", tiny["llama31"])
    held_out = benchmark.collate(read_all(benchmark.inputs.evaluation), None)["labels"]
    assert result.curve()[-1] == pytest.approx(stock_losses(stock, held_out).mean().item(), rel=1e-5)


def test_a_checkpoint_is_cut_to_its_first_rows_and_layers(tiny, tmp_path):
    stock_llama31(vocab_size=32_100).save_pretrained(tmp_path)
    settings = {"MODEL": tmp_path, "MODEL_SIZE": "405b", "VOCAB_SIZE": "", "OVERWRITTEN_NUM_LAYERS": 3}
    benchmark = make_benchmark("llama31", tiny["llama31"] | settings)
    stock = transformers.LlamaForCausalLM.from_pretrained(tmp_path, num_hidden_layers=3)
    stock.lm_head.weight.data = stock.lm_head.weight.data[:32_000]
    batch = benchmark.synthetic_batch(2, torch.Generator().manual_seed(0))
    found = benchmark.loss(make_stepper(benchmark).model, batch)
    assert relative_error(found, stock_losses(stock, batch["labels"]).sum()) < 1e-6


def test_random_weights_have_the_references_spread(tiny):
    model = make_stepper(make_benchmark("llama31", tiny["llama31"])).model
    for name, parameter in model.named_parameters():
        if "norm" in name:
            assert (parameter == 1).all()
        else:
            spread = 0.02 / 8**0.5 if "attention_output" in name or "down" in name else 0.02
            assert parameter.std().item() == pytest.approx(spread, rel=0.06), name


@pytest.mark.parametrize(("size", "parameters"), [("8b", 8_030_261_248), ("405b", 402_699_272_192)])
def test_the_official_models_have_their_parameter_counts(size, parameters):
    with torch.device("meta"):
        model = Llama(llama31_shape(SIZES[size]), Kernels(), recompute=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def test_the_cosine_ends_at_the_rules_horizon_wherever_the_run_stops():
    rate = schedule("8b", 32, LR=8e-4, WARMUP_STEPS=96, MAX_STEPS=6000).rate
    expected = [8e-4 / 97, 8e-4, 4.4e-4, 8e-5, 8e-5]
    assert [rate(step) for step in (0, 96, 600_048, 1_200_000, 1_500_000)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("batch", "rate", "warmup", "first_samples"),
    [(1152, 8e-5, 8000, 276_480), (2304, 1.6e-4, 4000, 331_776), (1280, 8.8889e-5, 7200, 307_200)],
)
def test_405b_follows_its_global_batch(batch, rate, warmup, first_samples):
    found = schedule("405b", batch)
    assert (found.base_rate, found.warmup_steps) == (pytest.approx(rate, rel=1e-5), warmup)
    assert (found.horizon, found.first_evaluation * batch) == (warmup * 150, first_samples)
    assert schedule("405b", batch, OPT_LR_DECAY_STEPS=1_200_000) == found


def test_the_cadence_rounds_up_to_whole_steps(tiny):
    benchmark = make_benchmark("llama31", tiny["llama31"] | {"VAL_CHECK_INTERVAL": ""}, replicas=9)
    assert list(islice(benchmark.evaluation_steps(), 2)) == [342, 684]


@pytest.mark.parametrize(
    ("size", "batch", "settings", "causes"),
    [
        ("8b", 32, {"LR": 8e-4, "MIN_LR": 8e-5, "WARMUP_STEPS": 96, "MAX_STEPS": 1_200_000}, []),
        ("8b", 16, {"MIN_LR": 0}, ["MIN_LR"]),
        ("8b", 16, {"MAX_STEPS": 20_000}, ["MAX_STEPS"]),
        ("8b", 16, {"OPT_LR_DECAY_STEPS": 20_000}, ["OPT_LR_DECAY_STEPS", "MAX_STEPS"]),
        *[("405b", batch, {"MAX_STEPS": 600}, []) for batch in (448, 896, 960, 1008, 1152, 1280, 1536)],
        ("405b", 1280, {"LR": 8.889e-5}, ["LR"]),
        ("405b", 1152, {"WARMUP_STEPS": 100, "MIN_LR": 1e-6}, ["WARMUP_STEPS", "MIN_LR"]),
    ],
)
def test_what_the_closed_division_allows(size, batch, settings, causes):
    breaches = closed_division_breaches(settings_of("llama31", {"MODEL_SIZE": size} | settings), batch)
    assert [breach.partition(":")[0] for breach in breaches] == causes


def test_a_batch_at_which_the_checker_accepts_no_rate_is_named():
    batch = next(batch for batch in range(1152, 9216) if batch * 8e-5 / 1152 * 1152 != batch * 8e-5)
    [breach] = closed_division_breaches(settings_of("llama31", {"MODEL_SIZE": "405b"}), batch)
    assert f"accepts no rate at a global batch of {batch}" in breach


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"MODEL_SIZE": "70b"}, "8b, 405b"),
        ({"MBS": 3}, "MINIBS=4"),
        ({"HIDDEN_SIZE": 72}, "twice NUM_HEADS=8"),
        ({"NUM_KV_HEADS": 3}, "NUM_KV_HEADS=3"),
        ({"WARMUP_STEPS": 9, "OPT_LR_DECAY_STEPS": 9}, "WARMUP_STEPS=9"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny, train, settings, words):
    train("llama31", tiny["llama31"] | settings).assert_refused(words)


def test_405b_without_weights_and_weights_of_another_shape_are_refused(tiny, train, tmp_path):
    data = {name: tiny["llama31"][name] for name in ("DATADIR", "SEQ_LENGTH", "VAL_SAMPLES", "DEVICE")}
    train("llama31", data | {"MODEL_SIZE": "405b"}).assert_refused("MODEL is not set", "Llama-3.1-405B")
    stock_llama31().save_pretrained(tmp_path / "model")
    for name, value in {"OVERWRITTEN_NUM_LAYERS": 5, "FFN_SIZE": 64}.items():
        train("llama31", tiny["llama31"] | {"MODEL": tmp_path / "model", name: value}).assert_refused(f"{name}={value}")
    train("llama31", tiny["llama31"] | {"MODEL": tmp_path / "model", "VOCAB_SIZE": 97}).assert_refused("97")
