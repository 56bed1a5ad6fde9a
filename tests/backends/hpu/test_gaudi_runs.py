"""Compare whole runs on the Gaudi stand-in with fp32 runs on the CPU."""

import os
import sys
from functools import partial

import pytest
import torch

from mlperf_train.backends.hpu.backend import HpuBackend
from tests.support.assets import llama_rows, write_parquet
from tests.support.gaudi_processes import STAND_IN, install
from tests.support.graphs import TWO_HOPS
from tests.support.helpers import FAMILIES, NO_DROPOUT, flags, run_process
from tests.support.image_files import FOR_THE_HOST, truncated, without_its_tables, write_pictures
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

LLAMA = {"FusedSDPA", "FusedRMSNorm", "RotaryPosEmbeddingHelperV1"}
FUSED = {
    "resnet": {"FusedLars", "FusedResourceApplyMomentum"},
    "retinanet": set(),
    "bert": {"FusedSDPA", "FusedLamb"},
    "dlrm": set(),
    "rgat": set(),
    "llama_lora": LLAMA,
    "llama31": LLAMA,
    "bridgetower": {"FusedSDPA"},
    "stable_diffusion": {"FusedSDPA"},
}
BF16, FP8 = 0.01, 0.02
ZERO3 = {"SHARDING": "zero3", "RECOMPUTE": 1, "FP8": 1}
UNCOMPILED = {"HPU_MODE": "eager", "COMPILE": 0}
# benchmark, ranks, settings
LAYOUTS = {
    "BERT in FP8": ("bert", 2, {"HPU_MODE": "lazy", "FP8": 1}),
    "dlrm on divided tables": ("dlrm", 2, UNCOMPILED),
    "LoRA as shipped": ("llama_lora", 2, ZERO3 | {"HPU_MODE": "lazy"}),
    "LoRA with eager ZeRO-3": ("llama_lora", 2, ZERO3 | {"HPU_MODE": "eager"}),
    "FSDP x CP": ("llama31", 2, UNCOMPILED | {"SHARDING": "fsdp", "CP": 2}),
    "TP": ("llama31", 2, UNCOMPILED | {"TP": 2}),
    "PP": ("llama31", 2, UNCOMPILED | {"PP": 2, "MBS": 1}),
}


@pytest.fixture(scope="module")
def short(tiny, tmp_path_factory):
    """Return tiny settings with fewer images, since a CPU is slow in bf16, and a row length that suits FP8."""
    reports = tmp_path_factory.mktemp("reports")
    write_parquet(reports / "train-00000-of-00001.parquet", llama_rows(13, 0, length=32))
    write_parquet(reports / "validation-00000-of-00001.parquet", llama_rows(7, 1, hide_prompts=True, length=32))
    changes = {"resnet": {"NUMEPOCHS": 1, "BATCHSIZE": 8, "WARMUP_TRAIN_STEPS": 1}, "llama_lora": {"DATADIR": reports}}
    changes |= {"rgat": TWO_HOPS, "retinanet": {"NUM_WORKERS": 1}}  # With workers, mAP overlaps the training.
    changes["llama31"] = {"OVERWRITTEN_NUM_LAYERS": 2}
    return {family: tiny[family] | NO_DROPOUT[family] | changes.get(family, {}) for family in FAMILIES}


@pytest.fixture
def gaudi(short, tmp_path):
    def run(family, settings, ranks=1, before=install):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return run_ranks(ranks, family, short[family] | {"DEVICE": "hpu"} | settings, folder, before=before)

    return run


def ran(result):
    """Return the kernels that rank 0 ran in the timed region. No tiny run reaches its target, if it has one."""
    assert result.status == bool(result.log().first("quality_target")) and "Traceback" not in result.err, result.err
    return set(result.err.partition("the stand-in ran:")[2].splitlines()[0].split())


def assert_trains_alike(found, expected, family, tolerance):
    """Compare only the losses of classifiers, since accuracy on a few samples moves in jumps."""
    count = len(expected.log().all("tracked_stats")) if "llama" not in family else None
    assert len(found.curve()) == len(expected.curve())
    assert found.curve()[:count] == pytest.approx(expected.curve()[:count], rel=tolerance)


