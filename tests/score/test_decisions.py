"""`compare`, `accept` and `published`."""

import csv
import json
import math
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from mlperf_train.score.published import table as published
from tests.support.helpers import ROOT
from tests.support.made_logs import B200, MadeLog, paced_log, write_paced

EXAMPLES = ROOT / "logs/examples"
HOPPER, BLACKWELL = "v4.1/NVIDIA/eos_ngc24.09", "v5.0/NVIDIA/tyche_ngpu8_ngc25.0"
B200_RATE = 5.27  # Samples/s in round 5.0, the round in which the synthetic logs are dated.


def test_the_speed_up_is_split_and_its_interval_is_welchs(ask, score, tmp_path):
    slow = write_paced(tmp_path / "a", rate=2, later=384)
    fast = write_paced(tmp_path / "b", rate=6, later=1536, system=B200 | {"number_of_nodes": "4"})
    found, (_, sets) = ask("--json", "compare", slow, fast).json, score(slow, fast)
    assert found["speedup"] == pytest.approx(sets[0]["minutes"] / sets[1]["minutes"])
    assert found["convergence_ratio"] == pytest.approx((3216 + 384) / (3216 + 1536))
    assert found["training_throughput_ratio"] == pytest.approx(3) and found["warnings"] == []
    assert found["speedup_per_accelerator"] == pytest.approx(found["speedup"] / 4)
    low, high = stats.ttest_ind(
        *(np.log([r["minutes"] for r in s["runs"]]) for s in sets), equal_var=False
    ).confidence_interval()
    assert math.log(found["interval"][1] / found["interval"][0]) == pytest.approx(high - low, rel=0.01)
    assert (
        "per accelerator" in ask("compare", slow, fast).out and "within the variation" in ask("compare", slow, slow).out
    )


def test_what_differs_is_named(ask, tmp_path):
    fp8_runs = write_paced(tmp_path / "a", 4, runs=1, lowest_numerical_precision_in_linear="fp8", ruleset="5.1.0")
    bf16_runs = write_paced(tmp_path / "b", 4, batch=16, lowest_numerical_precision_in_linear="bfloat16")
    found = ask("compare", fp8_runs, bf16_runs, "--json").json
    text = "\n".join(found["warnings"])
    assert all(words in text for words in ("fp8 and bfloat16", "8 and 16", "v5.1 and v5.0", "A has no valid score"))
    assert found["interval"] is None
    assert "tier differs: mini and official" in ask("compare", EXAMPLES, bf16_runs).out


def test_bridgetower_is_compared_by_its_throughput(ask, score):
    runs = [EXAMPLES / f"bridgetower_mini/result_{index}.txt" for index in (0, 1)]
    first, second = (score(run)[1][0]["samples_per_second"] for run in runs)
    found = ask("compare", *runs, "--json").json
    assert found["speedup"] == pytest.approx(second / first) and found["convergence_ratio"] is None


def test_what_cannot_be_compared(ask, tmp_path):
    ask("compare", f"{HOPPER}_dgl", f"{BLACKWELL}4_nemo").assert_refused(2, "gnn", "different benchmarks")
    ask("compare", EXAMPLES / "bert_mini", EXAMPLES / "resnet_mini").assert_refused(2, "different benchmarks")
    ask("compare", f"{HOPPER}_nemo", f"{BLACKWELL}4_nemo").assert_refused(2, "--benchmark")
    assert ask("compare", EXAMPLES, EXAMPLES, "--benchmark", "BERT_mini", "--json").json["speedup"] == 1
    ask("compare", f"{HOPPER}_dgl/gn", EXAMPLES).assert_refused(2, f"did you mean {HOPPER}_dgl/gnn")
    (tmp_path / "result_0.txt").write_text((EXAMPLES / "bert_mini/result_0.txt").read_text()[:5000].rpartition("\n")[0])
    ask("compare", tmp_path, EXAMPLES).assert_refused(1, "no score and no estimate")


@pytest.mark.parametrize(
    ("options", "arguments", "status"),
    [
        ({"rate": B200_RATE}, [], 0),
        ({"rate": B200_RATE, "runs": 1}, [], 0),
        ({"rate": B200_RATE, "later": 1920}, [], 0),
        ({"rate": B200_RATE / 1.15}, [], 1),
        ({"rate": B200_RATE / 1.15, "later": -768}, [], 1),  # Early convergence hides the low throughput.
        ({"rate": B200_RATE / 1.15}, ["--tolerance", "15%"], 0),
        ({"rate": B200_RATE * 0.97}, ["--tolerance", "0.02"], 1),
        ({"rate": B200_RATE}, ["--round", "5.1"], 1),
    ],
)
def test_throughput_decides(ask, tmp_path, options, arguments, status):
    answer = ask("accept", write_paced(tmp_path, **options), *arguments, "--json")
    [found] = answer.json["sets"]
    assert (answer.status, answer.json["passed"], found["passed"]) == (status, not status, not status)
    assert len(found["comparators"]) > 5 and all(each["accelerators"] == 8 for each in found["comparators"])


