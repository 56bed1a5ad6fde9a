"""The shipped mini configs, on their real data and weights."""

import os
import socket
import subprocess
import sysconfig
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from mlperf_train.benchmarks.llama_lora.mini import split_functions
from mlperf_train.data.python_prose import split_paragraphs
from mlperf_train.rules.facts import FACTS
from tests.support.assets import write_images
from tests.support.bf16_units import bf16_units
from tests.support.helpers import COMMAND, make_benchmark, read_all

pytestmark = pytest.mark.slow


@pytest.fixture
def prepared(train):
    def prepare(name):
        result = train(name, {}, command="prepare")
        if "cannot reach" in result.err and not os.environ.get("CI"):
            pytest.skip("the Hugging Face Hub is out of reach")
        assert result.status == 0, result.err

    return prepare


ONE_RUN = {"SEED": 1, "DEVICE": "cpu", "NEXP": 1, "WARMUP_TRAIN_STEPS": 0}
LOWER = {"bfloat16": {"PRECISION": "bf16"}, "fp8": {"FP8": 1, "FP8_ACT": 1}}
ONLINE = pytest.mark.hub


# The other benchmarks' own tests train their minis, beside their controls.
@pytest.mark.parametrize(
    "family",
    ["resnet", "dlrm", "rgat", "llama31", *(pytest.param(name, marks=ONLINE) for name in ("bert", "llama_lora"))],
)
def test_it_reaches_its_target_after_several_evaluations(train, prepared, family):
    prepared(f"{family}/mini")
    result = train(f"{family}/mini", ONE_RUN | {"PRECISION": "fp32"})
    assert (result.status, result.log().value("submission_benchmark")) == (0, f"{family}_mini"), result.err
    assert len(result.log().all("eval_accuracy")) >= 3


@pytest.mark.parametrize(
    ("family", "precision", "cadence"),
    [
        ("resnet", "bfloat16", {"EVAL_OFFSET": 4}),
        *(("llama31", precision, {"SKIP_EVALS": 7}) for precision in LOWER),
        pytest.param("bert", "bfloat16", {"EVAL_ITER_SAMPLES": 1536}, marks=ONLINE),
        *(pytest.param("llama_lora", precision, {"SKIP_EVALS": 2}, marks=ONLINE) for precision in LOWER),
    ],
)
def test_it_reaches_its_target_in_a_lower_precision(train, prepared, family, precision, cadence):
    """Emulating these is slow, so the runs leave out early evaluations, which miss the target in fp32."""
    prepared(f"{family}/mini")
    with bf16_units() if precision == "bfloat16" else nullcontext():
        result = train(f"{family}/mini", ONE_RUN | LOWER[precision] | cadence)
    assert (result.status, result.log().value("quality_target")) == (0, FACTS[family].mini_target), result.err
    assert result.log().value("lowest_numerical_precision_in_linear") == precision


def test_resnet_mini_trains_on_any_class_folders(train, tmp_path, monkeypatch):
    for name, value in {
        "DATADIR": write_images(tmp_path / "my photos", {".": 15}),
        "TARGET": 0.8,
        "NUMEPOCHS": 40,
    }.items():
        monkeypatch.setenv(name, str(value))
    result = train("resnet/mini", {"SEED": 1, "DEVICE": "cpu"}, "--runs", 1)
    assert (result.status, result.log().value("submission_benchmark")) == (0, "resnet_custom"), result.err


def test_evaluation_text_is_held_out():
    paragraphs = split_paragraphs()
    assert len(paragraphs["eval"]) > 50 and not set(paragraphs["eval"]) & set(paragraphs["train"])
    functions = split_functions(Path(sysconfig.get_path("stdlib")))
    trained, held_out = ({summary for _, summary in functions[part]} for part in ("train", "validation"))
    assert len(held_out) > 50 and not trained & held_out
    assert not any(summary in code for code, summary in functions["validation"])


@pytest.mark.hub
def test_only_evaluation_hides_the_prompt(prepared):
    prepared("llama_lora/mini")
    inputs = make_benchmark("llama_lora/mini", {}).inputs
    assert all((row["labels"] == row["tokens"]).all() for row in read_all(inputs.train))
    tokenizer = Tokenizer.from_file(str(inputs.checkpoint.folder / "tokenizer.json"))
    for row in read_all(inputs.evaluation):
        counted = row["labels"] != -100
        assert (row["labels"] == row["tokens"])[counted].all() and 0.1 < counted.mean() < 0.5
        assert "###" in tokenizer.decode(row["tokens"]) and "###" not in tokenizer.decode(row["labels"][counted])


@pytest.mark.parametrize(("status", "words"), [(404, "does not have it"), (403, "refuses it"), (503, "cannot reach")])
def test_a_hub_that_answers_with_an_error(tmp_path, status, words):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        process = prepare_through(server.server_port, tmp_path)
        server.shutdown()
    assert process.returncode == 2 and words in process.stderr and "Traceback" not in process.stderr


def prepare_through(port, cache):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    return subprocess.run([*COMMAND, "prepare", "bert/mini"], env=os.environ | hub, capture_output=True, text=True)


def test_without_a_network_the_message_says_so(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        process = prepare_through(closed.getsockname()[1], tmp_path)
    assert process.returncode == 2 and process.stderr.startswith("mlperf-train: cannot reach the Hugging Face Hub")