@pytest.mark.parametrize("mode", ["eager", "lazy"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_benchmark_trains_as_on_the_cpu(gaudi, family, mode):
    found = gaudi(family, {"HPU_MODE": mode})
    assert ran(found) == FUSED[family] | {"hpu_backend" if mode == "eager" else "mark_step"}
    assert f"GAUDI2 ({mode})" in found.err
    assert_trains_alike(found, gaudi(family, {"DEVICE": "cpu"}), family, BF16)


@pytest.fixture
def media_pipe(tmp_path_factory):
    """These images get enlarged, which is the case in which the stand-in's filter equals the reference's."""
    pictures = write_pictures(tmp_path_factory.mktemp("pictures"), lambda number: (64 - number % 3, 60 + number % 4))
    return {"DATADIR": pictures, "DECODER": "device", "BATCHSIZE": 6, "CROP_MIN_AREA": 0.85, "IMAGE_SIZE": 64}


@pytest.mark.parametrize(("mode", "workers", "epochs"), [("eager", 0, 1), ("lazy", 1, 2)])
def test_resnet_trains_through_the_media_pipe(gaudi, media_pipe, mode, workers, epochs):
    settings = media_pipe | {"HPU_MODE": mode, "NUM_WORKERS": workers, "NUMEPOCHS": epochs}
    found = gaudi("resnet", settings)
    assert "MediaPipe" in ran(found) and "MediaPipe" not in found.out
    assert_trains_alike(found, gaudi("resnet", settings | {"DEVICE": "cpu", "DECODER": "host"}), "resnet", 3 * BF16)
    assert found.log().value("host_fallbacks") == epochs * 3 * len(FOR_THE_HOST)


def test_bridgetower_trains_through_the_media_pipe(gaudi, tmp_path_factory):
    pictures = write_pictures(tmp_path_factory.mktemp("pairs"), lambda number: (64 + number, 60))
    for part in ("train", "val"):
        rows = [f"{path.relative_to(pictures)},{path.stem}" for path in sorted(pictures.glob(f"{part}/*/*"))]
        (pictures / f"{part}.csv").write_text("\n".join(["image,text", *rows]))
    found = gaudi("bridgetower", {"DATADIR": pictures, "DECODER": "device", "HPU_MODE": "lazy", "BATCHSIZE": 6})
    assert "MediaPipe" in ran(found) and found.log().value("host_fallbacks") == 2 * 3 * len(FOR_THE_HOST)
    assert_trains_alike(found, gaudi("bridgetower", {"DATADIR": pictures, "DEVICE": "cpu", "BATCHSIZE": 6}), "", 0.05)


@pytest.mark.parametrize("damage", [truncated, without_its_tables])
def test_an_image_that_the_media_pipe_would_fill_in_or_fails_on_is_named(gaudi, media_pipe, damage):
    path = media_pipe["DATADIR"] / "train/a/00_420.JPEG"
    path.write_bytes(damage(path.read_bytes()))
    result = gaudi("resnet", media_pipe | {"HPU_MODE": "lazy"})
    assert result.status == 2 and f"cannot read {path}" in result.err and "Traceback" not in result.err, result.err


def install_without_the_media_pipe():
    install()
    sys.modules["habana_frameworks.mediapipe"] = None


def test_a_missing_media_pipe_is_refused(gaudi, media_pipe):
    gaudi("resnet", media_pipe, before=install_without_the_media_pipe).assert_refused("habana-media-loader")


@pytest.mark.parametrize("name", LAYOUTS)
def test_several_cards_train_as_the_cpu_does(gaudi, name):
    family, ranks, settings = LAYOUTS[name]
    found, fp8 = gaudi(family, settings, ranks), "FP8" in settings
    assert ran(found) - {"mark_step"} == FUSED[family] | ({"te.Linear"} if fp8 else set())
    replicas = ranks // (settings.get("TP", 1) * settings.get("PP", 1) * settings.get("CP", 1))
    assert_trains_alike(found, gaudi(family, {"DEVICE": "cpu"}, replicas), family, FP8 if fp8 else BF16)


def test_the_plain_command_finds_a_gaudi_trains_with_dropout_and_reads_its_power(short, tmp_path, monkeypatch):
    """This uses a new process, in which torch would load the plugin by itself."""
    monkeypatch.setenv("PYTHONPATH", STAND_IN, prepend=os.pathsep)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    settings = {"DEVICE": "auto", "HPU_MODE": "lazy", "ENERGY": 1, "DROPOUT": 0.1, "NUM_WORKERS": 1}
    found = run_process(["bert", *flags(short["bert"] | settings)], tmp_path / "logs")
    assert ran(found) == FUSED["bert"] | {"mark_step"}
    start, stop, energy = (found.log().all(key)[0] for key in ("run_start", "run_stop", "device_energy"))
    assert energy.value == pytest.approx(300 * (stop.time_ms - start.time_ms) / 1000, rel=0.2)


def test_the_warm_up_does_not_change_the_fp8_scales(gaudi):
    settings = {"HPU_MODE": "lazy", "FP8": 1, "SEQ_LENGTH": 32, "OVERWRITTEN_NUM_LAYERS": 1}
    brief, long = (gaudi("llama31", settings | {"WARMUP_TRAIN_STEPS": steps}) for steps in (1, 3))
    assert "te.Linear" in ran(brief) and brief.curve() == long.curve()
    assert brief.log().all("lowest_numerical_precision_in_linear")[0].value == "fp8"


def break_the_back_end(name, value):
    install()
    setattr(HpuBackend, name, value)


@pytest.mark.parametrize(
    ("name", "value", "ranks", "settings", "message"),
    [
        ("has_avg_reduce", True, 2, UNCOMPILED | {"SHARDING": "fsdp"}, "Unsupported ReduceOp"),
        ("mark_step", int, 1, {}, "no mark_step between"),
        ("compiles_every_shape", False, 1, {"MBS": 1}, "new after the warm-up"),
        ("widest_float", torch.float64, 1, {}, "Gaudi has no float64"),
    ],
)
def test_a_run_fails_without_each_of_the_back_ends_precautions(gaudi, name, value, ranks, settings, message):
    settings = {"HPU_MODE": "lazy", "OVERWRITTEN_NUM_LAYERS": 1} | settings
    assert f"Rejected: {message}" in gaudi("llama31", settings, ranks, partial(break_the_back_end, name, value)).err


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"STAND_IN_CARDS": "0"}, "the driver finds 0"),
        ({"HABANA_VISIBLE_MODULES": "9"}, "cannot claim a Gaudi card"),
        ({"HABANA_VISIBLE_MODULES": "all"}, "HABANA_VISIBLE_MODULES=all"),
    ],
)
def test_a_missing_card_is_refused(gaudi, variables, words):
    gaudi("llama31", {}, before=partial(install, **variables)).assert_refused(words)