def test_a_set_without_a_comparator_does_not_pass(ask, tmp_path):
    folder = write_paced(tmp_path / "odd", 9, system=B200 | {"accelerators_per_node": "3"})
    bare = shutil.copytree(folder, tmp_path / "bare")
    for path, words in ((folder, "on 3 x B200, only on 8, 16"), (bare, "--accelerator"), (EXAMPLES, "--baseline")):
        answer = ask("accept", path)
        assert answer.status == 1 and answer.out.startswith("NOT JUDGED") and words in answer.out, answer.out
    answer = ask("accept", bare, "--accelerator", "nvidia b200", "--accelerators", 8)
    assert answer.status == 0 and "v5.0/NVIDIA/nyx_n1" in answer.out and "much faster" in answer.out


def test_a_baseline_is_a_folder_or_an_entry_and_is_scaled(ask, tmp_path):
    baseline = write_paced(tmp_path / "a", 4)
    twice = B200 | {"number_of_nodes": "2"}
    assert ask("accept", write_paced(tmp_path / "b", 7.9, system=twice), "--baseline", baseline).status == 0
    assert ask("accept", write_paced(tmp_path / "c", 7, system=twice), "--baseline", baseline).status == 1
    assert ask("accept", baseline, "--baseline", f"{HOPPER}_nemo").status == 0
    assert ask("accept", EXAMPLES, "--baseline", shutil.copytree(EXAMPLES, tmp_path / "copy")).status == 0
    assert "no llama2_70b_lora set" in ask("accept", baseline, "--baseline", EXAMPLES).out


def test_a_set_is_left_out_of_its_own_baseline(ask, tmp_path):
    monday, tuesday = write_paced(tmp_path / "monday", 4), write_paced(tmp_path / "tuesday", 3.7)
    [found] = ask("accept", tuesday, "--baseline", tmp_path / "monday/..", "--json").json["sets"]
    assert not found["passed"] and found["ratio"] == pytest.approx(3.7 / 4)
    assert "other than the judged runs" in ask("accept", monday, "--baseline", monday).out
    assert ask("accept", monday / "result_0.txt", "--baseline", monday).status == 0
    with pytest.raises(SystemExit, match="2"):
        ask("accept", monday, "--baseline", "")


@pytest.mark.parametrize(
    ("rate", "cut_off", "status", "words"),
    [
        (0.92, 0, 0, "result_0.txt has only 92.0% of this set's"),
        (0.8, 0, 1, "but result_0.txt has only 80."),
        (0.5, 1, 1, "but result_0.txt has only 50."),
        (1, 1, 0, "1 of the 10 runs failed"),
        (1, 2, 1, "but 2 of the 10 runs failed"),
    ],
)
def test_runs_that_the_score_drops_can_fail_a_set(ask, tmp_path, rate, cut_off, status, words):
    folder = write_paced(tmp_path, B200_RATE)
    for index in range(max(1, cut_off)):
        log = paced_log(rate * B200_RATE, index, 3840)
        (folder / f"result_{index}.txt").write_text(MadeLog(log[:-6] if cut_off else log).text())
    answer = ask("accept", folder)
    assert answer.status == status and words in answer.out, answer.out


def test_stalled_evaluations_and_impossible_speed_fail(ask, tmp_path):
    stalled = ask("accept", write_paced(tmp_path / "a", B200_RATE, evaluation_ms=120_000))
    assert stalled.status == 1 and "but with evaluation only 5" in stalled.out
    impossible = ask("accept", write_paced(tmp_path / "b", 4 * B200_RATE))
    assert impossible.status == 1 and "cannot be the same work" in impossible.out


def test_a_set_without_a_throughput_says_why(ask, tmp_path):
    folder = write_paced(tmp_path / "a", B200_RATE)
    shutil.copy(write_paced(tmp_path / "b", B200_RATE, batch=16) / "result_5.txt", folder)
    assert "differ in global_batch_size" in ask("accept", folder).out
    for change in (("success", "aborted"), ('"value": 0.92,', '"value": 0.99,')):
        run = write_paced(tmp_path / change[0], B200_RATE, runs=1) / "result_0.txt"
        run.write_text(run.read_text().replace(*change))
        answer = ask("accept", run)
        assert answer.status == 1 and "no throughput to judge" in answer.out


