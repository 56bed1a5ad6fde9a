"""Test our Transformer Engine provider on the library's Python source, and on the full library if installed."""

import functools
import gc
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
import yaml
from mlperf_logging import compliance_checker
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from mlperf_train.backends.cuda.matmuls import choose_matmuls
from mlperf_train.backends.cuda.transformer_engine import TeMatmuls
from mlperf_train.errors import InputError
from mlperf_train.ops.fp8 import TorchMatmuls
from tests.support import te_kernels, te_stand_in
from tests.support.assets import bert_rows, llama_rows, stock_bert, stock_llama, write_hdf5, write_parquet
from tests.support.helpers import relative_error, settings_of
from tests.support.te_stand_in import act_like_a_gpu

HOPPER, BLACKWELL = (9, 0), (10, 0)
TE = {"FP8": 1, "FP8_PROVIDER": "te"}
# The settings, the GPU, the operands' format, and the tolerance against the exact product.
RECIPES = {
    "delayed": ({"FP8": 1, "FP8_RECIPE": "delayed"}, HOPPER, "Float8", 0.08),
    "current": (TE | {"FP8_RECIPE": "current"}, HOPPER, "Float8", 0.08),
    "mxfp8": ({"FP8": 1, "FP8_RECIPE": "mxfp8"}, BLACKWELL, "MXFP8", 0.08),
    "nvfp4": ({"FP4": 1}, BLACKWELL, "NVFP4", 0.25),
}


@pytest.fixture
def wheel():
    te_stand_in.require_wheel()


@pytest.fixture
def on(wheel, monkeypatch):
    with torch._dynamo.config.patch(recompile_limit=8, fail_on_recompile_limit_hit=True):
        yield functools.partial(act_like_a_gpu, patch=monkeypatch)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """Return settings in which every matrix dimension and the row length are multiples of 128."""
    root, sizes = tmp_path_factory.mktemp("aligned"), {"hidden_size": 128, "intermediate_size": 128}
    stock_bert(**sizes, max_position_embeddings=128).save_pretrained(root / "bert")
    stock_llama(**sizes, num_attention_heads=2).save_pretrained(root / "llama")
    for name, count in (("train/part_0", 40), ("eval/part_eval", 4)):
        write_hdf5(root / f"wikipedia/{name}.hdf5", bert_rows(count, 0))
    for name, count in (("train", 8), ("validation", 2)):
        write_parquet(root / f"reports/{name}-00000-of-00001.parquet", llama_rows(count, 0, length=128))
    scratch = {"HIDDEN_SIZE": 128, "NUM_HEADS": 2, "NUM_KV_HEADS": 2, "FFN_SIZE": 128, "SEQ_LENGTH": 128}
    changes = {
        "bert": {"MODEL": root / "bert", "DATADIR": root / "wikipedia", "DROPOUT": 0, "LR": 0.03},
        "llama_lora": {"MODEL": root / "llama", "DATADIR": root / "reports", "VAL_CHECK_INTERVAL": 2},
        "llama31": scratch | {"OVERWRITTEN_NUM_LAYERS": 2, "VAL_SAMPLES": 2, "LR": 0.003},
    }
    batches = {name: {"MBS": 1, "MINIBS": 1} for name in changes} | {"bert": {"BATCHSIZE": 4, "EVAL_ITER_SAMPLES": 8}}
    return {name: tiny[name] | own | batches[name] | {"WARMUP_TRAIN_STEPS": 1} for name, own in changes.items()}


@pytest.fixture(scope="module")
def bf16_curves():
    return {}


def curve(result):
    assert result.status == 1 and "Traceback" not in result.err, result.err
    return result.curve()


def product_errors(provider, device, frozen):
    """Return the errors of the product and its gradients in a second pass, after delayed scaling has seen the data."""
    torch.manual_seed(0)
    rows, upstream = torch.randn(256, 128, device=device).requires_grad_(), torch.randn(256, 384, device=device) / 1e4
    weight, bias = (torch.nn.Parameter(torch.randn(size, device=device) / 1000) for size in ((384, 128), 384))
    exact, inputs = F.linear(rows, weight, bias), [rows, bias] if frozen else [rows, bias, weight]
    matmul = provider.new(128, 384)
    given = matmul.store(torch.nn.Parameter(weight.bfloat16(), requires_grad=False)) if frozen else weight
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16), provider.forward_pass():
            product = matmul(rows, given, bias)
        found = product, *torch.autograd.grad(product, inputs, upstream.bfloat16())
    assert not matmul.state_dict() and not list(matmul.parameters())
    return list(map(relative_error, found, (exact, *torch.autograd.grad(exact, inputs, upstream))))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_product_and_its_gradients(on, recipe, frozen):
    settings, capability, operands, tolerance = RECIPES[recipe]
    on(capability)
    errors = product_errors(choose_matmuls(settings_of("llama31", settings), capability), "cpu", frozen)
    assert errors[0] > 0.01 and max(errors) < tolerance
    assert set(te_kernels.products) == {(layout, operands, operands) for layout in ("TN", "NN", "NT")[: 3 - frozen]}


