"""Format result sets for a terminal. The other formats share these phrases."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import get_args

from mlperf_train.errors import printable
from mlperf_train.rules.facts import UNCOUNTED_STEPS
from mlperf_train.rules.findings import NO_SCORE, Finding, listed, shown
from mlperf_train.rules.goals import is_users
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.runs import Run, Standing

_MAX_LOCATIONS = 3
_BREAKDOWN_COLUMNS = {
    **{"init_minutes": "init min", "training_minutes": "training min", "evaluation_minutes": "evaluation min"},
    **{"samples_to_converge": "samples", "samples_per_second": "samples/s"},
    "samples_per_second_per_device": "per device",
}


def as_text(sets: Sequence[ResultSet], checking: bool = False, breakdown: bool = False) -> str:
    blocks = ["\n".join(map(one_line, _lines(result, checking, breakdown))) for result in sets]
    return "\n\n".join([*blocks, summary(sets, checking)] if checking or len(sets) > 1 else blocks)


def one_line(text: str) -> str:
    """Escape newlines and control characters, so that users' text cannot start a line or control the terminal."""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def figure(number: float | None) -> str:
    return "-" if number is None else f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"


def table(rows: Sequence[Sequence[str]], numeric: Container[int] = ()) -> list[str]:
    """Align the columns, to the right if they are `numeric`, and indent each line."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{'>' if column in numeric else '<'}{width}" for column, width in enumerate(widths)]
    return [("  " + "  ".join(map(format, row, formats))).rstrip() for row in cells]


def summary(sets: Sequence[ResultSet], checking: bool) -> str:
    if not checking:
        return f"{sum(result.valid for result in sets)} of {len(sets)} sets have a valid score"
    passed = sum(result.passed for result in sets)
    verdict = "passed" if passed == len(sets) else "FAILED"
    rehearsal = "; a rehearsal is not a submission" * any(result.rehearsal for result in sets)
    return f"check: {verdict} ({passed} of {len(sets)} sets pass){rehearsal}"


def title(result: ResultSet) -> str:
    plain = result.benchmark.isidentifier() and len(result.benchmark) < 100
    return f"{result.benchmark if plain else shown(result.benchmark)} in {result.path}"


def outcome(result: ResultSet) -> str:
    if result.minutes is None:
        estimate = "" if result.estimate_minutes is None else f"; estimate: {result.estimate_minutes:.3f} min"
        only_short = {each.severity for each in result.findings if each.effect == NO_SCORE} == {"note"}
        return f"no score yet{estimate}" if only_short else f"no valid score{estimate}"
    if result.metric:
        counted = sum(run.counted for run in result.runs)
        mean = f"mean of {counted} runs; " * (counted > 1)
        return f"throughput: {figures(result, result.metric)} ({mean}without the first {UNCOUNTED_STEPS} steps)"
    if weak := result.weak_scaling:
        each = f", each on {weak.accelerators_per_model} accelerators" if weak.accelerators_per_model else ""
        return f"time to train: {result.minutes:.3f} min (weak scaling: all {weak.models} models{each})"
    window = f" of the median {result.required_runs} consecutive runs" if result.windows else ""
    method = {1: "one run", 2: "mean of 2 runs"}.get(len(result.runs), f"olympic score{window}")
    lost = f"; {lost_time(result)}" if result.lost_minutes else ""
    return f"time to train: {result.minutes:.3f} min ({method}{lost})"


def lost_time(of: Run | ResultSet) -> str:
    share = "" if of.lost_share is None else f", {of.lost_share:.1%} of the wall time"
    return f"{of.lost_minutes:.3f} min lost to interruptions{share}"


def interrupted(run: Run) -> str:
    """Sum up a run's interruptions. The text is empty if it has none."""
    if not (count := len(run.interruptions)):
        return ""
    share = f" of {run.minutes:.3f} min wall time lost ({run.lost_share:.1%})" if run.minutes else " min lost"
    return f"interrupted {'once' if count == 1 else f'{count} times'}, {run.lost_minutes:.3f}{share}"


