"""NeMo's distributed checkpoints give the same model as the Hugging Face files from which they were made."""

import json
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import torch

from mlperf_train.benchmarks.llm.checkpoint import find_llama
from mlperf_train.benchmarks.llm.model import RopeScaling
from mlperf_train.benchmarks.llm.weights import LlamaSpec
from mlperf_train.errors import InputError
from mlperf_train.weights.checkpoint import Part
from mlperf_train.weights.digest import weights_digest
from tests.support.assets import llama_rows, row_losses, stock_llama
from tests.support.helpers import figures, load_llama, relative_error
from tests.support.nemo import LAYER, LLAMA31, megatron_tensors, write_nemo
from tests.support.ranks import run_ranks
from tests.support.text_assets import write_tokenizer


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    stock, folder = stock_llama(num_attention_heads=8).bfloat16(), tmp_path_factory.mktemp("nemo")
    stock.save_pretrained(folder / "stock")
    return stock, write_nemo(stock, folder / "nemo", tp=2), folder / "stock"


@pytest.fixture
def nemo(written, tmp_path):
    return shutil.copytree(written[1], tmp_path / "nemo")


@pytest.mark.parametrize(
    ("changes", "tp"),
    [
        ({}, 1),
        ({"tie_word_embeddings": True}, 2),
        (LLAMA31, 1),
    ],
)
def test_the_losses_are_those_of_transformers(tmp_path, changes, tp):
    stock, rows = stock_llama(**changes), llama_rows(3, 0)
    checkpoint, shape = find_llama(str(write_nemo(stock, tmp_path, tp)), "")
    assert shape.rope_scaling == (RopeScaling() if "rope_parameters" in changes else None)
    model = load_llama(LlamaSpec(shape, 0, False, pickle.loads(pickle.dumps(checkpoint))))
    _, losses = model(*(torch.tensor(rows[name]) for name in ("input_ids", "labels")))
    assert relative_error(losses, row_losses(stock, rows)) < 1e-6


def test_any_block_of_any_tensor_is_the_stock_one(written):
    stock, nemo, _ = written
    (checkpoint, _), rng = find_llama(str(nemo / "weights"), ""), np.random.default_rng(0)
    assert checkpoint.shapes == {name: tensor.shape for name, tensor in stock.state_dict().items()}
    for name, tensor in [*stock.state_dict().items()] * 5:
        where = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in tensor.shape)
        checkpoint.load_parts([Part(name, where, found := torch.empty(tensor[where].shape))])
        assert torch.equal(found, tensor[where].float()), (name, where)


def test_the_digest_is_that_of_the_same_weights_in_safetensors(written):
    assert len({weights_digest(find_llama(str(folder), "")[0]) for folder in written[1:]}) == 1


def test_a_few_rows_and_the_digest_are_read_without_the_rest(tmp_path):
    stock = stock_llama(vocab_size=40_000, num_hidden_layers=1)
    checkpoint, _ = find_llama(str(write_nemo(stock, tmp_path)), "")
    tracemalloc.start()
    try:
        checkpoint.load_parts([Part("lm_head.weight", np.s_[30_000:30_010, :], found := torch.empty(10, 64))])
        weights_digest(checkpoint)
        assert tracemalloc.get_traced_memory()[1] < stock.lm_head.weight.nbytes / 10
    finally:
        tracemalloc.stop()
    assert torch.equal(found, stock.lm_head.weight[30_000:30_010])


def test_the_tokenizer_tells_the_padding_of_the_vocabulary_and_405b_keeps_the_first_rows(tmp_path):
    size = len(write_tokenizer(tmp_path / "context/nemo_tokenizer", 60))
    stock = stock_llama(vocab_size=size)
    (tmp_path / "context").rename(tmp_path / "aside")
    write_nemo(stock, tmp_path, tensors=megatron_tensors(stock, padding=128 - size))
    (tmp_path / "aside/nemo_tokenizer").rename(tmp_path / "context/nemo_tokenizer")
    assert find_llama(str(tmp_path), "")[1].vocabulary == size
    checkpoint, shape = find_llama(str(tmp_path), "", vocabulary=32)
    assert torch.equal(load_llama(LlamaSpec(shape, 0, False, checkpoint)).head.weight, stock.lm_head.weight[:32])


