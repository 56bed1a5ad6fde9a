"""Compare our results for published sets with those of MLCommons' tools."""

import csv
import json
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from mlperf_train.rules.rule_files import targets
from mlperf_train.score import check, read_log, score
from mlperf_train.score.entries import entry_of
from mlperf_train.score.published import table as published
from tests.support.helpers import ROOT, package_checker

CORPUS = ROOT.parent / "shared/corpus"
if not (CORPUS / "expected.json").exists():
    pytest.skip("the corpus of published logs is not in ../shared/corpus", allow_module_level=True)
pytestmark = pytest.mark.slow
EXPECTED = json.loads((CORPUS / "expected.json").read_text())["sets"]
ALIBABA = "v0.7/Alibaba/results/v100-256"
B200_LORA = "v5.0/NVIDIA/results/nyx_n1_ngc25.04_nemo/llama2_70b_lora"
HOPPER, BLACKWELL = "v4.1/NVIDIA/results/eos_ngc24.09", "v5.0/NVIDIA/results/tyche_ngpu8_ngc25.0"
MAX_GAP_SECONDS = 3  # From the last evaluation to run_stop.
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


def test_nvidias_sets_follow_the_written_rules(root):
    results = check(*(root / name / "NVIDIA" for name in ("v2.1", "v4.1", "v5.0", "v5.1")), strict=True)
    written = {"fixed-value", "cadence", "evaluation-size", "cache-clear"}
    assert [(str(result.path), f.message) for result in results for f in result.findings if f.rule in written] == []


def test_a_published_tree_is_only_warned_of_its_gaps(root, sets):
    """MLCommons has accepted these, with their empty fields. The corpus has none of their code."""
    gaps = {"unfilled-field", "code", "run-files", "rehearsal"}
    assert [finding for result in sets.values() for finding in result.findings if finding.rule in gaps] == []
    [result] = check(root / B200_LORA, strict=True)
    found = {(finding.severity, finding.rule) for finding in result.findings if finding.rule in gaps}
    assert result.passed and found == {("warning", "unfilled-field"), ("warning", "code")}


def test_a_missed_pair_of_metrics_has_its_true_line(sets):
    [finding] = [f for f in sets["v5.0/Dell/results/9xXE9712x4GB200/stable_diffusion"].findings if f.rule == "target"]
    line = Path(finding.file).read_bytes().split(b"\n")[finding.line - 1]
    assert b"eval_accuracy" in line and "FID from 0.0 to 90.0" in finding.message


# compare, accept, published, pack and report


@each_set(lambda entry: entry["round"] in ("v2.1", "v4.0", "v4.1", "v5.0", "v5.1"))
def test_the_shipped_table_holds_the_official_score_and_what_the_scorer_derives_today(sets, entry):
    [shipped] = published.named(published.all_entries(published.read_table()), entry["path"])
    assert shipped.minutes == pytest.approx(entry["expected_minutes"], rel=1e-6)
    assert shipped.accelerators == (entry["accelerator_count"] or None)
    derived = vars(entry_of(sets[entry["path"]])) | {"name": shipped.name, "traits": {}}
    assert vars(shipped) == {key: pytest.approx(v) if isinstance(v, float) else v for key, v in derived.items()}


@pytest.mark.parametrize("path", [B200_LORA, "v5.0/NVIDIA/results/eos-dfw_n64_ngc25.01_nemo/llama31_405b"])
def test_throughput_agrees_with_the_step_times_that_nvidia_logs(sets, path):
    run = sets[path].runs[0]
    log = read_log(run.file)
    reports = [record.value for record in log.all("tracked_stats")]
    own = [
        r.get("throughput") or log.value("global_batch_size") / r["train_step_time"]
        for r in reports
        if r.keys() & {"throughput", "train_step_time"}
    ]
    assert run.samples_per_second == pytest.approx(statistics.median(own), rel=0.02)


def test_a_position_in_another_unit_gives_no_false_throughput(sets):
    """This UNet3D log counts samples although its round counts epochs, and this BERT log counts neither."""
    [unet] = (found for path, found in sets.items() if path.startswith("v3.1/Supermicro"))
    peers = published.peers(published.all_entries(published.read_table()), "unet3d")
    assert unet.samples_per_second_per_device < max(each.samples_per_second / each.accelerators for each in peers)
    [bert] = (found for path, found in sets.items() if path.startswith("v1.0/Supermicro"))
    assert all(run.samples_per_second is None or run.samples_per_second > 100 for run in bert.runs)


