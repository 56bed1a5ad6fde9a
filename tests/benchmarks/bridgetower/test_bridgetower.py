"""BridgeTower against transformers, torchvision and torch's own count of operations."""

import io
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from mlperf_train.benchmarks.bridgetower import weights
from mlperf_train.benchmarks.bridgetower.estimator import bridgetower_flops
from mlperf_train.benchmarks.bridgetower.model import BridgeTowerShape
from mlperf_train.benchmarks.bridgetower.retrieval import retrieval_accuracy
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.engine.run_spec import make_run_spec
from mlperf_train.ops.kernels import Kernels
from tests.support.assets import cartoon_rows, stock_bridgetower
from tests.support.helpers import make_benchmark, make_stepper, read_all, relative_error, settings_of


@pytest.fixture
def settings(tiny):
    return tiny["bridgetower"] | {"DROPOUT": 0}


@pytest.fixture
def own_model(settings, tmp_path):
    return shutil.copytree(settings["MODEL"], tmp_path / "model")


def stock_inputs(batch):
    pixels = transforms.Normalize(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)(batch["pixels"].permute(0, 3, 1, 2) / 255)
    return {"input_ids": batch["tokens"], "attention_mask": (batch["tokens"] != 1).long(), "pixel_values": pixels}


def first_batch(benchmark, size=6):
    return benchmark.collate(read_all(benchmark.inputs.train)[:size], None)


def test_loss_and_gradients_match_transformers(settings):
    benchmark, stock = make_benchmark("bridgetower", settings), stock_bridgetower()
    model, batch = make_stepper(benchmark).model.train(), first_batch(benchmark)
    assert len((batch["tokens"] == 1).sum(1).unique()) > 2  # Texts with different amounts of padding.
    expected, found = stock(**stock_inputs(batch), return_loss=True).loss, benchmark.loss(model, batch) / 6
    (expected + found).backward()
    assert relative_error(found, expected) < 1e-5
    ours = weights.hugging_face_names({name: parameter.grad for name, parameter in model.named_parameters()})
    theirs = {name: parameter.grad for name, parameter in stock.named_parameters() if parameter.grad is not None}
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        if not name.endswith("key.bias"):  # This parameter's gradient is rounding noise.
            assert relative_error(ours[name], gradient) < 1e-3, name


def test_the_large_model_has_866_million_parameters_as_in_transformers():
    text = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    vision = {"hidden_size": 1024, "num_hidden_layers": 24, "patch_size": 14, "image_size": 294}
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 6, "contrastive_hidden_size": 512}
    with torch.device("meta"):
        stock = stock_bridgetower(text_config=text, vision_config=vision, **sizes)
    theirs = {name: each.shape for name, each in stock.named_parameters() if "text_model.pooler" not in name}
    ours = weights.hugging_face_names(weights.skeleton(BridgeTowerShape()).state_dict())
    assert {name: each.shape for name, each in ours.items()} == theirs
    assert round(sum(each.numel() for each in ours.values()) / 1e6) == 866


