"""A chat or instruct model has the base model's shape, but never an official name."""

import json

import pytest

from mlperf_train.benchmarks.llm.chat_model import BASE_MODEL, kind_of_model
from mlperf_train.benchmarks.llm.checkpoint import find_llama
from tests.support.assets import stock_llama
from tests.support.nemo import write_nemo


@pytest.mark.parametrize(
    ("config", "model", "benchmark"),
    [
        ("llama_lora/DGXB200", "meta-llama/Llama-2-70b-hf", "llama2_70b_lora"),
        ("llama_lora/DGXB200", "/absent/chatterjee/Llama-2-70b-hf", "llama2_70b_lora"),
        ("llama_lora/DGXB200", "meta-llama/Llama-2-70b-chat-hf", "llama_lora_custom"),
        ("llama31/GB200x512_405b", "meta-llama/Llama-3.1-405B", "llama31_405b"),
        ("llama31/GB200x512_405b", "meta-llama/Llama-3.1-405B-Instruct", "llama31_custom"),
        (
            "llama31/GB200x512_405b",
            "/absent/models--meta-llama--Llama-3.1-405B-Instruct/snapshots/0a",
            "llama31_custom",
        ),
    ],
)
def test_plan_goes_by_the_name_of_a_model_that_is_not_here(train, config, model, benchmark):
    assert json.loads(train(config, {"MODEL": model}, "--json", command="plan").out)["benchmark"] == benchmark


@pytest.mark.parametrize(
    ("name", "fields", "sign"),
    [
        ("tokenizer_config.json", {"chat_template": None}, None),
        ("config.json", {"_name_or_path": "meta-llama/Llama-2-70b-hf", "eos_token_id": 128001}, None),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}, "chat template"),
        ("chat_template.jinja", {}, "chat template"),
        ("config.json", {"_name_or_path": "meta-llama/Llama-2-70b-chat-hf"}, "name in its config.json"),
        ("config.json", {"eos_token_id": [128001, 128008, 128009]}, "end-of-turn token"),
    ],
)
def test_a_renamed_folder_is_told_by_its_files(tmp_path, name, fields, sign):
    stock_llama().save_pretrained(folder := tmp_path / "model")
    before = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    (folder / name).write_text(json.dumps(before | fields))
    kind = kind_of_model(str(folder), find_llama(str(folder), "")[0])
    assert sign in kind if sign else kind == BASE_MODEL


def test_a_link_and_a_nemo_folder_are_told_too(tmp_path):
    (link := tmp_path / "model").symlink_to(write_nemo(stock_llama(), tmp_path / "70B-Instruct"))
    assert "folder's name" in kind_of_model(str(link), find_llama(str(link), "")[0])
    folder = link.resolve().rename(tmp_path / "70B")
    assert kind_of_model(str(folder), find_llama(str(folder), "")[0]) == BASE_MODEL
    (folder / "context/nemo_tokenizer").mkdir()
    (folder / "context/nemo_tokenizer/tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    assert "chat template" in kind_of_model(str(folder), find_llama(str(folder), "")[0])