def exhaust_the_card(*_):
    raise RuntimeError("[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::8589934592 (8192)MB")


def test_a_full_card_is_explained(gaudi):
    result = gaudi("llama31", {"HPU_MODE": "lazy"}, before=partial(break_the_back_end, "upload", exhaust_the_card))
    result.assert_refused("GAUDI2 (lazy) is out of memory")


def test_software_that_is_missing_or_does_not_load_is_refused(train, short, tmp_path):
    train("llama31", short["llama31"] | {"DEVICE": "hpu"}).assert_refused("lacks habana_frameworks.torch")
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "habana_frameworks/torch.py").write_text("assert False, 'Stock PyTorch is not supported in Lazy mode'")
    settings = short["llama31"] | {"DEVICE": "auto"}
    result = run_ranks(1, "llama31", settings, tmp_path / "run", before=partial(install_only, str(tmp_path)))
    result.assert_refused("does not load", "Stock PyTorch")


def install_only(folder):
    sys.path.insert(0, folder)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.mark.parametrize(
    "settings",
    [
        {"CUDA_GRAPHS": 1},
        {"FP4": 1},
        {"SHARDING": "optimizer"},
        {"GRADIENT_REDUCTION": "bf16"},
        {"FP8_ACT": 1, "FP8": 1},
        {"FP8_PROVIDER": "torch", "FP8": 1},
        {"FP8_RECIPE": "current", "FP8": 1},
        {"COMPILE": 1, "FP8": 1},
        {"COMPILE": 1, "HPU_MODE": "lazy"},
        {"SHARDING": "fsdp", "HPU_MODE": "lazy"},
    ],
    ids=str,
)
def test_settings_that_gaudi_does_not_support_are_rejected(train, short, settings):
    result = train("llama31", short["llama31"] | {"DEVICE": "hpu"} | settings)
    result.assert_refused("{}={}".format(*next(iter(settings.items()))))


def test_bert_is_advised_a_sharding_that_it_has(train, short):
    train("bert", short["bert"] | {"DEVICE": "hpu", "SHARDING": "optimizer"}).assert_refused("Set SHARDING=none")
