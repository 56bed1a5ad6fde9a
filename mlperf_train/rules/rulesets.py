"""List the rulesets of the installed mlperf-logging, and infer which one a set of runs belongs to."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import mlperf_logging
from mlperf_logging.benchmark_meta import get_allowed_benchmarks, get_result_file_counts

from mlperf_train.errors import InputError
from mlperf_train.mllog.records import Log
from mlperf_train.rules.facts import scored_by_throughput
from mlperf_train.rules.findings import shown

INSTALLED = Path(mlperf_logging.__file__).parent
# The month in which each round was published. Runs after the last of these belong to a later ruleset.
_PUBLISHED = {
    "training": {
        **{"0.6": "2019-07", "0.7": "2020-07", "1.0": "2021-06", "1.1": "2021-12", "2.0": "2022-06"},
        **{"2.1": "2022-11", "3.0": "2023-06", "3.1": "2023-11", "4.0": "2024-06", "4.1": "2024-11"},
        **{"5.0": "2025-06", "5.1": "2025-11", "6.0": "2026-06"},
    },
    "hpc": {"1.0": "2021-11", "2.0": "2022-11", "3.0": "2023-11"},
}
_VERSION = re.compile(r"(?:(?:training|hpc)[-_ ]?)?v?(\d+\.\d+)(?:\.0)?", re.IGNORECASE)
# `v5.0` or `training_results_v5.0-main` is a round. `my_results_2.1` may be one, and `pytorch_v2.1` is not.
_ROUND = r"(?:(?:training|hpc)_(?:results_)?)?v(\d\.\d)(?:\.0)?(?:-main|-master|\.[a-z].*)?"
_MAYBE_ROUND = r"(?:.*(?:training|hpc|mlperf|results|submissions?)[-_ ]?v?|v)(\d\.\d)(?:\.0)?(?:[-_ ].*|\.[a-z].*)?"
BENCHMARK_ALIASES = {"mask": "maskrcnn"}  # Other names that published logs and folders use.
_LAST_SECOND = 2**35
_MIN_UNOFFICIAL_RUNS = 3


@dataclass(frozen=True)
class Ruleset:
    usage: str
    version: str

    @property
    def folder(self) -> str:
        return f"{self.usage}_{self.version}"

    @property
    def round(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def benchmarks(self) -> list[str]:
        return get_allowed_benchmarks(self.usage, self.version)

    def includes(self, benchmark: str) -> bool:
        return benchmark in self.benchmarks

    def __str__(self) -> str:
        return f"{'HPC' if self.usage == 'hpc' else 'Training'} {self.version}"


@cache
def installed_rulesets() -> list[Ruleset]:
    names = (folder.name for folder in (INSTALLED / "compliance_checker").iterdir())
    matches = (re.fullmatch(r"(training|hpc)_(\d+\.\d+\.\d+)", name) for name in names)
    return sorted((Ruleset(*match.groups()) for match in matches if match), key=lambda ruleset: ruleset.round)


@cache
def rulesets_of(benchmark: str) -> list[Ruleset]:
    return [ruleset for ruleset in installed_rulesets() if ruleset.includes(benchmark)]


def required_runs(benchmark: str) -> int:
    if scored_by_throughput(benchmark):
        return 1
    counts = get_result_file_counts("training") | get_result_file_counts("hpc")
    return counts.get(benchmark, _MIN_UNOFFICIAL_RUNS)


def dropped_at_each_end(benchmark: str) -> int:
    return 4 if benchmark == "unet3d" else 1


def parse_version(text: str) -> str:
    """Return the full version for a name such as `5.0`, `v5.0` or `5.0.0`."""
    known = list(dict.fromkeys(ruleset.version for ruleset in installed_rulesets()))
    match = _VERSION.fullmatch(text.strip())
    if not match or f"{match[1]}.0" not in known:
        raise InputError(f"there is no ruleset {shown(text)}; the installed mlperf-logging has {', '.join(known)}")
    return f"{match[1]}.0"


def stated_ruleset(benchmark: str, logs: Sequence[Log], place: Path, asked: str | None) -> tuple[Ruleset, str] | None:
    """Return the ruleset that the user, the logs or their path name, and the reason. It may lack the benchmark."""
    candidates = rulesets_of(benchmark)
    usage = candidates[0].usage
    if asked:
        return Ruleset(usage, asked), "as asked"
    if recorded := recorded_version(logs):
        return Ruleset(usage, recorded), "as the logs record"
    for part in reversed(place.parts):
        for pattern, possible in ((_ROUND, installed_rulesets()), (_MAYBE_ROUND, candidates)):
            match = re.fullmatch(pattern, part, re.IGNORECASE)
            if match and (ruleset := Ruleset(usage, f"{match[1]}.0")) in possible:
                return ruleset, f"from {shown(part)} in the path"
    return None


def ruleset_by_date(candidates: Sequence[Ruleset], logs: Sequence[Log]) -> tuple[Ruleset, str]:
    """Return the first of the `candidates` that was published after the runs, or else the last, and the reason."""
    starts = [record.time_ms for log in logs for key in ("init_start", "run_start") if (record := log.first(key))]
    date = time.strftime("%Y-%m-%d", time.gmtime(min(max([0, *starts]) / 1000, _LAST_SECOND)))
    when = f"the date of the runs, {date}"
    for ruleset in candidates:
        if date[:7] <= _PUBLISHED[candidates[0].usage].get(ruleset.version.removesuffix(".0"), "9999"):
            return ruleset, f"from {when}"
    return candidates[-1], f"the last with this benchmark before {when}"


def is_ours(log: Log) -> bool:
    return isinstance(software := log.value("software"), dict) and "mlperf_train" in software


def recorded_version(logs: Sequence[Log]) -> str | None:
    """Return the ruleset version that the logs record. Only our own logs have one."""
    matches = (_VERSION.fullmatch(name[:20]) for log in logs if isinstance(name := log.value("ruleset"), str))
    return next((f"{match[1]}.0" for match in matches if match), None)
