"""Every layout gives the results of one process, in fp32 on up to four CPU ranks."""

import json
import os
import re
import sys
from functools import partial, partialmethod
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mlperf_train.parallel import row_shards
from mlperf_train.weights.checkpoint import Checkpoint
from tests.support import te_kernels, te_stand_in
from tests.support.assets import llama_rows, stock_llama, write_parquet
from tests.support.helpers import figures, relative_error
from tests.support.ranks import run_ranks
from tests.support.te_stand_in import act_like_a_gpu

pytestmark = pytest.mark.slow

OLD_DEEPSPEED = Path(sys.prefix, "old-deepspeed")
GLOBAL_BATCH = 8
FSDP = {"SHARDING": "fsdp"}
OPTIMIZER = {"SHARDING": "optimizer"}
OVERLAP = {"TP_COMM_OVERLAP": 1}
# ranks, settings
LAYOUTS = {
    "FSDP": (2, FSDP),
    "HSDP": (4, FSDP | {"SHARD_SIZE": 2}),
    "TP": (4, {"TP": 4}),
    "CP": (4, {"CP": 4}),
    "PP": (4, {"PP": 4}),
    "interleaved PP": (2, {"PP": 2, "INTERLEAVED_PIPELINE": 2}),
    "TP x CP": (4, {"TP": 2, "CP": 2, "RECOMPUTE": 1}),
    "TP x PP": (4, {"TP": 2, "PP": 2}),
    "TP x FSDP": (4, FSDP | {"TP": 2, "RECOMPUTE": 1}),
    "FSDP x CP": (4, FSDP | {"CP": 2}),
    "DP x PP": (4, {"PP": 2}),
    "PP x DP, DP last": (4, {"PP": 2, "TP_PP_DP_MAPPING": 1}),
    "FSDP x interleaved PP, DP last": (4, FSDP | {"PP": 2, "INTERLEAVED_PIPELINE": 2, "TP_PP_DP_MAPPING": 1}),
    "sharded optimizer on one rank": (1, OPTIMIZER),
    "TP x sharded optimizer": (4, OPTIMIZER | {"TP": 2, "RECOMPUTE": 1}),
    "CP x two copies of a sharded optimizer": (4, OPTIMIZER | {"CP": 2, "SHARD_SIZE": 2}),
    "interleaved PP x sharded optimizer": (4, OPTIMIZER | {"PP": 2, "INTERLEAVED_PIPELINE": 2}),
    "ZeRO-1": (2, {"SHARDING": "zero1"}),
    "ZeRO-2": (2, {"SHARDING": "zero2"}),
    "ZeRO-3": (2, {"SHARDING": "zero3", "RECOMPUTE": 1}),
}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    shapes = {"base": {}, "tied": {"tie_word_embeddings": True, "num_key_value_heads": 1, "num_hidden_layers": 3}}
    for name, changes in shapes.items():
        sizes = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4} | changes
        stock_llama(**sizes).save_pretrained(folder / name, max_shard_size="200KB")
    lora = tiny["llama_lora"] | {"MODEL": folder / "base", "LORA_DROPOUT": 0, "VAL_CHECK_INTERVAL": 2 * GLOBAL_BATCH}
    # FP8 needs every size in multiples of 16, after TP has halved it and the overlap has cut the rows.
    stock_llama(num_attention_heads=8, num_key_value_heads=4, intermediate_size=96).save_pretrained(folder / "aligned")
    for seed, (part, count) in enumerate({"train": 13, "validation": 7}.items()):
        write_parquet(folder / f"rows/{part}-00000-of-00001.parquet", llama_rows(count, seed, length=32))
    return {
        "llama_lora": lora,
        "llama_lora, tied": lora | {"MODEL": folder / "tied"},
        "llama_lora, aligned": lora | {"MODEL": folder / "aligned", "DATADIR": folder / "rows"},
        "llama_lora, shallow": lora | {"OVERWRITTEN_NUM_LAYERS": 2},
        "llama31": tiny["llama31"],
        "llama31, shallow": tiny["llama31"] | {"OVERWRITTEN_NUM_LAYERS": 2},
        "llama31, odd vocabulary": tiny["llama31"] | {"VOCAB_SIZE": 95},
        "llama31, aligned": tiny["llama31"] | {"FFN_SIZE": 96, "SEQ_LENGTH": 32, "OVERWRITTEN_NUM_LAYERS": 2},
    }