@pytest.mark.parametrize(
    ("a", "b", "speedup"),
    [
        ("v5.0/NVIDIA/results/eos-dfw_n64_ngc25.01_nemo", "v5.0/NVIDIA/results/tyche_ngpu512_ngc25.04_nemo", 2.21),
        (f"{HOPPER}_nemo/stable_diffusion", f"{BLACKWELL}4_nemo/stable_diffusion", 2.64),
        (f"{HOPPER}_dgl", f"{BLACKWELL}3_dgl", 2.25),
        (f"{HOPPER}_nemo/llama2_70b_lora", f"{BLACKWELL}4_nemo/llama2_70b_lora", 2.51),
        ("v2.1/Intel-HabanaLabs/results/HLS-Gaudi2-PT/bert", "v2.1/NVIDIA/results/dgxh100_preview/bert", 2.58),
    ],
)
def test_compare(ask, root, a, b, speedup):
    assert round(ask("compare", root / a, root / b, "--json").json["speedup"], 2) == speedup


@pytest.mark.parametrize(("time", "samples", "status"), [(1, 1, 0), (1.15, 1, 1), (1.25, 1.25, 0)])
def test_accept(ask, root, tmp_path, time, samples, status):
    shutil.copytree(root / "v5.0/NVIDIA/systems", tmp_path / "v5.0/NVIDIA/systems")
    for path in shutil.copytree(root / B200_LORA, tmp_path / B200_LORA).glob("result_*"):
        start, text = read_log(path).first("run_start").time_ms, path.read_text()
        text = re.sub(r'(?<="time_ms": )\d+', lambda m, zero=start: str(round(zero + (int(m[0]) - zero) * time)), text)
        path.write_text(re.sub(r'(?<="samples_count": )\d+', lambda m: str(round(int(m[0]) * samples)), text))
    answer = ask("accept", tmp_path / B200_LORA)
    assert answer.status == status and answer.out.startswith("FAIL" if status else "PASS"), answer.out


@each_set(lambda entry: entry["path"] == B200_LORA or entry["org"] == "smc-ac-power")
def test_a_packed_set_passes_the_package_checker_and_scores_the_same_there(ask, root, tmp_path, entry):
    runs, tree = shutil.copytree(root / entry["path"], tmp_path / "runs"), tmp_path / "org"
    system = root / entry["round"] / entry["org"] / "systems" / f"{entry['system']}.json"
    assert ask("pack", runs, "-o", tree, "--system", system).status == 0
    assert "NO ERRORS" in package_checker(tree, entry["ruleset"])
    command = [sys.executable, "-m", "mlperf_logging.result_summarizer", tree, "training", entry["ruleset"]]
    subprocess.run([*command, "--csv", "scores.csv"], cwd=tmp_path, capture_output=True, check=True)
    [row] = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    [minutes] = [
        value for name, value in row.items() if name.startswith(entry["benchmark"]) and "nergy" not in name and value
    ][:1]
    assert float(minutes) == pytest.approx(entry["expected_minutes"])
    assert check(tree)[0].energy_joules == pytest.approx(entry["score"].get("energy_joules"))


def test_every_set_has_a_report(ask, root, tmp_path):
    assert ask("report", root, "-o", tmp_path / "page.html", "--json").json["sets"] == 51
    assert (tmp_path / "page.html").read_text().count('class="target"') > 100


@each_set(lambda entry: entry["ruleset"] != "0.6.0")  # That round's rule files state no targets.
def test_the_official_target_as_another_target_gives_the_published_times(sets, entry):
    usual = sets[entry["path"]]
    wanted = targets(usual.rules, usual.benchmark)
    [other] = score(*(run.file for run in usual.runs), ruleset=usual.ruleset, target=wanted.get("", wanted))
    for run, timed in zip(usual.runs, other.runs, strict=True):
        if run.converged and run.compliant:
            assert -0.001 < (run.minutes - timed.minutes) * 60 < MAX_GAP_SECONDS, run.file
