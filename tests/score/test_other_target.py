"""`--target`: when runs first reached another quality."""

import pytest

from mlperf_train.rules.qualities import metrics_of
from mlperf_train.rules.rulesets import get_allowed_benchmarks, installed_rulesets
from mlperf_train.score import InputError
from mlperf_train.score import score as score_sets
from mlperf_train.score.formats import FORMATS
from tests.support.made_logs import findings, write_paced
from tests.support.own_logs import own_log, own_set, write_logs


@pytest.mark.parametrize(("target", "minutes", "samples"), [(0.5, 2, 640), (0.6, 4, 1280), (0.95, 6, 1920)])
def test_the_first_evaluation_that_is_good_enough_stops_the_clock(tmp_path, target, minutes, samples):
    [result] = score_sets(own_set(tmp_path), target=target)
    assert (result.minutes, result.samples_to_converge) == (minutes, samples)
    assert (result.evaluation_minutes, result.samples_per_second) == pytest.approx((minutes / 10, 640 / 108))


def test_a_harder_target_gives_no_time(tmp_path, score):
    status, [result] = score(own_set(tmp_path), "--target", "0.99")
    assert (status, [(run["status"], run["minutes"]) for run in result["runs"]]) == (1, [("missed", None)] * 3)
    assert "its best accuracy is 0.95" in findings(result, "not-converged")[0]["message"]


def test_aborted_and_killed_runs_with_any_target_count(tmp_path, score):
    goal = {"qualities": [1, -1, -2], "higher_is_better": False}
    logs = [own_log(index, minutes=index + 1, target=-9 - index, status="aborted", **goal) for index in range(3)]
    logs[1].drop("run_stop")
    logs[2].drop("quality_target")
    with (write_logs(tmp_path, *logs) / "result_1.txt").open("a") as file:
        file.write(':::MLLOG {"time_')
    status, [result] = score("--target", "-0.5", tmp_path)
    assert (status, result["minutes"], result["findings"]) == (0, 4, [])


def test_official_runs_are_not_official_at_any_target(tmp_path):
    folder = write_paced(tmp_path, 5)
    (folder / "scaling.json").write_text('{"scaling_factor": 1.5}')
    [usual], [same], [easier] = (score_sets(folder, target=target) for target in (None, 0.925, 0.94))
    assert (same.minutes, same.tier, same.division) == (usual.minutes_unscaled, "custom", None)
    assert easier.minutes == pytest.approx((1536 / 5 + 12) / 60)
    assert all("not official" in write([same], False) for write in FORMATS.values())


def test_the_direction_of_every_mlperf_benchmark():
    names = {name for each in installed_rulesets() for name in get_allowed_benchmarks(each.usage, each.version)}
    lower = {name for name in names if not all(metrics_of(name, []).values())}
    losses = {"gpt3", "llama2_70b_lora", "llama31_8b", "llama31_405b", "flux1", "gpt_oss_20b", "deepseekv3_671b"}
    assert lower >= losses | {"rnnt", "cosmoflow", "oc20", "stable_diffusion"}
    assert not lower & {"resnet", "bert", "maskrcnn", "dlrm_dcnv2", "retinanet", "unet3d", "deepcam", "rgat", "dlrmv4"}
    assert metrics_of("stable_diffusion", []) == {"FID": False, "CLIP": True}


def test_several_metrics(tmp_path, ask):
    qualities = [{"BBOX": 0.3, "SEGM": 0.1}, {"BBOX": 0.2, "SEGM": 0.3}, {"BBOX": 0.3, "SEGM": 0.3}]
    own_set(tmp_path, [1], name="maskrcnn", qualities=qualities)
    targets = {"bbox": 0.3}, {"SEGM": 0.3}, {"BBOX": 0.3, "SEGM": 0.3}
    assert [score_sets(tmp_path, target=target)[0].estimate_minutes for target in targets] == [1, 2, 3]
    ask(tmp_path, "--target", "0.3").assert_refused(2, "--target BBOX=VALUE")


def test_several_benchmarks(tmp_path, ask):
    own_set(tmp_path / "a")
    own_set(tmp_path / "b", name="other_model")
    assert [result.minutes for result in score_sets(tmp_path, target=0.6)] == [4, 4]
    write_paced(tmp_path / "c", 5)
    ask(tmp_path, "--target", "0.6").assert_refused(2, "--target my_model=0.6")
    found = ask(tmp_path, "--target", "my_model=0.6", "--target", "loss=0.93", "--json").json
    assert [each["benchmark"] for each in found["sets"]] == ["my_model", "llama2_70b_lora"]
    assert [each["reason"] for each in found["skipped"]] == ["no target is given for other_model"]


def test_without_a_direction_there_is_no_time(tmp_path, score):
    (log := own_log()).drop("scoring")
    status, [result] = score(write_logs(tmp_path, log), "--target", "0.5")
    assert (status, result["runs"][0]["minutes"], len(findings(result, "scoring"))) == (1, None, 1)


def test_unusable_targets_are_refused(tmp_path, ask):
    own_set(tmp_path)
    for texts, words in [(["0,9"], "not a number"), (["nan"], "finite"), (["1", "2"], "once"), (["f1=1"], "'f1'")]:
        ask(tmp_path, *(f"--target={text}" for text in texts)).assert_refused(2, words)
    for target in ("0.9", True, {}, 10**400):
        with pytest.raises(InputError):
            score_sets(tmp_path, target=target)
