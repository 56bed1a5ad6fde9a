"""Llama and LoRA against transformers and peft, and the ways in which they could depart from the reference."""

import json
import shutil
from itertools import islice
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mlperf_train.benchmarks.llama_lora.benchmark import LlamaLoraBenchmark
from mlperf_train.benchmarks.llm.checkpoint import find_llama
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.benchmarks.llm.slices import model_slices
from mlperf_train.benchmarks.llm.weights import LlamaSpec
from mlperf_train.ops.chunked_loss import TokenLosses, chunked_cross_entropy
from mlperf_train.ops.kernels import Kernels
from mlperf_train.weights.slices import trained_tensors
from tests.support.assets import llama_rows, row_losses, stock_llama, write_parquet
from tests.support.helpers import load_llama, make_benchmark, make_stepper, read_all, relative_error, settings_of

QKV = ("q_proj", "k_proj", "v_proj")


class Columns(nn.Module):
    """Stands in for q_proj, k_proj or v_proj, so that peft can adapt one fused matrix as the reference does."""

    def __init__(self, attention, first, width):
        super().__init__()
        self.project = lambda x: attention.qkv_proj(x)[..., first : first + width]

    def forward(self, x):
        return self.project(x)


def fuse_qkv(stock):
    for layer in stock.model.layers:
        attention, first = layer.self_attn, 0
        matrices = [getattr(attention, name).weight for name in QKV]
        attention.qkv_proj = nn.Linear(matrices[0].shape[1], sum(map(len, matrices)), bias=False)
        attention.qkv_proj.weight.data = torch.cat(matrices)
        for name, matrix in zip(QKV, matrices, strict=True):
            setattr(attention, name, Columns(attention, first, len(matrix)))
            first += len(matrix)
    return stock


def adapters(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True, "rope_theta": 500.0, "head_dim": 8}])
def test_loss_and_all_gradients_match_transformers(tmp_path, monkeypatch, changes):
    """Rows hold end-of-text tokens, and are longer than the config's positions, where RoPE scaling would set in."""
    monkeypatch.setattr(Kernels, "max_logits", 1000)
    stock = stock_llama(max_position_embeddings=8, **changes)
    stock.save_pretrained(tmp_path)
    checkpoint, shape = find_llama(str(tmp_path), "")
    spec = LlamaSpec(shape, 0, False, checkpoint)
    model = load_llama(spec)
    rows = llama_rows(3, 0, hide_prompts=True)
    tokens = torch.tensor(rows["input_ids"])
    assert (tokens == stock.config.eos_token_id).any()
    assert relative_error(model.hidden_states(tokens), stock.model(tokens).last_hidden_state.flatten(0, 1)) < 1e-5
    (total, losses), expected = model.requires_grad_()(tokens, torch.tensor(rows["labels"])), row_losses(stock, rows)
    assert relative_error(losses, expected) < 1e-6
    (total / 3 + expected.mean()).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    for name, gradient in trained_tensors(model_slices(model)):
        assert relative_error(gradient, stock.get_parameter(name).grad) < 2e-5, name


def test_training_follows_peft_with_one_qkv_adapter(tiny):
    benchmark = make_benchmark("llama_lora", tiny["llama_lora"] | {"LORA_DROPOUT": 0})
    stepper = make_stepper(benchmark)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["qkv_proj", "o_proj"])
    stock = peft.get_peft_model(fuse_qkv(stock_llama()), config)
    theirs = [p for name, p in sorted(adapters(stock).items(), key=lambda item: item[0].replace("o_proj", "z"))]
    pairs = list(zip(adapters(stepper.model).values(), theirs, strict=True))
    for ours, other in pairs:
        other.data.copy_(ours.data.normal_(0, 0.1))
    optimizer, gradients = torch.optim.AdamW(theirs, 1e-3, weight_decay=1e-4), []
    stepper.optimizer.register_step_pre_hook(lambda *_: gradients.append([ours.grad.clone() for ours, _ in pairs]))
    samples, rows = read_all(benchmark.inputs.train), llama_rows(13, 0)
    for first in (0, 4, 8):
        loss = stepper.step([benchmark.collate(samples[start : start + 2], None) for start in (first, first + 2)], 1e-3)
        expected = row_losses(stock, {name: column[first : first + 4] for name, column in rows.items()}).mean()
        expected.backward()
        assert nn.utils.clip_grad_norm_(theirs, 0.3) > 0.3
        assert relative_error(loss, expected) < 1e-5
        assert max(map(relative_error, gradients[-1], (other.grad for other in theirs))) < 1e-3
        optimizer.step()
        optimizer.zero_grad()
    assert max(relative_error(*pair) for pair in pairs) < 1e-4
    [ours], other = stepper.optimizer.param_groups, optimizer.defaults
    assert all(ours[name] == other[name] for name in ("betas", "eps", "weight_decay"))


def test_full_size():
    model = LlamaSpec(LlamaShape(), 0, False).skeleton(Kernels(), torch.float32)
    assert sum(parameter.numel() for parameter in model.parameters()) == 68_976_648_192
    model.add_adapters(16, 32, 0.1)
    assert sum(parameter.numel() for parameter in adapters(model).values()) == 44_564_480


def test_adapters_start_uniform_in_a_and_zero_in_b(tiny):
    found = adapters(make_stepper(make_benchmark("llama_lora", tiny["llama_lora"])).model)
    a = torch.cat([parameter.detach() for name, parameter in found.items() if name.endswith("lora_a")])
    assert 0.99 / 8 < a.abs().max() <= 1 / 8 and a.std() == pytest.approx(1 / 8 / 3**0.5, rel=0.03)
    assert not any(parameter.any() for name, parameter in found.items() if name.endswith("lora_b"))


