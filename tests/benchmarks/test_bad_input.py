"""Damaged data and weights produce one message that names the cause, and no run."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlperf_train.data import pool
from tests.support.assets import bert_rows, llama_rows, write_hdf5, write_parquet
from tests.support.helpers import FAMILIES, TENSORFLOW, flags, run_process

each_command = pytest.mark.parametrize("command", ["run", "prepare"])


@pytest.fixture
def own(tiny, tmp_path):
    """Return a function that makes a benchmark's settings point at copies, which a test may damage."""

    def copy(family, **places):
        settings = tiny[family] | places
        names = [name for name in ("DATADIR", "MODEL") if name in settings]
        return settings | {name: shutil.copytree(settings[name], tmp_path / name) for name in names}

    return copy


def truncate(path):
    os.truncate(path, path.stat().st_size * 2 // 3)
    return path


def flip_a_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)
    return path


@each_command
@pytest.mark.parametrize(
    ("family", "places", "setting", "pattern"),
    [
        ("resnet", {"DATADIR": TENSORFLOW / "imagenet"}, "DATADIR", "train-00001*"),
        ("bert", {}, "DATADIR", "train/part_1.hdf5"),
        ("bert", {"DATADIR": TENSORFLOW / "wikipedia"}, "DATADIR", "eval_10k"),
        ("bert", {}, "MODEL", "model.safetensors"),
        ("bert", {}, "MODEL", "config.json"),
        ("bert", {"MODEL": TENSORFLOW / "checkpoint"}, "MODEL", "*.index"),
        ("bert", {"MODEL": TENSORFLOW / "checkpoint"}, "MODEL", "*.data-*"),
        ("llama_lora", {}, "DATADIR", "validation*"),
        ("llama_lora", {}, "MODEL", "model-00002*"),
    ],
)
def test_a_truncated_file(own, train, command, family, places, setting, pattern):
    settings = own(family, **places)
    path = truncate(next(settings[setting].glob(pattern)))
    train(family, settings, command=command).assert_refused(path)


@pytest.mark.parametrize(
    ("family", "places", "setting", "pattern"),
    [
        ("resnet", {"DATADIR": TENSORFLOW / "imagenet"}, "DATADIR", "train-00001*"),
        ("bert", {"MODEL": TENSORFLOW / "checkpoint"}, "MODEL", "*.data-*"),
        ("llama_lora", {}, "MODEL", "model-00002*"),
        ("llama_lora", {}, "MODEL", "config.json"),
    ],
)
def test_a_missing_file(own, train, family, places, setting, pattern):
    settings = own(family, **places)
    (path := next(settings[setting].glob(pattern))).unlink()
    train(family, settings).assert_refused(path.name)


@pytest.mark.parametrize(
    ("family", "setting", "words"),
    [
        ("resnet", "DATADIR", ["image-net.org", "train/<class>"]),
        ("bert", "DATADIR", ["mlcommons", "eval_10k"]),
        ("bert", "MODEL", ["mlcommons", "model.ckpt-28252"]),
        ("llama_lora", "DATADIR", ["regisss", "parquet"]),
        ("llama_lora", "MODEL", ["gated", "meta-llama"]),
    ],
)
@pytest.mark.parametrize("place", ["", "empty", "nowhere"])
def test_absent_inputs_say_where_to_get_them(tiny, train, tmp_path, family, setting, words, place):
    (tmp_path / "empty").mkdir()
    result = train(family, tiny[family] | {setting: place and tmp_path / place}, command="prepare")
    result.assert_refused(*words, tmp_path / place if place else setting)


@each_command
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors, name: tensors.pop(name), "has no tensor"),
        (lambda tensors, name: tensors.update({name: torch.zeros(33, 32)}), "[33, 32]"),
        (lambda tensors, name: tensors[name].fill_(torch.nan), "NaN"),
        (lambda tensors, name: tensors.update({name: tensors[name].to(torch.int8)}), "quantized"),
        (lambda tensors, name: tensors.update({f"{name}s": torch.ones(1)}), "has no place"),
    ],
)
def test_a_tensor_that_does_not_fit_is_never_replaced_by_a_random_one(own, train, command, change, words):
    settings, name = own("bert"), "bert.pooler.dense.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(settings["MODEL"] / "model.safetensors").items()}
    change(tensors, name)
    save_file(tensors, settings["MODEL"] / "model.safetensors")
    train("bert", settings, command=command).assert_refused(name, words)