@pytest.mark.parametrize(("recipe", "copies"), [("delayed", 1), ("current", 1), ("mxfp8", 2), ("nvfp4", 1)])
def test_a_frozen_weight_stays_small_through_a_backward_pass(on, recipe, copies):
    settings, capability, *_ = RECIPES[recipe]
    te, provider = on(capability), choose_matmuls(settings_of("llama_lora", settings), capability)
    matmul = provider.new(128, 640)
    weight = matmul.store(torch.nn.Parameter(torch.randn(640, 128).bfloat16(), requires_grad=False))
    with torch.autocast("cpu", torch.bfloat16), provider.forward_pass():
        product = matmul(torch.randn(128, 128, requires_grad=True), weight)
    product.sum().backward()
    gc.collect()
    held = (each for each in gc.get_objects() if te.QuantizedTensor in type(each).__mro__ and len(each) == 640)
    data = {part.data_ptr(): part for each in held for part in vars(each).values() if torch.is_tensor(part)}
    assert sum(part.nbytes for part in data.values() if part.dtype == torch.uint8) == copies * 640 * 128
    assert weight.shape == (640, 128) and weight.untyped_storage().nbytes() == 2


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", ["bert", "llama_lora", "llama31"])
def test_a_benchmark_trains_as_it_does_in_bf16(on, train, models, bf16_curves, name, recipe):
    settings, capability, operands, tolerance = RECIPES[recipe]
    on(capability)
    if name not in bf16_curves:
        bf16_curves[name] = curve(train(name, models[name]))
    result, expected = train(name, models[name] | settings), bf16_curves[name]
    found, losses = curve(result), slice(0, 2) if name == "bert" else slice(2, 4)  # BERT evaluates an accuracy.
    (first, last), wanted = found[losses], expected[losses]
    assert found != expected and [first, last] == pytest.approx(wanted, rel=tolerance)
    assert first - last > (wanted[0] - wanted[1]) / 2 > 0
    assert {product[1:] for product in te_kernels.products} == {(operands, operands)}
    assert "Transformer Engine 2." in result.log().value("low_precision_provider")
    precision = result.log().value("lowest_numerical_precision_in_linear")
    assert precision == ("nvfp4" if recipe == "nvfp4" else "fp8")
    rules = yaml.safe_load((Path(compliance_checker.__path__[0]) / "training_6.0.0/common.yaml").read_text())
    [rule] = (each["KEY"] for each in rules if each.get("KEY", {}).get("NAME", "").endswith("precision_in_linear"))
    assert eval(rule["CHECK"].strip(), {"v": {"value": precision}})


@pytest.mark.parametrize(("name", "recipe"), [("llama_lora", "current"), ("llama31", "delayed"), ("llama31", "mxfp8")])
def test_recomputation_changes_nothing(on, train, models, name, recipe):
    settings, capability, *_ = RECIPES[recipe]
    on(capability)
    expected, once = curve(train(name, models[name] | settings)), len(te_kernels.products)
    assert curve(train(name, models[name] | settings | {"RECOMPUTE": 1})) == expected
    assert len(te_kernels.products) > 2 * once


def test_the_warm_up_leaves_no_scales_behind(on, train, models, monkeypatch):
    on(HOPPER)
    settings = models["llama31"] | RECIPES["delayed"][0]
    cold = curve(train("llama31", settings | {"WARMUP_TRAIN_STEPS": 0}))
    assert curve(train("llama31", settings)) == cold
    monkeypatch.setattr(TeMatmuls, "reset", lambda _: None)
    assert curve(train("llama31", settings)) != cold


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [0, 1])
def test_the_rest_of_a_block_compiles_before_the_clock(on, train, models, monkeypatch, on_marker, recompute):
    on(HOPPER)
    settings, graphs = models["llama_lora"] | RECIPES["delayed"][0] | {"RECOMPUTE": recompute, "LORA_DROPOUT": 0}, []
    expected = curve(train("llama_lora", settings))

    def record(graph, _):
        graphs.append((torch.is_grad_enabled(), graph.code))
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record))
    on_marker("run_start", lambda: graphs.append("clock"))
    assert curve(train("llama_lora", settings | {"COMPILE": 1})) == pytest.approx(expected, rel=0.01)
    assert graphs.pop() == "clock"
    assert sum(training and "silu" in code for training, code in graphs) == 1 - recompute  # The layers share one graph.