def goal(result: ResultSet) -> str:
    return f"target: {' and '.join(map(str, result.goals))}" if result.goals else ""


def selection(result: ResultSet) -> str:
    """Say which runs count and why. The text is empty unless there are more runs than a score needs."""
    parts = [_windows(result)] if result.windows else []
    if result.valid and len(result.runs) > (result.required_runs or 0):
        for standing in get_args(Standing):
            if names := [run.file.name for run in result.runs if run.standing == standing]:
                parts.append(f"{standing}: {', '.join(names)}")
    return "; ".join(parts)


def _windows(result: ResultSet) -> str:
    [taken] = (window for window in result.windows if window.taken)
    found = f"{len(result.runs)} runs in order of launch make {len(result.windows)} windows of {result.required_runs}"
    return f"{found}, and the rules take the median one, from {taken.first.name} to {taken.last.name}"


def shown_standing(run: Run, result: ResultSet) -> str:
    return (run.standing or "") if len(result.runs) > (result.required_runs or 0) else ""


def figures(of: Run | ResultSet, metric: str | None) -> str:
    """Describe the throughput and quality of a benchmark without a target. The text is empty for the others."""
    words = [] if of.quality is None else [f"{metric} {of.quality:.4f}"]
    if metric and of.samples_per_second and of.samples_per_second_per_device:
        rates = of.samples_per_second, of.samples_per_second_per_device
        total, each = (f"{rate:,.1f}" if rate >= 10 else f"{rate:.3f}" for rate in rates)
        words.insert(0, f"{total} samples/s, {each} per device")
    return ", ".join(words)


def caveat(result: ResultSet) -> str:
    """Say why a score cannot be compared with MLPerf's. The text is empty if it can."""
    words = [_tier_caveat(result), "a rehearsal, not a submission" * result.rehearsal]
    if result.interrupted_runs:
        words.append(f"{result.interrupted_runs} of {len(result.runs)} runs interrupted: not an official result")
    return "; ".join(filter(None, words))


def _tier_caveat(result: ResultSet) -> str:
    if result.other_target:
        return "timed to another target: not official, and not an MLPerf result"
    if is_users(result.benchmark):
        return "not an MLPerf result"
    if result.metric and not result.mlperf_benchmark:
        tier_note = f"; {result.tier} tier: not comparable with published figures" * (result.tier != "official")
        return f"not an MLPerf benchmark{tier_note}"
    return "" if result.tier == "official" else f"{result.tier} tier: not comparable with MLPerf results"


def sentence(finding: Finding) -> str:
    return finding.message if finding.severity == "note" else f"{finding.message} [{finding.effect}]"


def place(finding: Finding, result: ResultSet) -> str:
    """Return a finding's file and line, relative to the set's folder. The text is empty if it has no file."""
    if finding.file is None:
        return ""
    path = Path(finding.file)
    try:
        name = path.relative_to(result.path)
    except ValueError:
        name = path
    return f"{name}:{finding.line}" if finding.line else str(name)


def described(finding: Finding, result: ResultSet) -> str:
    return ": ".join(filter(None, (finding.severity, place(finding, result), sentence(finding))))