def test_pixels_and_tokens_are_those_of_the_published_script(settings):
    batch, rows = first_batch(make_benchmark("bridgetower", settings), 13), cartoon_rows(13, 0)
    tokenizer = transformers.RobertaTokenizer.from_pretrained(settings["MODEL"])
    texts = [row["image_description"] for row in rows]
    assert batch["tokens"].tolist() == tokenizer(texts, max_length=12, padding="max_length", truncation=True).input_ids
    resize = transforms.Resize(12, transforms.InterpolationMode.BICUBIC)
    view = transforms.Compose([resize, transforms.CenterCrop(12), transforms.PILToTensor()])
    expected = torch.stack([view(Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")) for row in rows])
    assert (batch["pixels"].permute(0, 3, 1, 2).int() - expected).abs().max() <= 1


def test_a_run_follows_transformers_trained_by_the_published_recipe(settings, train, tmp_path, monkeypatch):
    """transformers also loads the saved weights, and gets the logged accuracy with them."""
    benchmark, seen = make_benchmark("bridgetower", settings), []
    loss = type(benchmark).loss
    monkeypatch.setattr(type(benchmark), "loss", lambda *given: seen.append(given[2]) or loss(*given))
    result = train("bridgetower", settings | {"SAVE_DIR": tmp_path / "saved", "WARMUP_TRAIN_STEPS": 0})
    stock = stock_bridgetower()
    optimizer = torch.optim.AdamW(stock.parameters(), settings["LR"], weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 4)
    for batch in seen:
        optimizer.zero_grad()
        (expected := stock(**stock_inputs(batch), return_loss=True).loss).backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)
        optimizer.step(), schedule.step()
    last = result.log().all("tracked_stats")[-1].value["train_loss"]
    assert len(seen) == 4 and last == pytest.approx(expected.item(), rel=1e-3)

    saved = transformers.BridgeTowerForContrastiveLearning.from_pretrained(tmp_path / "saved").eval()
    assert relative_error(saved.itc_text_head.fc.weight, stock.itc_text_head.fc.weight) < 1e-4
    output = saved(**stock_inputs(benchmark.collate(read_all(benchmark.inputs.evaluation), None)))
    scores = output.text_embeds @ output.image_embeds.T
    right = torch.cat([scores.argmax(side) == torch.arange(7) for side in (0, 1)])
    assert result.log().all("eval_accuracy")[-1].value == pytest.approx(right.double().mean().item())
    assert (
        make_benchmark("bridgetower", settings | {"MODEL": tmp_path / "saved"}).inputs.shape == benchmark.inputs.shape
    )


def test_an_answer_is_right_if_any_row_pairs_it_with_the_query():
    vectors, apart = torch.eye(3), torch.arange(3)[:, None]
    swapped = vectors[[1, 0, 2]]
    assert retrieval_accuracy(vectors, vectors, apart, apart) == 1
    assert retrieval_accuracy(vectors, swapped, apart, apart) == pytest.approx(1 / 3)
    assert retrieval_accuracy(vectors, swapped, apart, torch.tensor([[0], [0], [2]])) == 1
    assert retrieval_accuracy(vectors, vectors * torch.nan, apart, apart).isnan()


def test_flops_are_those_that_torch_counts(settings):
    benchmark = make_benchmark("bridgetower", settings)
    model = make_stepper(benchmark).model
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        benchmark.loss(model, first_batch(benchmark, 2)).backward()
    assert bridgetower_flops(benchmark.inputs.shape, 12) == pytest.approx(counter.get_total_flops() / 2, rel=0.005)


@pytest.mark.slow
def test_each_compiled_region_is_one_graph(settings):
    benchmark = make_benchmark("bridgetower", settings | {"DROPOUT": 0.1})
    model = benchmark.build_model(SimpleNamespace(kernels=Kernels(), device="cpu")).train()
    torch.compiler.reset()
    for region in benchmark.compile_regions(model):
        region.compile(backend="eager", fullgraph=True)
    assert benchmark.loss(model, first_batch(benchmark)).isfinite()


@pytest.mark.parametrize("system", ["Gaudi2x8", "DGXH100", "DGXA100"])
def test_the_shipped_configs_are_the_published_setup(system):
    settings = settings_of(f"bridgetower/{system}", {})
    benchmark = synthetic_benchmark(settings, settings.dgxngpu)[0]
    assert (benchmark.batching.micro, benchmark.batching.global_size, benchmark.last_step) == (48, 384, 128)
    assert make_run_spec(benchmark, built_in_data=False).name == "bridgetower"


@pytest.mark.slow
def test_the_mini_learns_and_is_scored_by_its_throughput(train, score):
    result = train("bridgetower/mini", {"SEED": 1, "DEVICE": "cpu", "NUMEPOCHS": 3}, "--runs", 1)
    assert result.status == 0 and result.log().value("submission_benchmark") == "bridgetower_mini", result.err
    status, [found] = score("check", result.logdir)
    assert status == 0 and found["samples_per_second"] > 0 and found["quality"] > 0.4  # Chance is 0.1.


def test_an_older_checkpoint_with_pretrainings_heads_gives_the_same_run(settings, own_model, train):
    tensors = load_file(own_model / "model.safetensors") | {"itm_score.fc.weight": torch.ones(2, 64)}
    (own_model / "model.safetensors").unlink()
    torch.save(tensors, own_model / "pytorch_model.bin")
    assert train("bridgetower", settings | {"MODEL": own_model}).curve() == train("bridgetower", settings).curve()


@pytest.mark.parametrize(
    ("lost", "words"), [("itc_text_head.fc.weight", "contrastive heads"), ("itc_image_head.fc.bias", "itc_image_head")]
)
def test_a_missing_tensor_is_refused(settings, own_model, train, lost, words):
    tensors = load_file(own_model / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if name != lost}, own_model / "model.safetensors")
    train("bridgetower", settings | {"MODEL": own_model}).assert_refused(words)


@pytest.mark.parametrize("change", [{"link_tower_type": "interpolate"}, {"hidden_size": 64}, {"layer_norm_eps": "x"}])
def test_a_config_that_we_cannot_follow_is_refused(settings, own_model, train, change):
    path = own_model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    train("bridgetower", settings | {"MODEL": own_model}).assert_refused(path, *change)


def test_settings_and_files_that_do_not_fit_the_model_are_refused(settings, own_model, train):
    train("bridgetower", settings | {"MAX_SEQ_LENGTH": 31}).assert_refused("MAX_SEQ_LENGTH=31", "30 positions")
    train("bridgetower", settings | {"GRADIENT_STEPS": 8}).assert_refused("GRADIENT_STEPS=8", "two")
    (own_model / "merges.txt").unlink()
    train("bridgetower", settings | {"MODEL": own_model}).assert_refused(own_model, "tokenizer")