def test_rows_and_gradients_that_are_still_in_flight_are_awaited(on):
    on(HOPPER)
    provider, values = choose_matmuls(settings_of("llama31", TE), HOPPER), torch.eye(16)
    rows = AsyncCollectiveTensor(values.clone()).requires_grad_()
    with provider.forward_pass():
        product = provider.new(16, 16)(rows, values)
    product.backward(AsyncCollectiveTensor(values.clone()))
    assert relative_error(product, values) < 1e-6 and relative_error(rows.grad, values) < 1e-6


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_get_only_fields_that_they_have(on, monkeypatch, recipe):
    """They are pydantic dataclasses, which silently ignore unknown keywords."""
    settings, capability, *_ = RECIPES[recipe]
    on(capability)
    recipes, spy, built = sys.modules["transformer_engine.common.recipe"], ModuleType("spy"), []

    def build(kind, **options):
        assert options.keys() <= kind.__dataclass_fields__.keys()
        built.append(kind(**options))
        return built[-1]

    for name in ("DelayedScaling", "Float8CurrentScaling", "MXFP8BlockScaling", "NVFP4BlockScaling"):
        setattr(spy, name, functools.partial(build, getattr(recipes, name)))
    monkeypatch.setitem(sys.modules, recipes.__name__, spy)
    choose_matmuls(settings_of("llama31", settings), capability)
    [scaling] = built
    assert getattr(scaling, {"current": "float8_current_scaling"}.get(recipe, recipe))()
    assert not getattr(scaling, "reduce_amax", False)  # Pipeline stages would wait for each other.


@pytest.mark.parametrize(
    ("name", "capability", "words"),
    [
        ("llama31", (8, 9), "current"),
        ("bert", HOPPER, "current"),
        ("llama31", BLACKWELL, "MXFP8"),
        ("bert", (10, 3), "MXFP8"),
        ("llama_lora", BLACKWELL, "current"),
        ("llama31", (12, 0), "current"),
    ],
)
def test_the_recipe_follows_the_gpu(on, monkeypatch, name, capability, words):
    on(capability)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert words in choose_matmuls(settings_of(name, TE), capability).description
    assert isinstance(choose_matmuls(settings_of(name, {"FP8": 1}), capability), TorchMatmuls)


@pytest.mark.parametrize(
    ("settings", "capability", "words"),
    [
        ({"FP8": 1}, (8, 0), "FP8=1 needs compute capability 8.9, and this GPU has 8.0"),
        ({"FP4": 1}, HOPPER, "FP4=1 needs compute capability 10.0"),
        ({"FP8": 1, "FP8_RECIPE": "mxfp8"}, HOPPER, "mxfp8 needs compute capability 10"),
        ({"FP8": 1, "FP8_RECIPE": "mxfp8"}, (12, 0), "has 12.0"),
        ({"FP4": 1, "FP8_PROVIDER": "torch"}, BLACKWELL, "FP4=1 needs Transformer Engine"),
        (TE | {"CUDA_GRAPHS": 1}, HOPPER, "CUDA_GRAPHS=1 does not combine"),
    ],
)
def test_what_a_gpu_or_a_provider_lacks_is_refused(settings, capability, words):
    with pytest.raises(InputError, match=words):
        choose_matmuls(settings_of("llama31", settings), capability)


def test_a_broken_installation_or_a_bad_shape_is_reported(on, train, models, monkeypatch):
    on(HOPPER)
    settings = models["llama31"] | TE
    train("llama31", settings | {"FFN_SIZE": 72}).assert_refused("multiples of 16", 72)
    monkeypatch.setattr(
        sys.modules["transformer_engine.pytorch"], "is_fp8_available", lambda **_: (False, "old cuBLAS")
    )
    train("llama31", settings).assert_refused("cannot run here: old cuBLAS")
    monkeypatch.setattr(sys.modules["transformer_engine"], "__version__", "2.8.0+40c69e7")
    train("llama31", settings).assert_refused("2.8.0+40c69e7 is too old", "2.9")


def test_a_missing_library_and_the_bare_wheel_are_named(wheel, monkeypatch):
    settings = settings_of("bert", TE)
    with pytest.raises(InputError, match=r"not installed.*\[transformer-engine\]"):
        choose_matmuls(settings, HOPPER)
    monkeypatch.syspath_prepend(te_stand_in.WHEEL)
    with pytest.raises(InputError, match=r"does not load: .*meta package.*\[transformer-engine\]"):
        choose_matmuls(settings, HOPPER)


def real_provider(settings):
    try:
        return choose_matmuls(settings_of("llama31", settings), torch.cuda.get_device_capability())
    except InputError as error:
        pytest.skip(str(error))


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_product_on_a_gpu(recipe, frozen):
    settings, *_, tolerance = RECIPES[recipe]
    errors = product_errors(real_provider(settings), "cuda", frozen)
    assert errors[0] > 0.01 and max(errors) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("name", "more"), [("bert", {}), ("llama_lora", {"RECOMPUTE": 1}), ("llama31", {})])
def test_a_benchmark_trains_on_a_gpu(train, request, name, more, recipe):
    settings, *_, tolerance = RECIPES[recipe]
    real_provider(settings)
    base = request.getfixturevalue("models")[name] | more | {"DEVICE": "cuda"}
    expected = curve(train(name, base | {"COMPILE": 0}))[:2]
    found = curve(train(name, base | settings | {"COMPILE": int(recipe == "current")}))[:2]
    assert found != expected and found == pytest.approx(expected, rel=tolerance)