def test_dropout_touches_only_the_adapters_input(tiny):
    benchmark = make_benchmark("llama_lora", tiny["llama_lora"] | {"LORA_DROPOUT": 0.5})
    model, batch = make_stepper(benchmark).model, benchmark.synthetic_batch(2, torch.Generator())
    assert benchmark.loss(model, batch) == benchmark.loss(model, batch)
    model.blocks[0].qkv.lora_b.data.fill_(1)
    assert benchmark.loss(model, batch) != benchmark.loss(model, batch)
    assert benchmark.loss(model.eval(), batch) == benchmark.loss(model, batch)


def test_recomputation_keeps_less_and_changes_nothing(tiny, train):
    settings, saved = tiny["llama_lora"] | {"LORA_DROPOUT": 0.5}, {0: [], 1: []}
    curves = []
    for flag, sizes in saved.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            curves.append(train("llama_lora", settings | {"RECOMPUTE": flag}).curve())
    assert curves[0] == curves[1] and curves[0][-1] < curves[0][-2]
    assert sum(saved[1]) < sum(saved[0]) / 4


def test_the_loss_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(Kernels, "max_logits", 1500 * 100)
    largest = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, head = torch.randn(8192, 4, requires_grad=True), torch.randn(100, 4)
    with Watch():
        targets, weights = torch.randint(100, (8192,)), torch.ones(8192)
        chunked_cross_entropy(hidden, head, targets, weights, Kernels(), TokenLosses())[0].backward()
    assert max(largest) == 1024 * 100


def test_the_metric_is_the_plain_mean_of_rows_and_peft_loads_the_result(tiny, train, tmp_path):
    result = train("llama_lora", tiny["llama_lora"] | {"SAVE_DIR": tmp_path / "saved"})
    rows = llama_rows(7, 1, hide_prompts=True)
    untrained = row_losses(stock_llama(), rows).mean().item()
    losses = row_losses(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "saved").eval(), rows).detach()
    labels = torch.tensor(rows["labels"] != -100).sum(1)
    assert result.curve()[-1] == pytest.approx(losses.mean().item(), rel=1e-6)
    assert min(abs(losses.mean() - other) for other in (untrained, (losses * labels).sum() / labels.sum())) > 0.01


def test_a_row_without_labels_adds_nothing_to_the_sum(tiny):
    model = make_stepper(make_benchmark("llama_lora", tiny["llama_lora"])).model
    tokens = torch.ones(1, 5, dtype=torch.long)
    assert model.llama(tokens, torch.full_like(tokens, -100))[1].tolist() == [0]


def test_a_fused_qkv_checkpoint_gives_the_same_run(tiny, train, tmp_path):
    save_file(fuse_qkv(stock_llama()).state_dict(), tmp_path / "model.safetensors")
    shutil.copy(tiny["llama_lora"]["MODEL"] / "config.json", tmp_path)
    assert len(list(tiny["llama_lora"]["MODEL"].glob("*.safetensors"))) > 2
    assert (
        train("llama_lora", tiny["llama_lora"] | {"MODEL": tmp_path}).curve()
        == train("llama_lora", tiny["llama_lora"]).curve()
    )


def test_the_hub_datasets_layout_is_found(tiny, tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", rows := llama_rows(12, 5))
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", llama_rows(2, 6))
    found = read_all(make_benchmark("llama_lora", tiny["llama_lora"] | {"DATADIR": tmp_path}).inputs.train)
    assert [sample["tokens"].tolist() for sample in found] == rows["input_ids"].tolist()


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rope_scaling_is_refused(tiny, train, tmp_path, key):
    path = shutil.copytree(tiny["llama_lora"]["MODEL"], tmp_path / "model") / "config.json"
    config = json.loads(path.read_text()) | {"rope_parameters": None}
    path.write_text(json.dumps(config | {key: {"rope_type": "linear", "factor": 2}}))
    train("llama_lora", tiny["llama_lora"] | {"MODEL": path.parent}).assert_refused(path, "RoPE scaling")


def without_data(config, values, replicas):
    return LlamaLoraBenchmark(settings_of(config, values), SimpleNamespace(shape=LlamaShape()), replicas)


@pytest.mark.parametrize("warmup", [0, 5])
def test_schedule_matches_transformers(warmup):
    benchmark = without_data("llama_lora", {"LR": 1, "MAX_STEPS": 40, "WARMUP_STEPS": warmup}, 1)
    [stock] = transformers.get_cosine_schedule_with_warmup(torch.optim.SGD([torch.ones(1)]), warmup, 40).lr_lambdas
    assert list(map(benchmark.learning_rate, range(40))) == pytest.approx(list(map(stock, range(40))))


def test_the_shipped_schedule_runs_on_past_convergence():
    benchmark = without_data("llama_lora/DGXB200", {}, 8)
    assert benchmark.learning_rate(3168 // 8) > 0.5 * benchmark.settings.lr


@pytest.mark.parametrize(
    ("batch", "first", "interval"), [(8, 1536, 384), (9, 1548, 387), (16, 1920, 384), (64, 4224, 384), (128, 7296, 384)]
)
def test_cadence(batch, first, interval):
    steps = islice(without_data("llama_lora", {}, batch).evaluation_steps(), 3)
    assert [step * batch for step in steps] == [first, first + interval, first + 2 * interval]