@pytest.mark.parametrize("tolerance", ["5", "-1%", "100%", "nan", "much"])
def test_a_tolerance_that_could_mislead_is_refused(ask, tolerance):
    with pytest.raises(SystemExit, match="2"):
        ask("accept", EXAMPLES, f"--tolerance={tolerance}")


def test_the_shipped_table_has_five_rounds_with_their_commits(ask):
    found = ask("published", "--json").json
    assert [each["round"] for each in found["rounds"]] == ["v2.1", "v4.0", "v4.1", "v5.0", "v5.1"]
    assert all(len(each["commit"]) == 40 and each["source"].startswith("mlcommons/") for each in found["rounds"])
    assert published.table_text(published.read_table()) == published.SHIPPED.read_text()


def test_filters(ask):
    filters = ["--benchmark", "rgat", "--accelerator", "NVIDIA H100", "--accelerators", 8, "--submitter", "nvidia"]
    rows = list(csv.DictReader(ask("published", *filters, "--format", "csv").out.splitlines()))
    assert [(row["round"], row["benchmark"]) for row in rows] == [("v4.0", "gnn"), ("v4.1", "gnn")]
    assert f"{HOPPER}_dgl/gnn" in ask("published", "EOS_", "--round", "4.1", "--division", "closed").out
    assert ask("published", "no such system").status == 1
    assert "no benchmark lora, only bert, " in ask("published", "--benchmark", "lora", "--round", "5.0").out
    ask("publised").assert_refused(2, "did you mean the command published")


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "training_results_v6.0"
    for submitter, runs in (("=Acme", 10), ("Few", 4), ("Lost", 10)):
        write_paced(root / submitter, 20, runs=runs)
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm results"):
        subprocess.run(["git", "-C", root, *command.split()], check=True)
    shutil.rmtree(root / "Lost/results")
    return root


def test_a_user_can_add_a_round_to_the_table(ask, clone, tmp_path, monkeypatch, train):
    table = tmp_path / "table.json"
    assert "1 entries; 2 set(s)" in ask("published", "--rebuild", clone, "-o", table).out
    [new] = ask("published", "--table", table, "--round", "v6.0", "--json").json["rounds"]
    assert new["commit"] == subprocess.check_output(["git", "-C", clone, "rev-parse", "HEAD"], text=True).strip()
    assert [place.partition("/")[0] for place in new["left_out"]] == ["Few", "Lost"]
    monkeypatch.setenv("MLPERF_TRAIN_PUBLISHED", str(table))
    assert ",'=Acme," in ask("published", "--round", "6.0", "--format", "csv").out
    assert ask("compare", "v6.0/=Acme/box", clone / "=Acme", "--json").json["speedup"] == pytest.approx(1, rel=1e-6)
    plan = json.loads(train("llama_lora/DGXB200", {}, "--json", command="plan").out)
    assert plan["samples_per_second_per_device"] == 20 / 8


def test_rebuilding_loses_no_file_and_no_round(ask, clone, tmp_path):
    (notes := tmp_path / "notes.json").write_text("{}")
    ask("published", "--rebuild", clone, "-o", notes).assert_refused(2, "did not write it")
    ask("published", "--rebuild", tmp_path, "-o", tmp_path / "new.json").assert_refused(2, "named after its round")
    table = shutil.copy(published.SHIPPED, tmp_path)
    assert len(ask("published", "--rebuild", clone, "-o", table, "--json").json["rounds"]) == 6


def test_a_table_may_spell_names_as_people_do(tmp_path):
    text = published.SHIPPED.read_text().replace('"closed"', '"Closed"').replace('"H100"', '"NVIDIA H100-SXM5-80GB"')
    (table := tmp_path / "table.json").write_text(text)
    assert published.read_file(table) == published.read_file(published.SHIPPED)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("results 1", "results 9", "not a table"),
        ('"rows"', '"lines"', "lacks 'rows'"),
        ("24.18593", '"fast"', "minutes = 'fast'"),
        ("24.18593", "0", "minutes = 0"),
        ("24.18593,", "", "row 1 of v2.1"),
        ('"v2.1"', "2.1", "not a round"),
        ('"rounds":[', '"rounds":5,"others":[', "rounds = 5"),
        ('"rounds":[', '"rounds":[5,', "in the place of a round"),
    ],
)
def test_a_damaged_table_is_refused(ask, tmp_path, old, new, words):
    (table := tmp_path / "table.json").write_text(published.SHIPPED.read_text().replace(old, new, 1))
    ask("published", "--table", table).assert_refused(2, table, words)


def test_a_folder_with_a_commands_name_is_still_scored(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES / "bert_mini", "accept")
    assert "time to train" in ask("accept").out and ask("accept", "accept").out.startswith("NOT JUDGED")