def test_nothing_that_the_files_name_is_called(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    call = {"_target_": "os.mkdir", "_call_": True, "path": str(tmp_path / "called")}
    checkpoint, shape = find_llama(
        str(write_nemo(stock_llama(), tmp_path, extra=[MakesFolder()], init_method=call)), ""
    )
    load_llama(LlamaSpec(shape, 0, False, checkpoint))
    assert not (tmp_path / "called").exists()
    pickle.loads((tmp_path / "weights/.metadata").read_bytes())
    assert (tmp_path / "called").exists()


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "in zarr form.*Export": lambda nemo: (nemo / "weights/metadata.json").write_text(
        json.dumps({"sharded_backend": "zarr"})
    ),
    r"\.metadata is missing.*hidden": lambda nemo: (nemo / "weights/.metadata").unlink(),
    r"cannot read .*\.metadata": lambda nemo: os.truncate(nemo / "weights/.metadata", 500),
    "__0_1.distcp is incomplete": lambda nemo: os.truncate(nemo / "weights/__0_1.distcp", 500),
    "join __0_0.distcp0.part": lambda nemo: (nemo / "weights/__0_0.distcp").rename(nemo / "weights/__0_0.distcp0.part"),
    "cannot read .*model.yaml": lambda nemo: (nemo / "context/model.yaml").unlink(),
    "does not describe a Llama": lambda nemo: replace_in(nemo / "context/model.yaml", "LlamaConfig", "GemmaConfig"),
    "activation_func = 'gelu'": lambda nemo: replace_in(nemo / "context/model.yaml", "silu", "gelu"),
    "rotary_percent = 0.5": lambda nemo: replace_in(nemo / "context/model.yaml", "percent: 1.0", "percent: 0.5"),
    "rows in linear_qkv": lambda nemo: replace_in(nemo / "context/model.yaml", "groups: 2", "groups: 4"),
    "holds model.layers.1": lambda nemo: replace_in(nemo / "context/model.yaml", "layers: 2", "layers: 1"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_foreign_folder_is_refused_before_any_weight_is_read(nemo, message):
    DAMAGE[message](nemo)
    with pytest.raises(InputError, match=message):
        find_llama(str(nemo), "")


def test_a_bias_is_refused_and_not_dropped(tmp_path):
    stock = stock_llama()
    tensors = megatron_tensors(stock) | {f"{LAYER}.self_attention.linear_qkv.bias": (torch.ones(2, 128), 1)}
    with pytest.raises(InputError, match=r"linear_qkv\.bias, which has no place"):
        find_llama(str(write_nemo(stock, tmp_path, tensors=tensors)), "")


def test_prepare_names_a_file_whose_content_is_damaged(nemo, tiny, train):
    path = nemo / "weights/__0_1.distcp"
    path.write_bytes(bytes(path.stat().st_size))
    train("llama_lora", tiny["llama_lora"] | {"MODEL": nemo}, command="prepare").assert_refused(path)


@pytest.mark.slow
def test_sharded_ranks_train_as_one_process_does_on_the_stock_files(written, tiny, train, tmp_path):
    _, nemo, stock = written
    settings = tiny["llama_lora"] | {"LORA_DROPOUT": 0, "MINIBS": 2, "MAX_STEPS": 2}
    expected = train("llama_lora", settings | {"MODEL": stock, "MINIBS": 4})
    found = run_ranks(4, "llama_lora", settings | {"MODEL": nemo, "TP": 2, "SHARDING": "fsdp"}, tmp_path / "run")
    assert figures(found) == pytest.approx(figures(expected), abs=1e-4)
    assert found.log().value("starting_weights") == expected.log().value("starting_weights")
