"""Check the written rules that the official checker skips, for `check --strict`."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from mlperf_train.mllog.records import Log, is_number
from mlperf_train.rules.convergence import position_field
from mlperf_train.rules.facts import facts_of, scored_by_throughput, tier_of
from mlperf_train.rules.findings import UNCHANGED, Finding, Violation, error, shown, warning
from mlperf_train.rules.rulesets import Ruleset, is_ours
from mlperf_train.rules.throughput import overstated_blocks

_FIXED: dict[str, dict[str, float]] = {
    "bert": {"opt_gradient_clip_norm": 1.0, "opt_lamb_learning_rate_decay_poly_power": 1, "max_sequence_length": 512},
    "resnet": {"sgd_opt_momentum": 0.9},
    "maskrcnn": {"opt_learning_rate_decay_factor": 0.1},
    "llama2_70b_lora": {
        **{"lora_alpha": 32, "lora_dropout": 0.1, "max_sequence_length": 8192},
        **{"opt_gradient_clip_norm": 0.3, "opt_adamw_weight_decay": 0.0001},
    },
    "llama31_405b": {"opt_end_learning_rate": 8e-7},
}
_FREE_MOMENTUM_BATCH = 32_768
# The detection benchmarks log batches as eval_samples, and the rule files check the other benchmarks' sizes.
_EVALUATION_SAMPLES = {"resnet": 50_000, "bert": 10_000, "llama2_70b_lora": 173, "stable_diffusion": 30_000}
_EVALUATION_SAMPLES |= {"gnn": 788_379, "rgat": 788_379, "flux1": 29_696}
_EVERY_EPOCHS = {"retinanet": 1, "ssd": 1, "maskrcnn": 1, "rnnt": 1, "gnn": 0.05, "rgat": 0.05, "dlrm_dcnv2": 0.05}
_EVERY_SAMPLES = {"llama31_8b": 12_288, "gpt_oss_20b": 12_288, "flux1": 262_144}
_GPT3_TOKENS = 2048


class _Cadence(NamedTuple):
    """When evaluations are due, in the unit of the benchmark's positions."""

    interval: float
    slack: float  # For rounding to whole batches.
    first: tuple[float, float] | None  # The earliest and the latest first evaluation; None if the rules are silent.
    may_skip: bool = False


def check_written_rules(log: Log, benchmark: str, ruleset: Ruleset | None, nodes: int | None = None) -> list[Finding]:
    """Return the run's violations. `ruleset` is None for an unofficial run."""
    if ruleset is None:
        findings = [warning(rule, log.path, line, message) for rule, line, message in _cache(log, nodes)]
        has_whole_blocks = scored_by_throughput(benchmark) and not log.interruptions
        own = overstated_blocks(log) if has_whole_blocks else _mini(log, benchmark)
        return findings + [error(rule, log.path, line, text, UNCHANGED) for rule, line, text in own]
    violations = [*_cache(log, nodes), *_evaluation_size(log, benchmark)]
    if log.value("submission_division") == "closed":
        violations += [*_hyperparameters(log, benchmark), *_evaluations(log, benchmark, ruleset)]
    return [error(rule, log.path, line, message, UNCHANGED) for rule, line, message in violations]


def _cache(log: Log, nodes: int | None) -> Iterator[Violation]:
    # The reference implementations log null here, so only an explicit false is a violation.
    if record := next((r for r in log.all("cache_clear") if str(r.value).lower() in ("false", "0")), None):
        yield "cache-clear", record.line, f"cache_clear is {shown(record.value)}; expected true, for a cold start"
    elif (records := log.all("cache_clear")) and nodes and len(records) < nodes and not _covers_all_nodes(log):
        found = f"cache_clear is logged {len(records)} time(s), and the system has {nodes} nodes"
        yield "cache-clear", records[0].line, f"{found}; expected one for each node"


def _covers_all_nodes(log: Log) -> bool:
    """Our own cache_clear without a node is written after every node has cleared its caches."""
    return is_ours(log) and not any("node" in record.metadata for record in log.all("cache_clear"))


def _mini(log: Log, benchmark: str) -> Iterator[Violation]:
    facts, record = facts_of(benchmark), log.first("quality_target")
    if facts and record and tier_of(benchmark) == "mini" and record.value != facts.mini_target:
        yield "fixed-value", record.line, f"quality_target is {shown(record.value)}; expected {facts.mini_target}"


