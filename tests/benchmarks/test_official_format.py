"""Give the engine's log for each official config to MLCommons' checker.

The compute is scripted, and the files have the official shapes and no content, so this says nothing about convergence.
"""

import json
import shutil
import struct
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import repeat

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from mlperf_train.backends.select import open_backend
from mlperf_train.commands.prepare import prepare
from mlperf_train.config.load import shipped_configs
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.formats.tensorflow import masked_crc
from mlperf_train.engine import run as engine_run
from mlperf_train.mllog.reader import read_log
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.rules.facts import facts_of
from mlperf_train.rules.rounds import rounds_for
from mlperf_train.score import check
from tests.support.assets import LLAMA31_ROPE, write_index
from tests.support.clicks import write_hollow_criteo
from tests.support.graphs import write_hollow_igbh
from tests.support.helpers import settings_of

OFFICIAL = [name for name in shipped_configs() if not name.endswith("/mini") and "bridgetower" not in name]
# These script their evaluations in their own folders' tests.
OFFICIAL = [name for name in OFFICIAL if not name.startswith(("retinanet", "stable_diffusion"))]
# A value that misses each target, and one that just reaches it.
QUALITIES = {
    "resnet": (0.5, 0.7595),
    "bert": (0.5, 0.7202),
    "dlrm_dcnv2": (0.8027, 0.8028),
    "rgat": (0.7, 0.7203),
    "llama2_70b_lora": (0.94, 0.924),
    "llama31_8b": (3.31, 3.299),
    "llama31_405b": (5.61, 5.599),
}
# How often published runs with these hyperparameters evaluate, and where first and last.
PUBLISHED = {
    "resnet/DGXH100": (9, "epoch_num", (3, 35)),
    "bert/DGXH100": (17, "epoch_num", (150_528, 2_550_528)),
    "dlrm/DGXH100": (15, "samples_count", (3793 * 55_296, 15 * 3793 * 55_296)),
    "rgat/DGXH100": (17, "epoch_num", (0.05, 0.85)),
    "llama_lora/DGXB200": (5, "samples_count", (1536, 3072)),
    "llama31/DGXB200_8b": (14, "samples_count", (12_288, 172_032)),
    "llama31/GB200x512_405b": (4, "samples_count", (276_480, 331_776)),
}
# MLCommons' C4 files: their token type, and the bytes of each .bin.
C4 = {
    "8b": ("<i4", {"train.en_6": 83_976_774_280, "validation-91205-samples.en": 166_568_364}),
    "405b": (
        "<u2",
        {"train.en_6": 47_578_969_786, "train.en_7": 47_976_859_012, "validation-91205-samples.en": 94_373_710},
    ),
}