def test_a_damaged_tensorflow_tensor(own, train):
    settings = own("bert", MODEL=TENSORFLOW / "checkpoint")
    path = flip_a_byte(next(settings["MODEL"].glob("*.data-*")), 3)
    train("bert", settings).assert_refused(path, "bert/embeddings/LayerNorm/beta")


def test_pickled_code_is_not_run(tiny, train, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "model.pt")
    train("bert", tiny["bert"] | {"MODEL": tmp_path / "model.pt"}).assert_refused("model.pt", "not safe")
    (tmp_path / "train.npy").touch()
    train("llama_lora", tiny["llama_lora"] | {"DATADIR": tmp_path}).assert_refused("pickles")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_hidden_layers", "2"), ("hidden_act", "relu"), ("model_type", "qwen2"), ("rms_norm_eps", [])],
)
def test_an_unsupported_model_config(own, train, key, value):
    path = (settings := own("llama_lora"))["MODEL"] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}), encoding="utf-8-sig")
    train("llama_lora", settings).assert_refused(path, key)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (llama_rows(3, 0, length=10), "rows of 10"),
        ({name: column + 90 for name, column in llama_rows(3, 0).items()}, "token 109"),
        ({"input_ids": llama_rows(3, 0)["input_ids"]}, "labels"),
        (llama_rows(3, 0) | {"labels": [[-100] * 24] * 3}, "no loss"),
        (dict.fromkeys(("input_ids", "labels"), ([1] * 24, [1] * 23)), "one length"),
    ],
)
def test_parquet_that_does_not_fit(own, train, rows, words):
    path = write_parquet((settings := own("llama_lora"))["DATADIR"] / "validation-00000-of-00001.parquet", rows)
    train("llama_lora", settings).assert_refused(path, words)


def test_a_null_among_a_rows_tokens(own, train):
    rows = dict.fromkeys(("input_ids", "labels"), ([1, 2] * 12, [1, 2] * 11 + [3, None]))
    path = write_parquet((settings := own("llama_lora"))["DATADIR"] / "train-00000-of-00001.parquet", rows)
    train("llama_lora", settings, command="prepare").assert_refused(path, "sample 1 has a null")


def test_shifted_labels(own, train):
    rows = llama_rows(3, 0) | {"labels": np.roll(llama_rows(3, 0)["labels"], -1, axis=1)}
    path = write_parquet((settings := own("llama_lora"))["DATADIR"] / "train-00000-of-00001.parquet", rows)
    train("llama_lora", settings, command="prepare").assert_refused(path, "shifted")


def test_prepare_fails_on_part_of_the_official_data(tiny, train):
    result = train("resnet/DGXH100", {"DATADIR": tiny["resnet"]["DATADIR"]}, command="prepare")
    assert result.status == 1 and "training samples: 33 (official: 1281167)" in result.err


