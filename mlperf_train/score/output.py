"""Result sets as text and as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from mlperf_train.errors import printable
from mlperf_train.score.sets import ResultSet


def as_json(sets: Sequence[ResultSet]) -> str:
    return json.dumps({"sets": [_fields(result) for result in sets]}, indent=2)


def as_text(sets: Sequence[ResultSet]) -> str:
    return "\n\n".join("\n".join(printable(line.replace("\n", " ")) for line in _lines(result)) for result in sets)


def _fields(result: ResultSet) -> dict[str, object]:
    return {
        "path": str(result.path),
        "benchmark": result.benchmark,
        "tier": result.tier,
        "ruleset": result.ruleset,
        "valid": result.valid,
        "minutes": result.minutes,
        "minutes_unscaled": result.minutes_unscaled,
        "scaling_factor": result.scaling_factor,
        "estimate_minutes": result.estimate_minutes,
        "runs": [
            {"file": str(run.log.path), "minutes": run.minutes, "converged": run.converged, "compliant": run.compliant}
            for run in result.runs
        ],
        "findings": [asdict(finding) for finding in result.findings],
    }


def _lines(result: ResultSet) -> Iterator[str]:
    yield f"{result.benchmark} in {result.path}"
    width = max(len(run.log.path.name) for run in result.runs)
    for run in result.runs:
        time = f"{run.minutes:.3f} min" if run.minutes else "no time"
        yield f"  {run.log.path.name:<{width}}  {time:>12}  {run.status}{'' if run.compliant else ', breaks a rule'}"
    for finding in result.findings:
        place = [Path(finding.file).name if finding.file else None, finding.line]
        where = ":".join(str(part) for part in place if part)
        yield f"  {finding.severity}: {where + ': ' if where else ''}{finding.message}"
    if result.minutes is not None:
        scaled = f" = {result.minutes_unscaled:.3f} x {result.scaling_factor:.4f}" if result.scaling_factor != 1 else ""
        yield f"  time to train: {result.minutes:.3f} min{scaled} (olympic score)"
    elif result.estimate_minutes is not None:
        yield f"  no valid score; estimate: {result.estimate_minutes:.3f} min"
    else:
        yield "  no valid score"
    if result.tier != "official":
        yield f"  {result.tier} tier: not comparable with MLPerf results"