def write_hollow_checkpoint(folder, model, stem="model"):
    """Sparse safetensors files with a stock model's names and shapes."""
    model.config.save_pretrained(folder)
    parameters = list(model.named_parameters())
    shards = [parameters[first : first + 20] for first in range(0, len(parameters), 20)]
    for number, shard in enumerate(shards):
        header, size = {}, 0
        for name, tensor in shard:
            header[name] = {
                "dtype": "BF16",
                "shape": tensor.shape,
                "data_offsets": [size, size := size + 2 * tensor.numel()],
            }
        text = json.dumps(header).encode()
        with (folder / f"{stem}-{number:05}-of-{len(shards):05}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + size)


def write_hollow_hdf5(path, rows):
    widths = {"input_ids": 512, "input_mask": 512, "segment_ids": 512, "masked_lm_positions": 76, "masked_lm_ids": 76}
    with h5py.File(path, "w") as file:
        file.create_dataset("next_sentence_labels", (rows,), "i1", chunks=True)
        for name, width in widths.items():
            file.create_dataset(name, (rows, width), "i2", chunks=True)


def write_hollow_parquet(folder, length):
    folder.mkdir()
    for name, rows in (("train", 3901), ("validation", 173)):
        column = pa.ListArray.from_arrays(np.arange(rows + 1) * length, np.zeros(rows * length, np.int32))
        pq.write_table(pa.table({"input_ids": column, "labels": column}), folder / f"{name}-00000-of-00001.parquet")


def write_hollow_c4(folder, kind, sizes):
    """A few huge documents stand for the real ones."""
    for name, size in sizes.items():
        whole, rest = divmod(size // np.dtype(kind).itemsize, 2**30)
        index = write_index(folder / f"c4-{name}_text_document.idx", [2**30] * whole + [rest], kind)
        with index.with_suffix(".bin").open("wb") as file:
            file.truncate(size)


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    root = tmp_path_factory.mktemp("official")
    empty_record = bytes(8) + struct.pack("<II", masked_crc(bytes(8)), masked_crc(b""))
    (root / "train-00000-of-00001").write_bytes(empty_record * 1_281_167)
    (root / "validation-00000-of-00001").write_bytes(empty_record * 50_000)
    (root / "wikipedia").mkdir()
    write_hollow_hdf5(root / "wikipedia/part_0.hdf5", 156_726_829)
    write_hollow_hdf5(root / "wikipedia/part_eval_10k.hdf5", 10_000)
    write_hollow_parquet(root / "reports", 8192)
    for size, files in C4.items():
        write_hollow_c4(root / "c4" / size, *files)
    with torch.device("meta"):
        bert = transformers.BertForPreTraining(
            transformers.BertConfig(
                hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
            )
        )
        sizes = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
        llama = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, intermediate_size=28672, rms_norm_eps=1e-5)
        )
        sizes = {"hidden_size": 16384, "num_hidden_layers": 126, "num_attention_heads": 128, "num_key_value_heads": 8}
        sizes |= {"intermediate_size": 53248, "vocab_size": 128256, "max_position_embeddings": 2**17}
        llama31 = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, rms_norm_eps=1e-5, rope_parameters=dict(LLAMA31_ROPE))
        )
    write_hollow_checkpoint(root / "llama31", llama31)
    write_hollow_checkpoint(root / "bert", bert, stem="model.ckpt-28252")
    write_hollow_checkpoint(root / "bert-large-uncased", bert)
    write_hollow_checkpoint(root / "llama", llama)
    yield {
        "resnet": {"DATADIR": root},
        "bert": {"DATADIR": root / "wikipedia", "MODEL": root / "bert"},
        "dlrm": {"DATADIR": write_hollow_criteo(root / "criteo")},
        "llama_lora": {"DATADIR": root / "reports", "MODEL": root / "llama"},
        "llama31": {"DATADIR": root / "c4"},
        "rgat": {"DATADIR": write_hollow_igbh(root / "igbh"), "FEATURE_DTYPE": "fp8"},
        "405b": {"DATADIR": root / "c4", "MODEL": root / "llama31"},
    }
    shutil.rmtree(root / "criteo")
    for path in [*root.glob("*/*.safetensors"), *root.glob("c4/*/*.bin")]:
        path.unlink()  # A backup tool would see a terabyte.
    shutil.rmtree(root / "igbh")


class NoFeed(nullcontext):
    workers, stage = 1, DeviceStage()

    def __init__(self, *_, training):
        super().__init__(self)

    def load(self, _):
        return repeat([])


class ScriptedStepper:
    gradient_norm = None

    def __init__(self, metric, qualities):
        self.results = ({metric: quality} for quality in qualities)

    def step(self, *_):
        return torch.ones(())

    def evaluate(self, _):
        return next(self.results)


def scripted_log(name, settings, misses, path, monkeypatch):
    """The target is reached after `misses` evaluations."""
    settings = replace(settings_of(name, settings), warmup_train_steps=0)
    prepared = prepare(settings, settings.layout(settings.dgxngpu * settings.dgxnnodes).dp, thorough=False)
    assert prepared.spec.departures == []
    miss, hit = QUALITIES[prepared.spec.name]
    qualities = [miss] * misses + [hit]
    on_cpu = replace(settings, device="cpu", cuda_graphs=False, fp4=False, fp8_attention=False)
    backend = open_backend(on_cpu, Placement())
    job = engine_run.Job(prepared.benchmark, prepared.spec, prepared.fingerprint, "config.sh", backend, World())
    monkeypatch.setattr(engine_run, "Feed", NoFeed)
    monkeypatch.setattr(engine_run, "build_stepper", lambda *_: ScriptedStepper(settings.facts.metric, qualities))
    engine_run.TimedRun(job, 1, path.parent, int(path.stem.removeprefix("result_"))).execute()
    return read_log(path)


