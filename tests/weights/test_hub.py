"""A Hub name downloads the files that transformers would load. The tests run their own local Hub server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, hf_api, hf_hub_download

from mlperf_train.benchmarks.llm.chat_model import kind_of_model
from mlperf_train.benchmarks.llm.checkpoint import find_llama, model_folder
from mlperf_train.errors import InputError
from mlperf_train.weights.find import find_checkpoint
from tests.support.assets import stock_llama
from tests.support.full_disk import file_size_limit

NAME = "someone/llama"


class Repository(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        state.requests.append(self.path)
        files = {path.name: path.read_bytes() for path in sorted(state.folder.iterdir())}
        commit, name = hashlib.sha1(b"".join(files.values())).hexdigest(), self.path.rpartition("/")[2]
        if self.path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": commit, "siblings": [{"rfilename": each} for each in files]}).encode()
        else:
            body = files[name]
            state.sent += [name] * (self.command == "GET")
        self.send_response(200)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        server.state = SimpleNamespace(folder=tmp_path / "repository", sent=[], requests=[])
        stock_llama().save_pretrained(server.state.folder)
        (server.state.folder / "vocab.txt").write_text("a\n")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        changes = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        changes |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in changes.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        yield server.state
        server.shutdown()


def head():
    checkpoint, shape = find_llama(NAME, "")
    checkpoint.load({"lm_head.weight": (found := torch.empty(shape.vocabulary, shape.hidden))})
    return found


@pytest.mark.parametrize("weights", ["model.safetensors", "best.safetensors", "pytorch_model.bin"])
def test_only_the_weights_that_get_loaded_are_downloaded(hub, weights):
    stock = stock_llama()
    for name in ("model.fp16.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin.index.json"):
        (hub.folder / name).write_text("stale")
    if weights == "best.safetensors":
        (hub.folder / "model.safetensors").rename(hub.folder / weights)
        (hub.folder / "config.json").write_text(json.dumps(stock.config.to_dict() | {"transformers_weights": weights}))
    elif weights == "pytorch_model.bin":
        (hub.folder / "model.safetensors").unlink()
        torch.save(stock.state_dict(), hub.folder / weights)
    assert torch.equal(head(), stock.lm_head.weight)
    assert sorted(hub.sent) == sorted(["config.json", "vocab.txt", weights])


@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_a_cached_model_causes_no_request_and_changes_only_when_it_is_downloaded_again(hub, has_vocabulary):
    if not has_vocabulary:
        (hub.folder / "vocab.txt").unlink()
    first = head()
    (later := stock_llama(num_hidden_layers=1)).save_pretrained(hub.folder)
    hub.requests.clear()
    assert torch.equal(head(), first) and find_checkpoint(NAME, "") and not hub.requests
    for path in hub.folder.iterdir():
        hf_hub_download(NAME, path.name)
    assert torch.equal(head(), later.lm_head.weight) and not torch.equal(head(), first)


def test_the_vocabulary_of_weights_that_another_program_cached_is_fetched_only_if_it_is_needed(hub):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(NAME, name)
    hub.requests.clear()
    assert len(head()) and not hub.requests
    assert (model_folder(NAME, "") / "vocab.txt").is_file()


def test_a_chat_template_is_downloaded_with_the_model(hub):
    (hub.folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert "chat template" in kind_of_model(NAME, find_llama(NAME, "")[0])


def test_an_adapter_is_refused_before_any_weights_are_downloaded(hub):
    (hub.folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "someone/base"}))
    with pytest.raises(InputError, match=r"PEFT adapter.*someone/base"):
        head()
    assert "model.safetensors" not in hub.sent


def test_a_full_cache_is_not_blamed_on_the_network(hub):
    with file_size_limit(10_000), pytest.raises(InputError, match=r"cannot write.*HF_HOME"):
        head()