@pytest.mark.slow
def test_a_missing_compiler(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    run_process(["llama_lora", *flags(tiny["llama_lora"] | {"COMPILE": 1})], tmp_path).assert_refused("COMPILE=0")


def test_hdf5_that_does_not_fit(own, train):
    path = (settings := own("bert"))["DATADIR"] / "train/part_1.hdf5"
    with h5py.File(path, "a") as file:
        del file["segment_ids"]
    train("bert", settings).assert_refused(path, "segment_ids")
    (rows := bert_rows(3, 0))[2]["input_ids"][1] = 5000
    write_hdf5(path, rows)
    train("bert", settings, command="prepare").assert_refused(path, "sample 2", 5000)


def test_rows_longer_than_the_models_positions(tiny, train, tmp_path):
    path = write_hdf5(tmp_path / "eval.hdf5", bert_rows(2, 0), fixed=True)
    train("bert", tiny["bert"] | {"MODEL": TENSORFLOW / "checkpoint", "EVALDIR": path}).assert_refused(
        path, "16 positions"
    )


@pytest.mark.parametrize("copy", ["train/part_2.hdf5", "eval/part_eval.hdf5"])
def test_identical_shards(own, train, copy):
    folder = (settings := own("bert"))["DATADIR"]
    shutil.copy(folder / "train/part_0.hdf5", folder / copy)
    train("bert", settings, command="prepare").assert_refused("part_0.hdf5", copy, "identical")


def test_prepare_finds_a_damaged_record_also_on_several_cores(own, train, monkeypatch):
    monkeypatch.setattr(pool, "_MIN_POOL_BYTES", 0)
    settings = own("bert", DATADIR=TENSORFLOW / "wikipedia")
    path = flip_a_byte(settings["DATADIR"] / "part-00000-of-00001", -10)
    train("bert", settings, command="prepare").assert_refused(path, "sample 39", "checksum")


def test_a_damaged_image(own, train):
    path = truncate((settings := own("resnet"))["DATADIR"] / "val/dog/001.png")
    train("resnet", settings, command="prepare").assert_refused(path, "truncated")
    train("resnet/mini", {"DATADIR": settings["DATADIR"]}).assert_refused(path)
    unprepared = train("resnet", settings | {"NUM_WORKERS": 1})  # Only reading the sample reveals the damage.
    assert unprepared.status == 2 and str(path) in unprepared.err and "Traceback" not in unprepared.err
    assert unprepared.log().records[-1].metadata["status"] == "aborted"
    path.write_bytes(b"")
    train("resnet", settings).assert_refused(path, "empty")


def test_an_evaluation_folder_that_does_not_fit(own, train):
    folder = (settings := own("resnet"))["DATADIR"] / "val"
    (folder / "eel").rename(folder / "fox")
    train("resnet", settings).assert_refused(folder / "fox")
    for image in list(folder.glob("*/*.png")):
        image.replace(folder / image.name)
    train("resnet", settings).assert_refused(folder, "one folder for each class")


@pytest.mark.parametrize(
    ("setting", "words"),
    [({"DEVICE": "hpu"}, "DEVICE=hpu"), ({"DEVICE": "cuda"}, "finds 0"), ({"DGXNNODES": 2}, "torchrun")],
)
def test_an_absent_device(tiny, train, monkeypatch, setting, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train("bert", tiny["bert"] | setting).assert_refused(words)


def test_a_log_folder_that_cannot_be_made(tiny, train, tmp_path):
    (tmp_path / "file").touch()
    train("bert", tiny["bert"], logdir=tmp_path / "file/logs").assert_refused("LOGDIR", "file/logs")


@pytest.mark.parametrize("family", FAMILIES)
def test_prepare_writes_nothing_into_its_input_and_its_fingerprint_follows_the_content(
    own, tiny, train, tmp_path, family
):
    def fingerprint(settings):
        return json.loads(train(family, settings, "--json", command="prepare").out)["data_fingerprint"]

    settings = own(family)
    before = sorted(tmp_path.rglob("*"))
    digest = fingerprint(settings)
    assert sorted(tmp_path.rglob("*")) == before and digest == fingerprint(tiny[family])
    record = train(family, settings).log().first("data_fingerprint")
    assert (record.value, record.metadata["verified"]) == (digest, True)
    patterns = {"llama31": ("*.bin", "*.idx"), "rgat": ("seeds-*/*",)}
    for pattern in patterns.get(family, ("*.*",)):
        first, second = sorted(settings["DATADIR"].rglob(pattern))[-2:]
        first.rename(tmp_path / "spare"), second.rename(first), (tmp_path / "spare").rename(second)
    is_mini = "MINI" in settings  # A mini verifies its samples in every run.
    assert train(family, settings).log().first("data_fingerprint").metadata["verified"] is is_mini
    assert fingerprint(settings) != digest
