"""Compare our verdicts with those of mlperf-logging's own code."""

import ast
import json
import random
from functools import cache

import pytest
import scipy.stats
import yaml
from mlperf_logging.benchmark_meta import get_allowed_benchmarks
from mlperf_logging.compliance_checker import mlp_compliance
from mlperf_logging.package_checker import package_checker
from mlperf_logging.rcp_checker import rcp_checker
from mlperf_logging.result_summarizer.result_summarizer import _compute_strong_score_standalone
from mlperf_logging.system_desc_checker.system_desc_checker import check_system_desc

from mlperf_train.rules.convergence import check_convergence, reference_points, t_quantile
from mlperf_train.rules.plain_words import explain, explain_target
from mlperf_train.rules.rule_files import run_rule_files
from mlperf_train.rules.rulesets import INSTALLED, installed_rulesets, required_runs
from mlperf_train.rules.systems import REQUIRED_FIELDS
from mlperf_train.score import read_log, score
from tests.support.made_logs import SCORE, lora_log, write_submission

each_ruleset = pytest.mark.parametrize("ruleset", installed_rulesets(), ids=str)


@cache
def entries(path):
    return yaml.load(path.read_text(), yaml.BaseLoader) or []


def rule_files(ruleset):
    return sorted((INSTALLED / "compliance_checker" / ruleset.folder).glob("*.yaml"))


def test_the_synthetic_submission_passes_their_checker_with_our_score(tmp_path):
    folder = write_submission(tmp_path, samples=3072)
    [ours] = score(tmp_path)
    assert package_checker.check_training_result_files(
        str(tmp_path), "training", "5.0.0", False, True, False, False, False
    )
    theirs, _, factor = _compute_strong_score_standalone(
        "llama2_70b_lora", "box", False, str(folder), "training", "5.0.0"
    )
    assert (ours.minutes, ours.scaling_factor) == pytest.approx((theirs, factor)) and theirs > SCORE


def test_the_system_fields_are_theirs(tmp_path):
    def accepted(names):
        (tmp_path / "box.json").write_text(json.dumps(dict.fromkeys(names, "Preview")))
        return check_system_desc(tmp_path / "box.json", "training", "5.0.0")[0]

    assert accepted(REQUIRED_FIELDS) and not any(accepted({*REQUIRED_FIELDS} - {name}) for name in REQUIRED_FIELDS)


def official_verdict(path, ruleset):
    mlp_compliance.enqueued_configs.clear()  # A crash leaves its queue behind.
    checker = mlp_compliance.make_checker(ruleset.usage, ruleset.version, quiet=True, werror=False)
    try:
        return checker.check_file(path, f"{ruleset.folder}/common.yaml")
    except Exception:
        return False


@pytest.mark.parametrize("ruleset", [r for r in installed_rulesets() if r.includes("llama2_70b_lora")], ids=str)
def test_changed_logs_get_their_verdict(tmp_path, ruleset):
    generator, path, verdicts = random.Random(ruleset.version), tmp_path / "result_0.txt", []
    disclosed = {f"lowest_numerical_precision_in_{part}": "fp8" for part in ("linear", "attn", "comm")}
    disclosed |= {f"{kind}_parallelism": 1 for kind in ("tensor", "pipeline", "context", "expert")}
    for _ in range(60):
        division = generator.choice(["closed", "open"])
        log = lora_log(
            9, samples=1920, submission_division=division, micro_batch_size=1, config_filename="c", **disclosed
        )
        record, other, value = (
            generator.choice(log),
            generator.randrange(len(log)),
            generator.choice([None, "", 0, 1.5]),
        )
        match generator.randrange(5):
            case 0:
                log.remove(record)
            case 1:
                log.insert(other, log.pop(log.index(record)))
            case 2:
                log.insert(other, record | generator.choice([{}, {"value": value}]))
            case 3:
                record["value"] = value
            case 4:
                record["metadata"] = {}
        path.write_text(log.text())
        verdicts.append(not any(finding.severity == "error" for finding in run_rule_files(read_log(path), ruleset)))
        assert verdicts[-1] == official_verdict(path, ruleset), log.text()
    assert 10 < sum(verdicts) < 55


@each_ruleset
def test_every_installed_rule_has_an_explanation(ruleset):
    class Anything(dict):
        def __contains__(self, _):
            return True

        def get(self, _):
            return 1

    def evaluate(source):
        return (
            Anything(metadata=Anything(), value=1)
            if source in ("v", "s")
            else []
            if "sorted" in source or source.endswith("tensors']")
            else 1
        )

    tests = set()
    for rule in (entry["KEY"] for path in rule_files(ruleset) for entry in entries(path) if "KEY" in entry):
        if target := rule.get("ATLEAST_ONE_CHECK"):
            assert "holds:" not in explain_target(target, "key", 1, evaluate)
        for kind in ("CHECK", "FIRST_CHECK"):
            tests.update([rule[kind]] if isinstance(rule.get(kind), str) else rule.get(kind, []))
    nodes = [ast.parse(test.strip(), mode="eval").body for test in tests]
    parts = [
        part for node in nodes for part in (node.values if isinstance(getattr(node, "op", 0), ast.And) else [node])
    ]
    sources = {ast.unparse(part) for part in parts} - {
        "'value' in v",
        "s['lr_min'] is not None",
        "s.get('lr_min') is not None",
    }
    unexplained = [source for source in sources if "holds:" in explain(source, "key", evaluate)[1]]
    assert len(unexplained) <= (1 if ruleset.round == (0, 6) else 0), unexplained


def test_the_t_quantile_is_scipys():
    assert [t_quantile(n) for n in range(1, 130)] == pytest.approx(scipy.stats.t.ppf(0.95, range(1, 130)), rel=1e-9)


@each_ruleset
def test_every_convergence_bound_is_theirs(ruleset, monkeypatch):
    monkeypatch.setitem(rcp_checker.submission_runs["training"], "dlrm", 5)  # Their table has lost this row.
    for benchmark in set(get_allowed_benchmarks(ruleset.usage, ruleset.version)):
        points = reference_points(ruleset, benchmark)
        if ruleset.round < (1, 0) or benchmark == "minigo":
            assert not points
            continue
        checker = rcp_checker.RCP_Checker(ruleset.usage, ruleset.version, benchmark, verbose=False)
        theirs = list(checker.pruned_rcp_data.values())
        assert [point.batch for point in points] == [record["BS"] for record in theirs]
        if len(theirs) > 1:
            theirs.append(checker._create_interp_rcp((theirs[0]["BS"] + theirs[1]["BS"]) // 2, *theirs[:2])[1])
        runs = [1] * required_runs(benchmark)
        for record in theirs:
            ours = check_convergence(ruleset, benchmark, record["BS"], runs)
            lowest = record["Min Epochs"] - (46_080 if benchmark == "llama31_405b" else 0)
            assert (ours.reference_mean, ours.lowest_mean) == pytest.approx((record["RCP Mean"], lowest), abs=1e-4)
