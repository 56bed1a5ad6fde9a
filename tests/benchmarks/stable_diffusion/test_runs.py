"""Whole runs: the mini, the sharded optimizer, the official log and the download."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.stable_diffusion import mini
from mlperf_train.benchmarks.stable_diffusion.saving import diffusers_tensors
from mlperf_train.commands.download import download
from mlperf_train.commands.layout_check import compare_with_one_device
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.config.load import shipped_configs
from mlperf_train.config.registry import sources_of
from mlperf_train.data.verify import Fingerprint
from mlperf_train.engine import offline
from mlperf_train.engine import run as engine_run
from mlperf_train.engine.run_spec import make_run_spec
from mlperf_train.mllog.reader import read_log
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.score import check
from tests.benchmarks.test_official_format import NoFeed, official_checker
from tests.download.conftest import mirror  # noqa: F401
from tests.support.helpers import make_benchmark, make_stepper, read_all, relative_error, settings_of
from tests.support.ranks import run_ranks

NAME = "stable_diffusion"


@pytest.mark.slow
def test_the_mini_reaches_both_targets_only_with_its_captions(train, tmp_path):
    """The control gives the trained model the wrong captions. Its pictures are as good, so FID alone would pass."""
    settings = {"SEED": 2, "DEVICE": "cpu", "MAX_STEPS": 400, "SAVE_DIR": tmp_path / "saved"}
    result = train(f"{NAME}/mini", settings, "--runs", 1)
    assert (result.status, result.log().value("submission_benchmark")) == (0, f"{NAME}_mini"), result.err
    assert result.log().first("run_stop").metadata["samples_count"] > 100 * 32  # The first checkpoint misses.

    benchmark = make_benchmark(f"{NAME}/mini", {"DEVICE": "cpu"})
    stepper, saved = make_stepper(benchmark), load_file(tmp_path / "saved/diffusion_pytorch_model.safetensors")
    for name, tensor in diffusers_tensors(stepper.model.unet.state_dict()).items():
        tensor.copy_(saved[name])
    batch = benchmark.collate(read_all(benchmark.inputs.evaluation), None)
    metric = benchmark.build_metric(open_backend(benchmark.settings, Placement()))
    with torch.no_grad():
        latents, _ = benchmark.evaluate(stepper.model, batch | {"tokens": batch["tokens"].roll(37, 0)})
    metric.update((latents, batch["tokens"]), torch.ones(len(mini.CAPTIONS), dtype=torch.bool))
    qualities = metric.compute(World())
    assert qualities["FID"] < 60 and qualities["CLIP"] < 0.5


@pytest.mark.slow
def test_a_sharded_optimizer_on_two_ranks_trains_as_one_rank_does(tiny, train, tmp_path):
    one = train(NAME, tiny[NAME] | {"GRADIENT_STEPS": 2, "SAVE_DIR": tmp_path / "one"})
    halved = {"BATCHSIZE": tiny[NAME]["BATCHSIZE"] // 2, "SHARDING": "optimizer", "SAVE_DIR": tmp_path / "two"}
    two = run_ranks(2, NAME, tiny[NAME] | halved, tmp_path / "ranks")
    assert two.curve() == pytest.approx(one.curve(), rel=1e-4), two.err
    expected, found = (load_file(next((tmp_path / name).glob("*.safetensors"))) for name in ("one", "two"))
    assert max(relative_error(found[name], tensor) for name, tensor in expected.items()) < 5e-3
    assert (found["conv_norm_out.weight"] != 1).all()


@pytest.mark.slow
def test_the_fast_path_passes_the_check_that_a_gpu_job_starts_with():
    settings = settings_of(f"{NAME}/DGXH100", {"DEVICE": "cpu", "CUDA_GRAPHS": 0, "DGXNGPU": 1})
    mesh = Mesh(settings.layout(1))
    error, tolerance, _ = compare_with_one_device(settings, open_backend(settings, Placement()), World(), mesh)
    assert error < tolerance / 4


def scripted_log(name, results, folder, monkeypatch):
    """The compute is scripted, so this says nothing about convergence."""
    settings = replace(settings_of(name, {}), warmup_train_steps=0)
    benchmark = Assumed(settings, settings.dgxnnodes * settings.dgxngpu).benchmark
    spec, backend = (
        make_run_spec(benchmark, False),
        open_backend(replace(settings, device="cpu", cuda_graphs=False), Placement()),
    )
    assert spec.departures == []
    job, loss = (
        engine_run.Job(benchmark, spec, Fingerprint("0" * 16, True), "config.sh", backend, World()),
        torch.ones(()),
    )
    stepper = SimpleNamespace(step=lambda *_: loss, gradient_norm=None, whole_tensors=lambda: [("weight", loss)])
    qualities = ({"FID": fid, "CLIP": clip} for fid, clip in results)
    metric = SimpleNamespace(compute=lambda _: next(qualities), examples=dict)
    for module in engine_run, offline:
        monkeypatch.setattr(module, "Feed", NoFeed)
    monkeypatch.setattr(engine_run, "build_stepper", lambda *_: stepper)
    monkeypatch.setattr(offline, "_Evaluator", lambda *_: SimpleNamespace(load=id, collect=lambda _: metric))
    engine_run.TimedRun(job, 1, folder, 0, snapshot_folder=folder).execute()
    evaluate = partial(offline.evaluate_offline, job, folder, folder / "result_0.txt", folder, "run")
    with patch.object(metric, "compute", side_effect=MemoryError), pytest.raises(MemoryError):
        evaluate()  # An interrupted evaluation must leave the log official.
    evaluate()
    return read_log(folder / "result_0.txt")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith(NAME) and "mini" not in name])
def test_the_log_passes_mlcommons_checker_and_is_timed_to_the_first_checkpoint_that_passes(tmp_path, monkeypatch, name):
    log = scripted_log(name, [(200, 0.16), (89, 0.149), (90, 0.15)], tmp_path, monkeypatch)
    verdict, interval = official_checker(log), 889 * 576 if "GB200" in name else 512_000
    assert verdict.returncode == 0 and "SUCCESS" in verdict.stderr, verdict.stderr
    assert (log.value("ruleset"), log.value("submission_division")) == ("5.0.0", "closed")
    run = check(log.path, strict=True)[0].runs[0]
    assert [finding.rule for finding in run.findings] == ["cache-clear"] and run.to_converge == 3 * interval
    assert run.minutes == (log.all("block_stop")[2].time_ms - log.first("run_start").time_ms) / 60_000
    assert len(log.all("block_stop")) > 3 and log.records[-1].key == "run_stop"


@pytest.mark.slow
@pytest.mark.parametrize(("results", "status"), [([(80, 0.2), (99, 0.2)], 0), ([(80, 0.1), (99, 0.2)] * 3, 1)])
def test_the_checker_gets_two_checkpoints_and_both_metrics_must_pass_on_one(tmp_path, monkeypatch, results, status):
    log = scripted_log(f"{NAME}/GB200x72", results, tmp_path, monkeypatch)
    assert official_checker(log).returncode == status and len(log.all("eval_stop")) == len(results)
    assert log.first("run_stop").metadata["status"] == ("success", "aborted")[status]


@pytest.mark.parametrize(
    ("setting", "trait"),
    [
        ({"CHECKPOINT_STEPS": 1000}, "cadence"),
        ({"CLIP_TARGET": 0.1}, "CLIP target"),
        ({"SAMPLING_STEPS": 20}, "SAMPLING_STEPS"),
        ({"GUIDANCE": 7.5}, "GUIDANCE"),
        ({"NORM_GROUPS": 32}, "groups"),
    ],
)
def test_a_changed_setting_makes_a_run_custom(setting, trait):
    spec = make_run_spec(Assumed(settings_of(NAME, setting), 8).benchmark, False)
    assert (spec.tier, [departure.trait for departure in spec.departures]) == ("custom", [trait])


def test_nvidias_names_for_the_schedule(from_file):
    settings = from_file(NAME, "BATCHSIZE=64 CONFIG_MAX_STEPS=3500 BASE_LR=0.00000011 WARMUP_STEPS=500").settings
    assert (settings.max_steps, settings.base_lr, settings.warmup_steps) == (3500, 1.1e-7, 500)


@pytest.mark.slow
def test_a_download_fills_both_folders_from_six_lists(mirror, tmp_path, monkeypatch):  # noqa: F811
    settings = settings_of(NAME, {"DATADIR": tmp_path / "data", "MODEL": tmp_path / "frozen"})
    few = [replace(each, checksums=dict(list(each.checksums.items())[:2])) for each in sources_of(settings)]
    monkeypatch.setattr("mlperf_train.commands.download.sources_of", lambda _: few)
    for source in few:
        mirror.publish(source.hosted.name, {name: name.encode() for name in source.checksums})
    download(settings, dry_run=False, wants_json=False)
    assert [len(list(tmp_path.glob(f"{name}/[!.]*"))) for name in ("data", "frozen")] == [4, 4]


@pytest.mark.slow
def test_only_the_frozen_networks_need_the_extra(tiny, tmp_path):
    program = """
import json, sys
sys.modules.update(dict.fromkeys(("diffusers", "open_clip", "pytorch_fid", "transformers", "torchvision")))
from mlperf_train.cli import main
sys.exit([main(each) for each in json.loads(sys.argv[1])] != [0, 1])
"""
    flags = [f"--set={name}={value}" for name, value in (tiny[NAME] | {"LOGDIR": tmp_path}).items()]
    commands = [["plan", f"{NAME}/DGXH100"], ["run", NAME, *flags]]
    subprocess.run([sys.executable, "-c", program, json.dumps(commands)], check=True)