def _lines(result: ResultSet, checking: bool, breakdown: bool) -> Iterator[str]:
    yield title(result)
    if result.ruleset_reason:
        facts = [f"ruleset {result.ruleset} ({result.ruleset_reason})", "HPC" if result.usage == "hpc" else ""]
        yield "  " + ", ".join(filter(None, [*facts, result.division and f"{result.division} division"]))
    if result.goals:
        yield f"  {goal(result)}"
    width = max(len(run.file.name) for run in result.runs)
    for run in result.runs:
        time = f"{run.minutes:.3f} min" if run.minutes else "no time"
        energy = "" if run.device_energy_joules is None else f", {run.device_energy_joules:,.0f} J (devices only)"
        remarks = _state(run), figures(run, result.metric), interrupted(run), shown_standing(run, result)
        state = ", ".join(filter(None, remarks))
        yield f"  {run.file.name:<{width}}  {time:>12}  {state}{energy}"
    if result.windows:
        yield f"  {_windows(result)}"
    yield from (f"  {line}" for line in findings_lines(result, checking))
    if (convergence := result.convergence) and convergence.reference_mean and result.division == "closed":
        verdict = f"{'passed' if convergence.passed else 'FAILED'} at {convergence.mean:,.7g}"
        reference, limit = convergence.reference_mean, convergence.lowest_mean
        yield f"  convergence: {verdict}; the reference takes {reference:,.7g}, the limit is {limit:,.7g}"
    if result.valid and not result.weak_scaling and (result.ruleset_reason or result.scaling_source):
        yield f"  raw score: {result.minutes_unscaled:.3f} min"
        yield f"  scaling factor: {result.scaling_factor:.4f} ({result.scaling_source or 'none applies'})"
    yield f"  {outcome(result)}"
    if result.energy_joules is not None:
        yield f"  energy: {result.energy_joules / 1000:,.1f} kJ{' for each model' if result.weak_scaling else ''}"
    if result.device_energy_joules is not None:
        yield f"  energy of the devices only: {result.device_energy_joules:,.0f} J (not an MLPerf Power result)"
    if result.samples_per_second and not result.metric:
        yield f"  {_throughput(result)}"
    if caveat(result):
        yield f"  {caveat(result)}"
    if breakdown:
        yield from _breakdown(result, max(width, len("the set")))


def _throughput(result: ResultSet) -> str:
    scope = " with evaluation" * (result.evaluation_minutes is None)
    words = f"throughput: {figure(result.samples_per_second)} samples/s{scope}"
    if result.samples_per_second_per_device and (result.accelerators or 0) > 1:
        words += f", {figure(result.samples_per_second_per_device)} for each of {result.accelerators:,}"
        words += f" {result.accelerator or 'accelerators'}"
    return words + f"; {figure(result.samples_to_converge)} samples to converge" * bool(result.samples_to_converge)


def _breakdown(result: ResultSet, width: int) -> Iterator[str]:
    yield ""
    yield f"  {'':<{width}}" + "".join(f"{heading:>15}" for heading in _BREAKDOWN_COLUMNS.values())
    for label, row in [*((run.file.name, run) for run in result.runs), ("the set", result)]:
        values = {name: getattr(row, name) for name in _BREAKDOWN_COLUMNS}
        cells = (f"{v:.3f}" if "minutes" in name and v is not None else figure(v) for name, v in values.items())
        yield f"  {label:<{width}}" + "".join(f"{cell:>15}" for cell in cells)
    yield from (f"  {words}" for words in missing_figures(result.runs))


def missing_figures(runs: Sequence[Run]) -> Iterator[str]:
    """Say which figures of the breakdown some run lacks, and why."""
    columns: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        for name, why in run.unknown.items():
            columns[why][_BREAKDOWN_COLUMNS[name].removesuffix(" min")] = None
    return (f"not known ({', '.join(names)}): {why}" for why, names in columns.items())


def _state(run: Run) -> str:
    status = run.status if run.status.isalpha() and len(run.status) < 20 else shown(run.status)
    rules = {finding.rule for finding in run.findings if finding.severity == "error"}
    if rules and run.status not in ("damaged", "unfinished"):
        return f"{status}, {'damaged' if 'damaged-record' in rules else 'breaks a rule'}"
    return status


def findings_lines(result: ResultSet, checking: bool) -> Iterator[str]:
    """Merge the findings that several files share into one line. `check` still lists each error separately."""
    places = defaultdict(list)
    for index, finding in enumerate(result.findings):
        alone = index if checking and finding.severity == "error" else None
        places[finding.severity, sentence(finding), alone].append(place(finding, result))
    for (severity, words, _), where in places.items():
        yield ": ".join(filter(None, (severity, listed(where, _MAX_LOCATIONS), words)))
