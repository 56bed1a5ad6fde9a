"""The code in a packed tree, additions to a tree, rehearsals, and what `check` says of each."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import astuple

from mlperf_train import __version__
from mlperf_train.host.source import PACKAGE, read_source, source_digest
from mlperf_train.score import read_log
from mlperf_train.score.pack.code import read_code
from tests.support.helpers import ROOT, package_checker
from tests.support.made_logs import SCORE, findings, write_set, write_submission
from tests.support.trees import SECRET, add_code, contents, edit_system, fill_in, leaks

EXAMPLES = ROOT / "logs/examples"
OURS = {"software": {"mlperf_train": __version__}}
IMPLEMENTATIONS = "benchmarks/llama2_70b_lora/implementations"


@pytest.fixture
def clone(tmp_path):
    """Return a small stand-in for another clone, with what its user left in it."""
    files = {"__init__.py": f'__version__ = "{__version__}"', "settings.py": "", "slurm/run.sub": f"MY_TOKEN={SECRET}"}
    files |= dict.fromkeys((".env", "configs/bert/config_mine.sh", "slurm/slurm-1.out", "keys.json"), SECRET)
    for name, text in files.items():
        (path := tmp_path / "clone/mlperf_train" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for name in ("setup.cfg", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture
def runs_of_clone(clone, tmp_path):
    runs = write_set(tmp_path / "runs", **OURS, source_digest=read_code(clone).digest)
    (runs / "config_0.sh").write_text(f"# Resolved by mlperf-train {__version__}. \nexport SEED=100\n")
    return runs


def errors(score, *arguments):
    return {finding["rule"] for result in score("check", *arguments)[1] for finding in findings(result, None, "error")}


@pytest.mark.parametrize("state", ["verified", "unverified"])
def test_runs_on_files_that_were_never_compared_draw_a_warning(ask, tmp_path, state):
    runs = write_set(tmp_path / "runs", **OURS, verified_files={"data": state})
    warnings = ask("pack", runs, "-o", tmp_path / "acme", "--json").json["warnings"]
    assert any("by their names alone" in words for words in warnings) == (state == "unverified")


# The code


def test_only_the_code_that_ran_is_packed(ask, score, clone, runs_of_clone, tmp_path):
    tree = tmp_path / "acme"
    ask("pack", runs_of_clone, "-o", tree).assert_refused(1, "ran code with the digest", "--code DIR")
    ask("pack", runs_of_clone, "-o", tree, "--code", runs_of_clone).assert_refused(2, "no code of mlperf-train")
    assert not tree.exists()
    found = ask("pack", runs_of_clone, "-o", tree, "--code", clone, "--json").json
    code = tree / found["sets"][0]["code"]
    assert leaks(tree) == [] and any("a secret in" in words and "run.sub" in words for words in found["not_copied"])
    assert "torch>=" in (code / "requirements.txt").read_text() and "Apache" in (code / "LICENSE").read_text()
    details = json.loads((code.parent / f"box/box_{code.name}.json").read_text())
    assert details["input_data_types"] == "integer tokens"

    fill_in(tree, found)
    assert errors(score, tree) == errors(score, shutil.make_archive(tmp_path / "acme", "gztar", tree)) == set()
    for path, content in ((code / "mlperf_train/settings.py", "changed"), (code.parent / "box/README.md", None)):
        before = path.read_text()
        path.write_text(content) if content else path.unlink()
        assert errors(score, tree) == {"code"} and score(tree)[1][0]["minutes"] == SCORE
        path.write_text(before)


def test_runs_of_different_code_are_not_one_result(ask, clone, runs_of_clone, tmp_path):
    log = runs_of_clone / "result_3.txt"
    log.write_text(log.read_text().replace(read_code(clone).digest, "0" * 16))
    ask("pack", runs_of_clone, "-o", tmp_path / "acme", "--code", clone).assert_refused(1, log, "different code")


def test_older_logs_get_only_the_code_that_the_user_names(ask, clone, tmp_path):
    runs = write_set(tmp_path / "runs", **OURS)
    found = ask("pack", runs, "-o", tmp_path / "bare", "--json").json
    assert found["to_add"] == [f"{IMPLEMENTATIONS}/"] and "do not prove" in found["warnings"][-1]
    assert not (tmp_path / "bare/benchmarks").exists()
    ask("pack", runs, "-o", tmp_path / "acme", "--code", ROOT).assert_refused(1, "was not written by")
    assert ask("pack", runs, "-o", tmp_path / "acme", "--code", clone, "--json").json["to_add"] == []
    assert "confirm only its version" in (tmp_path / "acme" / IMPLEMENTATIONS / "box/README.md").read_text()
    (clone / "mlperf_train/__init__.py").write_text('__version__ = "9.0"')
    ask("pack", runs, "-o", tmp_path / "other", "--code", clone).assert_refused(1, "version 9.0")


def test_an_installed_wheel_states_its_requirements_and_licence(clone, tmp_path):
    for name in ("setup.cfg", "LICENSE"):
        (clone / name).unlink()
    (record := clone / "mlperf_train-0.1.0.dist-info/licenses").mkdir(parents=True)
    (record / "LICENSE").write_text("The licence")
    lines = ["pyyaml", 'torch>=2.9; extra == "train"', 'ruff; extra == "dev"']
    (record.parent / "METADATA").write_text("".join(f"Requires-Dist: {line}\n" for line in lines))
    read_code(clone).write(tmp_path / "copy")
    assert (tmp_path / "copy/requirements.txt").read_text() == "pyyaml\ntorch>=2.9\n"
    assert (tmp_path / "copy/LICENSE").read_text() == "The licence"


def test_a_job_of_several_nodes_is_repeated_through_sbatch(ask, clone, tmp_path):
    runs = write_set(tmp_path / "runs", **OURS, source_digest=read_code(clone).digest, host={"nodes": 4})
    found = ask("pack", runs, "-o", tmp_path / "my org", "--code", clone, "--json").json
    assert found["to_add"] == [f"{IMPLEMENTATIONS}/box/config.sh"]
    (tmp_path / "my org" / found["to_add"][0]).write_text("export NEXP=10")
    (tmp_path / "sbatch").write_text('#!/bin/sh\ntest -f "$5" && echo "$NEXP $1 $2 $3 $4 ${5##*/}"')
    (tmp_path / "sbatch").chmod(0o755)
    command = [tmp_path / "my org" / IMPLEMENTATIONS / "box/run_and_time.sh", "-t", "9"]
    assert subprocess.check_output(command, env={"PATH": f"{tmp_path}:{os.defpath}"}) == b"10 -N 4 -t 9 run.sub\n"


# What `check` asks of a tree


@pytest.fixture
def complete(ask, tmp_path):
    fill_in(tmp_path / "acme", ask("pack", write_set(tmp_path / "runs"), "-o", tmp_path / "acme", "--json").json)
    add_code(tmp_path / "acme")
    return tmp_path / "acme"


def test_another_programs_runs_fail_until_their_code_and_fields_are_there(ask, score, tmp_path):
    found = ask("pack", write_set(tmp_path / "runs"), "-o", tree := tmp_path / "acme", "--json").json
    assert errors(score, tree) == errors(score, tree / "results/box") == {"unfilled-field", "code"}
    fill_in(tree, found)
    assert errors(score, tree) == {"code"}
    add_code(tree)
    assert ask("check", "--strict", tree).status == 0


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"cooling": " "}, "unfilled-field"),
        ({"submitter": "unknown"}, "unfilled-field"),
        ({"host_processor_core_count": ""}, "unfilled-field"),
        ({"host_processor_core_count": "", "host_processor_vcpu_count": "96", "cooling": "N/A"}, None),
        ({"division": "Closed"}, "system-file"),
        ({"number_of_nodes": "two"}, "system-file"),
    ],
)
def test_what_the_user_typed_is_checked(score, complete, fields, rule):
    edit_system(complete / "systems/box.json", **fields)
    assert errors(score, complete) == {rule} - {None}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda system, runs: system.write_text(system.read_text(), encoding="utf-8-sig"),
        lambda system, runs: edit_system(system, status="available"),
        lambda system, runs: (runs / "result_9.txt").rename(runs / "run_9.log"),
        lambda system, runs: write_set(runs, [10] * 11),
    ],
)
def test_a_tree_that_mlcommons_checker_rejects_fails(ask, complete, change):
    change(complete / "systems/box.json", complete / "results/box/llama2_70b_lora")
    assert ask("check", complete).status == 1 and "NO ERRORS" not in package_checker(complete, "5.0.0")


def test_a_tree_that_we_did_not_pack_fails_only_if_its_runs_are_ours(score, tmp_path):
    theirs = write_submission(tmp_path / "theirs", {"cooling": ""})
    ours = write_submission(tmp_path / "ours", {"cooling": ""}, **OURS)
    for folder in tmp_path.glob("*/benchmarks"):
        shutil.rmtree(folder)
    assert score("check", theirs)[1][0]["findings"] == []
    status, [result] = score("check", "--strict", theirs)
    assert (status, [each["rule"] for each in findings(result, None, "warning")]) == (0, ["unfilled-field", "code"])
    assert errors(score, ours) == {"unfilled-field", "code"}


# Adding to a tree


@pytest.fixture
def rehearsal(ask, tmp_path):
    assert ask("pack", "--rehearsal", EXAMPLES / "resnet_mini", "-o", tmp_path / "trial").status == 0
    return tmp_path / "trial"


def test_an_addition_keeps_what_the_user_typed(ask, rehearsal, tmp_path):
    system = rehearsal / "systems/mini.json"
    edit_system(system, cooling="Luftkühlung", framework="Mine", rack={"row": 3})
    add_code(rehearsal, "resnet_mini")
    (rehearsal / "REHEARSAL.md").write_text("My notes")
    before = contents(rehearsal)
    found = ask("pack", "--rehearsal", EXAMPLES / "bert_mini", "-o", rehearsal, "--json").json
    assert before.items() < contents(rehearsal).items() and found["to_add"] == ["benchmarks/bert_mini/implementations/"]
    assert "cooling" not in found["to_fill"]["systems/mini.json"]

    (given := tmp_path / "mini.json").write_text('{"cooling": "water", "host_networking": "Ethernet"}')
    answer = ask("pack", "--rehearsal", EXAMPLES / "llama31_mini", "-o", rehearsal, "--system", given)
    assert json.loads(system.read_text()) == json.loads(before[system]) | {"host_networking": "Ethernet"}
    assert "keeps its own cooling" in answer.out and len(ask(rehearsal, "--json").json["sets"]) == 3


def test_a_second_system_shares_the_code(ask, clone, runs_of_clone, tmp_path):
    (rack := tmp_path / "rack.json").write_text("{}")
    for options in ([], ["--system", rack]):
        assert ask("pack", runs_of_clone, "-o", tmp_path / "acme", "--code", clone, *options).status == 0
    assert {path.name for path in (tmp_path / "acme" / IMPLEMENTATIONS).iterdir()} == {
        "box",
        "rack",
        read_code(clone).name,
    }


@pytest.mark.parametrize("moves", range(4))
def test_an_addition_that_fails_at_any_move_changes_nothing(ask, rehearsal, clone, tmp_path, monkeypatch, moves):
    (given := tmp_path / "mini.json").write_text('{"cooling": "water"}')
    paths = [EXAMPLES / "bert_mini", EXAMPLES / "llama31_mini", "--code", clone, "--system", given]
    before, names, calls = contents(rehearsal), set(rehearsal.rglob("*")), []
    for name, move in (("rename", Path.rename), ("replace", Path.replace)):

        def failing(source, target, move=move):
            calls.append(target)
            if len(calls) == moves + 1:
                raise OSError(122, "Disk quota exceeded")
            return move(source, target)

        monkeypatch.setattr(Path, name, failing)
    ask("pack", "--rehearsal", *paths, "-o", rehearsal).assert_refused(2, "quota")
    assert contents(rehearsal) == before and set(rehearsal.rglob("*")) == names
    (rehearsal / ".mlperf-draft-killed").mkdir()
    assert ask("pack", "--rehearsal", *paths, "-o", rehearsal).status == 0 and not list(rehearsal.glob(".*"))


def test_an_addition_that_does_not_fit_is_refused(ask, rehearsal, tmp_path):
    other = shutil.copytree(EXAMPLES / "bert_mini", tmp_path / "two")
    for log in other.glob("result_*"):
        log.write_text(log.read_text().replace('"count": 1', '"count": 2'))
    before = contents(rehearsal)
    ask("pack", "--rehearsal", other, "-o", rehearsal).assert_refused(1, "differ in their accelerators")
    ask("pack", "--rehearsal", EXAMPLES / "resnet_mini", "-o", rehearsal).assert_refused(2, "never overwritten")
    ask("pack", "--rehearsal", rehearsal / "results", "-o", rehearsal).assert_refused(2, "lies in")
    ask("pack", "--rehearsal", EXAMPLES / "resnet_mini", "-o", other).assert_refused(2, "not an empty folder")
    assert contents(rehearsal) == before
    (system := rehearsal / "systems/mini.json").write_text('{"cooling": "air",}')
    ask("pack", "--rehearsal", EXAMPLES / "bert_mini", "-o", rehearsal).assert_refused(2, system)
    assert system.read_text() == '{"cooling": "air",}'


# Rehearsals


def test_rehearsals_and_official_results_never_mix(ask, score, rehearsal, complete, tmp_path):
    ask("pack", "--rehearsal", tmp_path / "runs", "-o", tmp_path / "new").assert_refused(1, "official tier")
    ask("pack", tmp_path / "runs", "-o", rehearsal).assert_refused(2, "holds a rehearsal")
    ask("pack", "--rehearsal", EXAMPLES / "bert_mini", "-o", complete).assert_refused(2, "holds a submission")
    shutil.copytree(complete / "results", rehearsal / "results", dirs_exist_ok=True)
    assert "rehearsal" in errors(score, rehearsal / "results/box") - errors(score, rehearsal / "results/mini")
    (rehearsal / "REHEARSAL.md").unlink()
    assert "rehearsal" in errors(score, rehearsal / "results/mini")


def test_a_rehearsals_system_file_lends_only_what_the_user_typed(ask, rehearsal, tmp_path):
    edit_system(given := rehearsal / "systems/mini.json", cooling="air")
    assert ask("pack", write_set(tmp_path / "runs"), "-o", tmp_path / "acme", "--system", given).status == 0
    system = json.loads((tmp_path / "acme/systems/mini.json").read_text())
    names = ("cooling", "division", "status", "system_name", "accelerator_interconnect")
    assert [system[name] for name in names] == ["air", "closed", "Available on-premise", "box", ""]


@pytest.mark.slow
def test_custom_runs_go_the_whole_route_and_the_packed_code_repeats_them(ask, score, train, tiny, tmp_path):
    tree, reached = tmp_path / "trial", {"bert": 1e-9, "llama31": 100}
    for family, target in reached.items():
        runs = train(family, tiny[family] | {"TARGET": target, "SEED": 7, "NEXP": 3, "MLPERF_SUBMITTER": "Acme"})
        found = ask("pack", "--rehearsal", runs.logdir, "-o", tree, "--json").json
        copy = read_log(tree / found["sets"][0]["path"] / "result_0.txt")
        assert [astuple(each)[2:4] for each in copy.records] == [astuple(each)[2:4] for each in runs.log().records]
    assert errors(score, tree) == {"unfilled-field"}
    fill_in(tree, found)
    answer = ask("check", "--strict", tree)
    assert answer.status == 0 and answer.out.endswith("(2 of 2 sets pass); a rehearsal is not a submission\n")
    assert "FOUND ERRORS" in package_checker(tree, "6.1.0")

    code, before = tree / found["sets"][0]["code"], contents(tree)
    assert source_digest(read_source(code / "mlperf_train")) == source_digest(read_source(PACKAGE))
    exports = {"DATADIR": str(tiny["llama31"]["DATADIR"]), "MLPERF_PYTHON": sys.executable}
    command = [code.with_name("system") / "run_and_time.sh", "--runs", "1", "--set", "SEED=7", "--logdir", "again"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | exports, check=True)
    assert read_log(tmp_path / "again/result_0.txt").value("eval_accuracy") == runs.log().value("eval_accuracy")
    assert contents(tree) == before

    edit_system(tree / "systems/system.json", status="Available cloud")
    assert errors(score, tree) == {"system-file"}