def other_rounds():
    for name, facts in zip(PUBLISHED, map(facts_of, QUALITIES), strict=True):
        yield from ((name, version) for version in rounds_for(facts) if version != facts.ruleset)


def official_checker(log):
    command = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--usage", "training", "--werror"]
    command += ["--ruleset", log.value("ruleset"), log.path.name]
    return subprocess.run(command, cwd=log.path.parent, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFICIAL)
def test_the_log_passes_mlcommons_checker(places, tmp_path, monkeypatch, name):
    count, unit, first_and_last = PUBLISHED.get(name, (2, None, None))
    inputs = places["405b" if name.endswith("405b") else name.partition("/")[0]]
    log = scripted_log(name, inputs, count - 1, tmp_path / "result_0.txt", monkeypatch)
    verdict = official_checker(log)
    assert verdict.returncode == 0 and "SUCCESS" in verdict.stderr, verdict.stderr
    assert log.value("submission_division") == "closed"
    # The written rules hold too, except that a scripted run clears no cache.
    assert [finding.rule for finding in check(log.path, strict=True)[0].runs[0].findings] == ["cache-clear"]
    evaluations = log.all("eval_accuracy")
    assert len(evaluations) == count
    assert not unit or (evaluations[0].metadata[unit], evaluations[-1].metadata[unit]) == first_and_last
    # The convergence checker matches these words anywhere in a line.
    for word in ("global_batch_size", "submission_benchmark", "eval_accuracy", "eval_error"):
        assert log.path.read_text().count(word) == len(log.all(word))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "version"), list(other_rounds()))
def test_the_log_for_another_round_passes_that_rounds_checker(places, tmp_path, monkeypatch, name, version):
    inputs = places["405b" if name.endswith("405b") else name.partition("/")[0]] | {"MLPERF_RULESET": f"v{version[:3]}"}
    log = scripted_log(name, inputs, 1, tmp_path / "result_0.txt", monkeypatch)
    assert log.value("ruleset") == version and official_checker(log).returncode == 0
    assert [finding.rule for finding in check(log.path, strict=True)[0].runs[0].findings] == ["cache-clear"]


@pytest.mark.parametrize("name", ["resnet/DGXH100", "llama_lora/DGXH100"])
@pytest.mark.slow
def test_a_log_with_device_energy_passes_that_checker(places, tmp_path, monkeypatch, name):
    monkeypatch.setattr(
        "mlperf_train.backends.cpu.backend.CpuBackend.open_power_meter", lambda _: nullcontext(lambda: 700.0)
    )
    log = scripted_log(name, places[name.partition("/")[0]] | {"ENERGY": 1}, 1, tmp_path / "result_0.txt", monkeypatch)
    assert log.value("device_energy") > 0 and official_checker(log).returncode == 0


def test_a_miss_fails_that_checker_and_gets_no_evaluation_off_the_cadence(places, tmp_path, monkeypatch):
    log = scripted_log("resnet/DGXH100", places["resnet"], 99, tmp_path / "result_0.txt", monkeypatch)
    assert official_checker(log).returncode == 1
    assert [record.metadata["epoch_num"] for record in log.all("eval_accuracy")] == list(range(3, 40, 4))