def train_on(ranks, name, settings, folder, *arguments, **options):
    replicas = ranks // (settings.get("TP", 1) * settings.get("PP", 1) * settings.get("CP", 1))
    few_exchanges = {"MBS": 2 if "PP" in settings else min(4, 8 // replicas), "VAL_MBS": 4, "WARMUP_TRAIN_STEPS": 1}
    settings = settings | few_exchanges | {"MINIBS": GLOBAL_BATCH // replicas, "SAVE_DIR": folder / "saved"}
    if "zero" in settings.get("SHARDING", "") and options.get("before") is not use_old_deepspeed:
        options["imports"] = ("deepspeed",)
    return run_ranks(ranks, name.partition(",")[0], settings, folder, *arguments, **options)


def saved(result):
    return {
        name: t
        for path in (result.logdir.parent / "saved").glob("*.safetensors")
        for name, t in load_file(path).items()
    }


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    results = {}

    def result(name):
        if name not in results:
            results[name] = train_on(1, name, models[name], tmp_path_factory.mktemp("alone") / "run")
        return results[name]

    return result


def assert_the_same(found, expected):
    assert figures(found) == pytest.approx(figures(expected), abs=1e-4) and len(figures(expected)) >= 6
    ours, wanted = saved(found), saved(expected)
    assert ours.keys() == wanted.keys() and max(relative_error(ours[name], wanted[name]) for name in wanted) < 2e-3


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["llama_lora", "llama31"])
def test_a_layout_gives_one_processs_losses_norms_metric_and_weights(models, alone, tmp_path, name, layout):
    ranks, settings = LAYOUTS[layout]
    name += ", shallow" * ("PP" not in settings)  # Only a pipeline needs more than two layers.
    found = train_on(ranks, name, models[name] | settings, tmp_path / "run", "--json")
    assert_the_same(found, alone(name))
    assert json.loads(found.out)["sets"] and found.log().value("devices")["count"] == ranks


def test_tp_keeps_a_vocabulary_whole_that_it_does_not_divide(models, alone, tmp_path):
    name = "llama31, odd vocabulary"
    assert_the_same(train_on(2, name, models[name] | {"TP": 2}, tmp_path / "run"), alone(name))


@pytest.fixture(scope="module")
def bert_on(tiny, tmp_path_factory):
    """Return a function that trains BERT with a global batch of 24, in micro-batches of two."""

    def train(ranks, changes=(), before=None):
        folder = tmp_path_factory.mktemp("bert") / "run"
        settings = {"DROPOUT": 0, "LR": 0.02, "BATCHSIZE": 24 // ranks, "GRADIENT_STEPS": 12 // ranks}
        settings |= {"EVAL_ITER_SAMPLES": 48, "SAVE_DIR": folder / "saved"}
        return run_ranks(ranks, "bert", tiny["bert"] | settings | dict(changes), folder, before=before)

    train.alone = train(1)
    return train


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (3, {}), (4, {"SHARD_SIZE": 2})])
def test_sharded_lamb_gives_one_processs_losses_norms_metric_and_weights(bert_on, ranks, settings):
    found = bert_on(ranks, OPTIMIZER | settings, defer_collectives)
    assert figures(found) == pytest.approx(figures(bert_on.alone), abs=1e-4)
    ours, wanted = saved(found), saved(bert_on.alone)
    errors = {name: relative_error(ours[name], tensor) for name, tensor in wanted.items() if "key.bias" not in name}
    assert max(errors.values()) < 2e-3  # The gradient of a key's bias is only rounding error.


def test_sharded_lamb_compiles_in_bf16_and_saves_fp32(bert_on):
    found = bert_on(2, OPTIMIZER, act_like_an_accelerator)
    losses, exact = found.curve()[:2], bert_on.alone.curve()[:2]
    assert losses == pytest.approx(exact, rel=0.01) and losses != exact
    assert all((tensor != tensor.bfloat16()).any() for tensor in saved(found).values())
    assert found.log().value("lowest_numerical_precision_in_comm") == "bfloat16"


def use_old_deepspeed():
    sys.path.insert(0, str(OLD_DEEPSPEED))
    import deepspeed

    assert deepspeed.__version__.startswith("0.16.")


def test_zero_3_recomputes_with_the_deepspeed_of_intels_fork(models, alone, tmp_path):
    if not OLD_DEEPSPEED.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs DeepSpeed 0.16; `make install` installs it")
    ranks, settings = LAYOUTS["ZeRO-3"]
    found = train_on(ranks, "llama_lora", models["llama_lora"] | settings, tmp_path / "run", before=use_old_deepspeed)
    assert_the_same(found, alone("llama_lora"))


@pytest.mark.parametrize(
    ("ranks", "settings"), [(4, FSDP | {"PP": 2, "CP": 2}), (3, FSDP | {"PP": 3}), (1, {"SHARDING": "zero3"})]
)
def test_a_tied_head_one_key_value_head_and_uneven_stages(models, alone, tmp_path, ranks, settings):
    name = "llama_lora, tied"
    assert_the_same(train_on(ranks, name, models[name] | settings, tmp_path / "run"), alone(name))


@pytest.mark.parametrize(
    ("name", "settings"), [("llama_lora, shallow", {"TP": 2, "CP": 2, "RECOMPUTE": 1}), ("llama31, shallow", {"TP": 2})]
)
def test_overlapped_exchanges_give_what_one_process_gives(models, alone, tmp_path, name, settings):
    assert_the_same(train_on(4, name, models[name] | OVERLAP | settings, tmp_path / "run"), alone(name))


def test_a_second_run_in_the_same_processes_repeats_the_first(models, alone, tmp_path):
    name = "llama_lora, shallow"
    for number, settings in enumerate([FSDP | {"CP": 2}, {"SHARDING": "zero3"}]):
        found = train_on(2, name, models[name] | settings | {"SEED": 6, "NEXP": 2}, tmp_path / str(number))
        assert found.curve(1) == pytest.approx(alone(name).curve(), abs=1e-4)


def act_like_an_accelerator():
    """Use bf16 and trace each block as one graph, without generating kernels."""
    os.environ.update(PRECISION="bf16", COMPILE="1")
    torch.nn.Module.compile = partialmethod(torch.nn.Module.compile, backend="aot_eager")


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("llama31, shallow", 4, FSDP | {"TP": 2, "CP": 2, "RECOMPUTE": 1}),
        ("llama31", 2, OPTIMIZER | {"PP": 2}),
        ("llama31", 2, {"SHARDING": "zero2"}),
        ("llama_lora", 4, FSDP | {"PP": 2, "CP": 2}),
        ("llama_lora", 2, {"SHARDING": "zero3"}),
    ],
)
def test_compiled_and_in_bf16(models, alone, tmp_path, name, ranks, settings):
    found = train_on(ranks, name, models[name] | settings, tmp_path / "run", before=act_like_an_accelerator)
    assert figures(found) == pytest.approx(figures(alone(name)), rel=0.1)
    assert found.curve() == pytest.approx(alone(name).curve(), rel=0.01) and found.curve() != alone(name).curve()
    errors = {key: relative_error(tensor, saved(alone(name))[key]) for key, tensor in saved(found).items()}
    assert max(errors.values()) < 0.3  # A weight that gets no gradient is further off.


