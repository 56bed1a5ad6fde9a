"""`compare`, `accept` and `published`."""

import csv
import json
import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import ROOT
from made_logs import B200, write_paced
from scipy import stats

from mlperf_train.score.published import table as published

EXAMPLES = ROOT / "logs/examples"
HOPPER, BLACKWELL = "v4.1/NVIDIA/eos_ngc24.09", "v5.0/NVIDIA/tyche_ngpu8_ngc25.0"
B200_RATE = 5.27  # In round 5.0, by which the made logs are dated.


def test_the_manual_shows_the_known_speed_ups_with_commands_that_give_them(ask):
    manual = (ROOT / "docs/results.md").read_text()
    rows = re.findall(r"\| (\d\.\d\d) \| `(.+)` \|", manual)
    assert [speedup for speedup, _ in rows] == ["2.21", "2.64", "2.25", "2.51", "2.58"]
    for speedup, arguments in rows:
        found = ask("compare", *arguments.split(), "--json").json
        assert f"{found['speedup']:.2f}" == speedup and found["interval"][0] < found["speedup"] < found["interval"][1]
        assert found["throughput_ratio"] * found["convergence_ratio"] == pytest.approx(found["speedup"])
    assert [field for field in (*found, *found["a"]) if f"`{field}`" not in manual] == []
    command, shown = re.search(r"\$ mlperf-score (.+?)\n(.+?)```", manual, re.DOTALL).groups()
    assert ask(*command.split()).out == shown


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
    narrow = write_paced(tmp_path / "a", 4, runs=1, lowest_numerical_precision_in_linear="fp8", ruleset="5.1.0")
    wide = write_paced(tmp_path / "b", 4, batch=16, lowest_numerical_precision_in_linear="bfloat16")
    found = ask("compare", narrow, wide, "--json").json
    text = "\n".join(found["warnings"])
    assert all(words in text for words in ("fp8 and bfloat16", "8 and 16", "v5.1 and v5.0", "A has no valid score"))
    assert found["interval"] is None
    assert "tier differs: mini and official" in ask("compare", EXAMPLES, wide).out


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
        ({"rate": B200_RATE / 1.15, "later": -768}, [], 1),  # Luck hides the fault in its time to train.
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


def test_no_comparator_is_no_pass(ask, tmp_path):
    folder = write_paced(tmp_path / "odd", 99, system=B200 | {"accelerators_per_node": "3"})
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
    assert ask("accept", EXAMPLES, "--baseline", EXAMPLES).status == 0
    assert "no llama2_70b_lora set" in ask("accept", baseline, "--baseline", EXAMPLES).out


def test_failed_and_slow_runs_are_not_hidden(ask, tmp_path):
    folder = write_paced(tmp_path / "a", B200_RATE)
    shutil.copy(write_paced(tmp_path / "b", 3) / "result_5.txt", folder)
    assert "result_5.txt has only 56.9%" in ask("accept", folder).out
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


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "training_results_v6.0"
    for submitter, runs in (("=Acme", 10), ("Few", 4), ("Lost", 10)):
        write_paced(root / submitter, 20, runs=runs)
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm results"):
        subprocess.run(["git", "-C", root, *command.split()], check=True)
    shutil.rmtree(root / "Lost/results")
    return root


def test_a_new_round_needs_no_release(ask, clone, tmp_path, monkeypatch, train):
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


@pytest.mark.parametrize(
    ("old", "new"),
    [("results 1", "results 9"), ('"rows"', '"lines"'), ("24.18593", '"fast"'), ("24.18593", "0"), ('"v2.1"', '"x"')],
)
def test_a_damaged_table_is_refused(ask, tmp_path, old, new):
    (table := tmp_path / "table.json").write_text(published.SHIPPED.read_text().replace(old, new, 1))
    ask("published", "--table", table).assert_refused(2, table)


def test_a_folder_with_a_commands_name_is_still_scored(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES / "bert_mini", "accept")
    assert "time to train" in ask("accept").out and ask("accept", "accept").out.startswith("NOT JUDGED")