@pytest.mark.parametrize(
    ("family", "setting", "cause"),
    [
        ("resnet", {"TARGET": 0.7}, "target"),
        ("resnet", {"EVAL_PERIOD": 1}, "EVAL_PERIOD"),
        ("resnet", {"RESNET_WIDTH": 32}, "width"),
        ("resnet", {"CROP_MIN_AREA": 0.08}, "CROP_MIN_AREA"),
        ("bert", {"EVAL_ITER_SAMPLES": 50_000}, "cadence"),
        ("bert", {"DROPOUT": 0}, "DROPOUT"),
        ("bert", {"MAX_STEPS": 10}, "steps"),
        ("dlrm", {"NUMEPOCHS": 2}, "NUMEPOCHS"),
        ("dlrm", {"MAX_TABLE_ROWS": 39_999_999}, "rows"),
        ("dlrm", {"EMBEDDING_DIM": 64}, "width"),
        ("dlrm", {"EVALS_PER_EPOCH": 40}, "EVALS_PER_EPOCH"),
        ("rgat", {"DROPOUT": 0}, "DROPOUT"),
        ("rgat", {"EVAL_FREQUENCY": 0.01}, "EVAL_FREQUENCY"),
        ("rgat", {"NUM_HEADS": 8}, "heads"),
        ("llama_lora", {"SKIP_EVALS": 7}, "cadence"),
        ("llama_lora", {"LORA_DROPOUT": 0}, "LORA_DROPOUT"),
        ("llama31", {"VAL_CHECK_INTERVAL": 100}, "cadence"),
        ("llama31", {"VAL_SAMPLES": 2048}, "evaluation samples"),
        ("llama31", {"OVERWRITTEN_NUM_LAYERS": 2}, "layers"),
        ("llama31", {"TARGET": 5.6}, "target"),
    ],
)
def test_a_changed_setting_makes_a_run_custom(places, family, setting, cause):
    assert_custom(family, places[family] | setting, cause)


def test_other_data_or_weights_make_a_run_custom(places, tmp_path):
    assert_custom(
        "bert", places["bert"] | {"MODEL": places["bert"]["MODEL"].with_name("bert-large-uncased")}, "checkpoint"
    )
    write_hollow_hdf5(tmp_path / "home_made.hdf5", 9000)
    with h5py.File(tmp_path / "home_made.hdf5", "a") as file:
        file["masked_lm_positions"][0, 0] = 1
    assert_custom("bert", places["bert"] | {"EVALDIR": tmp_path / "home_made.hdf5"}, "evaluation samples")
    write_hollow_parquet(tmp_path / "short", 4096)
    assert_custom("llama_lora", places["llama_lora"] | {"DATADIR": tmp_path / "short"}, "row length")
    assert_custom(
        "llama31", {"DATADIR": places["llama31"]["DATADIR"] / "405b"}, "training samples", "evaluation tokens"
    )


def test_a_hyperparameter_that_the_closed_division_fixes_makes_a_run_open(places):
    spec = prepare(settings_of("resnet", places["resnet"] | {"MOM": 0.8}), 8, thorough=False).spec
    assert (spec.name, spec.division) == ("resnet", "open")
    spec = prepare(settings_of("llama31/GB200x512_405b", places["405b"] | {"LR": 1e-4}), 8, thorough=False).spec
    assert (spec.name, spec.division) == ("llama31_405b", "open")


def assert_custom(family, settings, *causes):
    spec = prepare(settings_of(family, settings), 8, thorough=False).spec
    assert (spec.name, spec.division) == (f"{family}_custom", "open")
    assert [departure.trait for departure in spec.departures] == list(causes)


@pytest.mark.parametrize("name", ["validation-91205-samples.en", "validation-own"])
def test_the_official_training_file_with_another_evaluation_set_is_not_official(places, tmp_path, name):
    for path in (places["llama31"]["DATADIR"] / "8b").glob("c4-train*"):
        (tmp_path / path.name).symlink_to(path)
    write_hollow_c4(tmp_path, C4["8b"][0], {name: 4 * 2000 * 8192})
    spec = prepare(settings_of("llama31/DGXB200_8b", {"DATADIR": tmp_path}), 8, thorough=False).spec
    assert spec.tier == "custom" and "evaluation tokens: 16384000 (official: 41642091)" in spec.refusal