@pytest.mark.parametrize(
    ("name", "settings", "before"),
    [
        ("llama31, aligned", OVERLAP | {"TP": 2}, None),
        ("llama31, aligned", OVERLAP | OPTIMIZER | {"TP": 2, "FP8_HEAD": 1}, act_like_an_accelerator),
        ("llama31, aligned", FSDP, None),
        ("llama31, aligned", OPTIMIZER | {"FP8_KEEP_TRANSPOSE": 1}, act_like_an_accelerator),
        ("llama_lora, aligned", {"SHARDING": "zero3"}, None),
        ("llama_lora, aligned", OVERLAP | {"TP": 2}, act_like_an_accelerator),
    ],
)
def test_in_fp8(models, alone, tmp_path, name, settings, before):
    """Each rank scales its own tensors, so no two layouts round alike. All stay near fp32."""
    found = train_on(2, name, models[name] | settings | {"FP8": 1}, tmp_path / "run", before=before)
    assert figures(found) == pytest.approx(figures(alone(name)), rel=0.2)
    assert found.curve() == pytest.approx(alone(name).curve(), rel=0.02)
    assert found.curve() != pytest.approx(alone(name).curve(), abs=1e-3)
    assert found.log().value("lowest_numerical_precision_in_linear") == "fp8"


def use_transformer_engine():
    """Print a line whenever a matmul adds to a total, and whenever a weight is quantized."""
    act_like_a_gpu((10, 0), pytest.MonkeyPatch())
    multiply, quantize = te_kernels.generic_gemm, te_kernels.quantize

    def counting_multiply(*arguments, **options):
        print("added\n" * bool(arguments[14]), end="", flush=True)
        return multiply(*arguments, **options)

    def counting_quantize(tensor, *others):
        print("cast\n" * (isinstance(tensor, torch.nn.Parameter) and len(others) == 1), end="", flush=True)
        return quantize(tensor, *others)

    te_kernels.generic_gemm, te_kernels.quantize = counting_multiply, counting_quantize


