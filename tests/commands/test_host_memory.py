"""`plan` estimates host memory, and `bench` rejects a config that needs too much."""

import json
import subprocess

import pytest

from mlperf_train.commands.plan import host
from tests.support.helpers import COMMAND, flags

GIB = 2**30


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Put this process into a job's step, under a limit on the job."""

    def put(size, line="0::/job/step", file="job/memory.max"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"{size}\n")
        (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
        monkeypatch.setattr(host, "CGROUPS", tmp_path)
        monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")

    return put


@pytest.mark.parametrize("place", [(), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")])
def test_a_limit_on_a_group_above_counts(limit, place):
    limit("max", *place)
    assert host.available_host_memory() > 1000
    limit(1000, *place)
    assert host.available_host_memory() == 1000


def test_70b_is_refused_on_a_cpu_before_it_is_built(train, limit):
    limit(64 * GIB)
    result = train("llama_lora/B200x1", {"DEVICE": "cpu", "FP8": 0}, command="bench")
    result.assert_refused("GiB of host memory", "OVERWRITTEN_NUM_LAYERS")


def test_ranks_that_the_host_cannot_hold_are_not_started(train, limit, monkeypatch):
    monkeypatch.setattr("mlperf_train.commands.launch.launch", lambda *_: pytest.fail("ranks were started"))
    limit(4 * GIB)
    train("llama31/mini", {"DEVICE": "cpu"}, "--devices", 8, command="bench").assert_refused("8 rank(s)", "--devices")


def test_plan_warns_only_of_a_job_on_this_cpu(train, limit):
    limit(2 * GIB)
    answers = [
        json.loads(train("resnet/DGXH100", settings, "--json", command="plan").out)
        for settings in ({}, {"DEVICE": "cpu"})
    ]
    warned = [any(finding["rule"] == "host-memory" for finding in answer["findings"]) for answer in answers]
    assert warned == [False, True]
    on_gpus, on_cpu = (answer["host_memory_parts_gib"] for answer in answers)
    assert on_gpus["training"] == pytest.approx(8 * 25.56e6 * 4 / GIB, rel=0.02)  # A copy of the weights for each rank.
    assert on_cpu["training"] > 8 * answers[0]["memory_gib"]


@pytest.mark.parametrize(
    ("name", "changes", "values", "nodes"),
    [
        ("resnet/DGXH100", {}, 2 * 25.56e6, 1),  # LARS keeps one value for each weight, and AdamW two.
        ("llama31/DGXH100_8b", {"DGXNNODES": 2}, 3 * 8.03e9, 2),
        ("llama_lora/DGXH100", {}, 3 * 44.56e6, 1),
    ],
)
def test_the_nodes_hold_one_copy_of_a_checkpoint_between_them(train, tmp_path, name, changes, values, nodes):
    without, saving = (
        json.loads(train(name, changes | more, "--json", command="plan").out)["host_memory_parts_gib"]["training"]
        for more in ({}, {"CHECKPOINT_DIR": tmp_path})
    )
    assert saving - without == pytest.approx(4 * values / nodes / GIB, rel=0.01, abs=0.01)


def test_retinanets_ranks_each_have_a_process_for_the_metric(train):
    """With detections for the official 24,781 images, a rank grew by 513 MiB and its process by 378."""
    with_metric, without = (
        json.loads(train(name, {"NUM_WORKERS": 1}, "--json", command="plan").out)["host_memory_parts_gib"]["processes"]
        for name in ("retinanet/DGXH100", "resnet/DGXH100")
    )
    assert with_metric - without == pytest.approx(8 * (513 + 378) / 1024, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("resnet", {"BATCHSIZE": 8}),
        ("llama31", {"OVERWRITTEN_NUM_LAYERS": 2, "HIDDEN_SIZE": 1024, "VOCAB_SIZE": 8192, "SEQ_LENGTH": 32}),
    ],
)
def test_the_estimate_is_near_the_peak_of_a_real_process(train, name, settings):
    settings = settings | {"DEVICE": "cpu", "NUM_WORKERS": 0}
    estimate = json.loads(train(name, settings, "--json", command="plan").out)["host_memory_gib"]
    measured = json.loads(subprocess.check_output([*COMMAND, "bench", name, *flags(settings), "--steps=1", "--json"]))
    assert estimate == pytest.approx(measured["peak_memory_gib"], rel=0.3)
