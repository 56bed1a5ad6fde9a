"""MLCommons' checkpoint loads as it is hosted, and a run by the rules ends with an evaluation."""

import shutil

import pytest

from mlperf_train.benchmarks.bert.weights import find_weights, load, skeleton
from mlperf_train.benchmarks.bert.wordpiece import find_vocabulary
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.engine.run_spec import make_run_spec
from mlperf_train.errors import InputError
from tests.support.helpers import TENSORFLOW, settings_of

DATA = ".data-00000-of-00001"
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.fixture
def download(tmp_path):
    shutil.copytree(TENSORFLOW / "checkpoint", inner := tmp_path / "tf1_ckpt")
    (inner / "bert_config.json").rename(tmp_path / "bert_config.json")
    (inner / f"model.ckpt-7{DATA}").rename(inner / f"model.ckpt-7-003{DATA}")
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*TOKENS, ""]).encode("utf-8-sig"))
    return tmp_path


@pytest.mark.parametrize("model", ["", "tf1_ckpt", "tf1_ckpt/model.ckpt-7"])
def test_the_download_is_a_model_as_it_is(download, model):
    checkpoint, shape = find_weights(str(download / model))
    load(skeleton(shape), checkpoint)  # This checks each tensor's CRC.
    assert shape == find_weights(str(TENSORFLOW / "checkpoint"))[1]
    assert find_vocabulary(checkpoint, shape.vocabulary) == TOKENS


def test_the_data_of_another_checkpoint_is_not_taken(download):
    (download / "tf1_ckpt/model.ckpt-7-003.index").touch()
    with pytest.raises(InputError, match=f"cannot read .*ckpt-7{DATA}"):
        find_weights(str(download / "tf1_ckpt/model.ckpt-7"))


def assumed(name, **changes):
    settings = settings_of(name, changes | {"MODEL": "model.ckpt-28252"})
    return Assumed(settings, settings.dgxnnodes * settings.dgxngpu).benchmark


@pytest.mark.parametrize(
    ("name", "samples"), [("DGXH100", 2_850_000), ("GB200x64", 3_600_000), ("GB200x512", 4_950_000)]
)
def test_an_official_run_evaluates_its_whole_schedule_on_the_rules_cadence(name, samples):
    benchmark = assumed(f"bert/{name}")
    spec, schedule, size = make_run_spec(benchmark, False), benchmark.settings.max_steps, benchmark.batching.global_size
    assert spec.tier == "official" and spec.evaluation_steps[-2] < schedule <= spec.evaluation_steps[-1]
    assert spec.evaluation_steps[-1] == benchmark.last_step == -(-samples // size)
    assert not any(map(benchmark.learning_rate, range(schedule, benchmark.last_step)))
    assert benchmark.hyperparameters()["opt_learning_rate_training_steps"] == schedule


@pytest.mark.parametrize("changes", [{"MAX_STEPS": 10}, {"TARGET": 0.7}, {"EVAL_ITER_SAMPLES": 100_000}])
def test_any_other_run_ends_at_max_steps(changes):
    benchmark = assumed("bert/DGXH100", **changes)
    assert benchmark.last_step == benchmark.settings.max_steps