@pytest.mark.parametrize(("ranks", "layout"), [(2, {}), (4, OVERLAP | {"TP": 2, "RECOMPUTE": 1})])
def test_transformer_engine_casts_once_in_a_step_and_accumulates_in_the_matmul(models, alone, tmp_path, ranks, layout):
    te_stand_in.require_wheel()
    name, settings = "llama31, aligned", OPTIMIZER | layout | {"PP": 2, "FP8": 1}
    settings |= {"FP8_RECIPE": "current", "FP8_PROVIDER": "te"}
    found = train_on(ranks, name, models[name] | settings, tmp_path / "run", before=use_transformer_engine)
    assert figures(found) == pytest.approx(figures(alone(name)), rel=0.1)
    assert found.curve() == pytest.approx(alone(name).curve(), rel=0.02)
    matrices, steps, evaluations, pieces = 4 * ranks, 4 + 1, 2 + 1, 2 if layout else 1  # Each has a warm-up too.
    assert found.out.splitlines().count("added") == matrices * (4 * (4 * pieces - 1) + 2 * pieces - 1)
    assert found.out.splitlines().count("cast") / matrices in (steps + evaluations, steps + evaluations + 1)


def defer_collectives():
    """Run each collective only when it is awaited, so that a missing wait gives a wrong result."""
    row_shards._start = lambda collective, axis, *tensors: partial(collective, *tensors, group=axis.group)


def test_fp8_gathered_from_three_uneven_shards_gives_what_plain_data_parallelism_gives(models, tmp_path):
    settings = models["llama31, aligned"] | {"FP8": 1, "MINIBS": 4, "MBS": 2}
    plain, sharded = (
        run_ranks(
            3,
            "llama31",
            settings | more | {"SAVE_DIR": tmp_path / name / "saved"},
            tmp_path / name,
            before=defer_collectives,
        )
        for name, more in {"plain": {}, "sharded": OPTIMIZER | {"FP8_KEEP_TRANSPOSE": 1}}.items()
    )
    assert [each.log().value("lowest_numerical_precision_in_comm") for each in (plain, sharded)] == ["fp32", "fp8"]
    assert sharded.curve()[0] == pytest.approx(plain.curve()[0], abs=1e-3)
    assert figures(sharded) == pytest.approx(figures(plain), rel=0.02)
    assert max(relative_error(tensor, saved(plain)[name]) for name, tensor in saved(sharded).items()) < 0.1


@pytest.mark.parametrize("settings", [{}, {"CP": 2}, OPTIMIZER])
def test_gradients_that_are_summed_in_bf16_change_the_result_a_little(models, alone, tmp_path, settings):
    found = train_on(2, "llama31", models["llama31"] | settings | {"GRADIENT_REDUCTION": "bf16"}, tmp_path / "run")
    assert figures(found) == pytest.approx(figures(alone("llama31")), rel=0.01)
    assert figures(found) != pytest.approx(figures(alone("llama31")), abs=1e-5)
    assert found.log().value("lowest_numerical_precision_in_comm") == "bfloat16"


def report_loaded_elements():
    load = Checkpoint.load_parts

    def counting(self, parts):
        parts = list(parts)
        count = sum(part.destination.numel() for part in parts if "_proj" in part.name)
        print(f"loaded by {os.environ['RANK']}: {count}\n", end="", flush=True)
        load(self, parts)

    Checkpoint.load_parts = counting


@pytest.mark.parametrize("settings", [FSDP | {"TP": 2}, FSDP | {"PP": 2}, {"CP": 2}])
def test_each_rank_reads_only_its_share_of_the_checkpoint(models, tmp_path, settings):
    result = train_on(4, "llama_lora", models["llama_lora"] | settings, tmp_path / "run", before=report_loaded_elements)
    files = models["llama_lora"]["MODEL"].glob("*.safetensors")
    whole = sum(tensor.numel() for path in files for name, tensor in load_file(path).items() if "_proj" in name)
    loaded = [sum(map(int, re.findall(rf"loaded by {rank}: (\d+)", result.out))) for rank in range(4)]
    assert loaded == [whole // 4] * 4


@pytest.mark.parametrize(
    ("ranks", "settings", "words"),
    [
        (3, {"TP": 3}, "TP=3 does not divide the model's 4 key-value heads"),
        (2, {"PP": 2, "INTERLEAVED_PIPELINE": 3}, "more than the model's 4 layers"),
        (1, {"CP": 2}, "does not divide the 1 device"),
        (2, {"SHARDING": "zero3", "TP": 2}, "does not combine"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(models, tmp_path, ranks, settings, words):
    result = run_ranks(ranks, "llama_lora", models["llama_lora"] | settings, tmp_path / "run")
    assert result.status == 2 and words in result.err and "Traceback" not in result.err
    assert not list(result.logdir.glob("result_*"))