def _evaluation_size(log: Log, benchmark: str) -> Iterator[Violation]:
    """Require at least the whole evaluation set. Padding may add samples."""
    size, record = _EVALUATION_SAMPLES.get(benchmark), log.first("eval_samples")
    if size and record and not (is_number(record.value) and record.value >= size):
        yield "evaluation-size", record.line, f"eval_samples is {shown(record.value)}; expected the whole set, {size}"


def _hyperparameters(log: Log, benchmark: str) -> Iterator[Violation]:
    fixed = dict(_FIXED.get(benchmark, {}))
    batch, rate = log.value("global_batch_size"), log.value("opt_base_learning_rate")
    if benchmark == "resnet" and is_number(batch) and batch < _FREE_MOMENTUM_BATCH:
        fixed["lars_opt_momentum"] = 0.9
    if benchmark == "llama31_8b" and is_number(rate):
        fixed["opt_end_learning_rate"] = rate / 10
    for key, wanted in fixed.items():
        record = log.first(key)
        if record and not (is_number(record.value) and math.isclose(record.value, wanted, rel_tol=1e-6)):
            message = f"{key} is {shown(record.value)}; expected {wanted:g}, which the rules fix"
            yield "fixed-value", record.line, message


def _evaluations(log: Log, benchmark: str, ruleset: Ruleset) -> Iterator[Violation]:
    batch, field = log.value("global_batch_size"), position_field(ruleset, benchmark)
    cadence = _cadence(benchmark, ruleset, batch) if is_number(batch) and batch >= 1 else None
    places = ((record.metadata.get(field), record.line) for record in reversed(log.all("eval_accuracy")))
    lines = {position: line for position, line in places if is_number(position) and position > 0}
    if cadence is None or not lines:
        return
    positions = sorted(lines)
    if cadence.first and not cadence.first[0] - cadence.slack <= positions[0] <= cadence.first[1] + cadence.slack:
        wanted = " to ".join(dict.fromkeys(f"{limit:.10g}" for limit in cadence.first))
        found = f"the first evaluation is at {field} {positions[0]:.10g}"
        yield "cadence", lines[positions[0]], f"{found}; expected {wanted}"
    for before, position in pairwise(positions):
        gap = position - before
        steps = max(1, round(gap / cadence.interval)) if cadence.may_skip else 1
        if abs(gap - steps * cadence.interval) >= steps * cadence.slack:
            found = f"the evaluation at {field} {position:.10g} comes {gap:.10g} after the one before"
            yield "cadence", lines[position], f"{found}; expected one every {cadence.interval:.10g}"
            return


def _cadence(benchmark: str, ruleset: Ruleset, batch: float) -> _Cadence | None:
    def every(samples: float, skipped: int = 0, step: float = batch) -> _Cadence:
        whole_batches = math.ceil(samples / step) * step
        return _Cadence(samples, step, ((skipped + 1) * samples, (skipped + 1) * whole_batches))

    match benchmark:
        case "resnet":
            return _Cadence(4, 0.1, (1, 4))
        case "bert" if ruleset.round >= (2, 0):  # Before that round, epoch_num need not count samples.
            samples = math.floor(0.05 * (230.23 * batch + 3_000_000) / 25_000) * 25_000
            return every(samples)._replace(slack=max(batch, 0.03 * samples))  # Packed batches vary in size.
        case "llama2_70b_lora":
            return every(384, math.floor(0.125 * batch + 2))
        case "llama31_405b" if ruleset.round == (5, 0):
            return every(46_080)
        case "llama31_405b":  # The reference starts one interval before the rules do.
            skipped, whole_batches = math.floor(0.0026 * batch + 12), math.ceil(18_432 / batch) * batch
            return _Cadence(18_432, batch, (skipped * 18_432, (skipped + 1) * whole_batches))
        case "gpt3":
            return every(24_576 * _GPT3_TOKENS, step=batch * _GPT3_TOKENS)
        case "deepseekv3_671b":
            return _Cadence(batch, 1, None)
        case "stable_diffusion" if ruleset.round >= (4, 0):
            return _Cadence(512_000, batch, None, may_skip=True)
        case _ if benchmark in _EVERY_SAMPLES:
            return every(_EVERY_SAMPLES[benchmark])
        case _ if benchmark in _EVERY_EPOCHS and (benchmark != "ssd" or ruleset.round >= (2, 0)):
            epochs = _EVERY_EPOCHS[benchmark]
            return _Cadence(epochs, epochs / 10, (epochs, epochs))
    return None
