"""Published sets, against the answers that MLCommons' tools gave for them."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from helpers import ROOT

from mlperf_train.score import check

CORPUS = ROOT.parent / "shared/corpus"
if not (CORPUS / "expected.json").exists():
    pytest.skip("the corpus of published logs is not in ../shared/corpus", allow_module_level=True)
EXPECTED = json.loads((CORPUS / "expected.json").read_text())["sets"]
ALIBABA = "v0.7/Alibaba/results/v100-256"
# Their runs date from the round before.
RESUBMITTED = (
    "v2.1/ASUSTeK/results/ESCN4A-E11/dlrm",
    "v2.1/Dell/results/XE8545x4A100-SXM-80GB/maskrcnn",
    "v2.1/NVIDIA/results/dgxa100_ngc22.04_mxnet/resnet",
)


def each_set(keep=lambda entry: True):
    entries = [entry for entry in EXPECTED if entry["path"] != ALIBABA and keep(entry)]
    return pytest.mark.parametrize("entry", entries, ids=[entry["path"] for entry in entries])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    for archive in CORPUS.glob("*.tar.xz"):
        with tarfile.open(archive) as file:
            file.extractall(root, filter="data")
    return root


@pytest.fixture(scope="module")
def sets(root):
    return {str(result.path.relative_to(root)): result for result in check(root)}


def test_all_sets_and_no_others_are_found(sets):
    assert sorted(sets) == sorted(entry["path"] for entry in EXPECTED) and len(sets) == 51


@each_set()
def test_scores(sets, entry):
    result = sets[entry["path"]]
    assert (result.usage, result.ruleset, result.division) == (entry["usage"], entry["ruleset"], entry["division"])
    assert result.minutes == pytest.approx(entry["expected_minutes"], abs=1e-6)
    assert result.minutes_unscaled == pytest.approx(entry["expected_minutes_unscaled"], abs=1e-6)
    assert result.energy_joules == pytest.approx(entry["score"].get("energy_joules"), abs=1e-3)
    assert "scaling" not in {finding.rule for finding in result.findings}
    if weak := entry["score"].get("weak"):
        assert [*vars(result.weak_scaling).values()] == [weak["number_of_models"], weak["instance_scale"]]


@each_set()
def test_each_runs_verdict(sets, entry):
    runs = {run.file.name: run for run in sets[entry["path"]].runs}
    assert sorted(runs) == sorted(run["file"] for run in entry["runs"])
    for theirs in entry["runs"]:
        ours, verdict = runs[theirs["file"]], theirs["compliance"]
        only_the_later_edit = ["opt_lamb_epsilon" in message for message in verdict["messages"]] == [True]
        assert ours.compliant == (verdict["passed"] or only_the_later_edit)
        assert (ours.converged, ours.minutes) == (theirs["status"] == "success", pytest.approx(theirs["minutes"]))


@each_set(lambda entry: entry["rcp"]["passed"] is not None)
def test_convergence(sets, entry):
    ours, theirs = sets[entry["path"]], entry["rcp"]
    assert bool(ours.convergence and ours.convergence.passed) == theirs["passed"]
    if theirs["to_converge"]:
        assert ours.convergence.factor == pytest.approx(theirs["factor"], rel=1e-9)
        assert sorted(run.to_converge or 0 for run in ours.runs) == sorted(at or 0 for at in theirs["to_converge"])


@each_set(lambda entry: entry["benchmark"] == "dlrm")
def test_dlrm_has_the_verdict_that_the_official_tool_crashes_on(sets, entry):
    assert entry["rcp"]["error"] and sets[entry["path"]].convergence.passed


@each_set(lambda entry: entry["expected_minutes"] and entry["path"] not in RESUBMITTED)
def test_the_logs_alone_give_the_same_ruleset_and_score(root, tmp_path_factory, entry):
    folder = tmp_path_factory.mktemp("flat")
    for number, run in enumerate(entry["runs"]):
        shutil.copy(root / entry["path"] / run["file"], folder / f"slurm-{number}.out")
    [result] = check(folder)
    assert (result.ruleset, result.minutes) == (entry["ruleset"], pytest.approx(entry["expected_minutes"], abs=1e-6))


def test_alibaba_is_read_as_seconds(sets):
    result = sets[ALIBABA]
    assert result.runs[0].minutes == pytest.approx(3.946, abs=1e-3) and result.valid
    assert sum(finding.rule == "seconds" and finding.severity == "warning" for finding in result.findings) == 5


def test_the_damaged_record_has_its_true_line(sets):
    [result] = [result for path, result in sets.items() if "/Lambda/" in path]
    assert [finding.line for finding in result.findings if finding.rule == "damaged-record"] == [779]


def test_an_archive_scores_as_its_folder_does(sets):
    unpacked = [result.minutes for path, result in sets.items() if path.startswith("v4.0/")]
    assert [result.minutes for result in check(CORPUS / "v4.0.tar.xz")] == unpacked


def test_nvidias_sets_keep_the_written_rules(root):
    results = check(*(root / name / "NVIDIA" for name in ("v2.1", "v4.1", "v5.0", "v5.1")), strict=True)
    written = {"fixed-value", "cadence", "evaluation-size", "cache-clear"}
    assert [(str(result.path), f.message) for result in results for f in result.findings if f.rule in written] == []


def test_a_missed_pair_of_metrics_has_its_true_line(sets):
    [finding] = [f for f in sets["v5.0/Dell/results/9xXE9712x4GB200/stable_diffusion"].findings if f.rule == "target"]
    line = Path(finding.file).read_bytes().split(b"\n")[finding.line - 1]
    assert b"eval_accuracy" in line and "FID from 0.0 to 90.0" in finding.message
