"""Format the ranking of a sweep."""

from collections.abc import Iterator

from mlperf_train.commands.sweep.grid import label
from mlperf_train.commands.sweep.ranking import Ranking, Standing
from mlperf_train.commands.sweep.slurm import Submitted
from mlperf_train.rules.findings import listed
from mlperf_train.score.compare.speedup import CONFIDENCE
from mlperf_train.score.text import figure, table

_TIES_LISTED = 6


def as_text(ranking: Ranking) -> str:
    by_time = ranking.ranked_by == "minutes"
    names = list(ranking.points[0].values)
    head = ["rank", *names, "minutes" if by_time else "samples/s", f"{CONFIDENCE:.0%} interval", "succeeded", ""]
    rows = [head, *(_row(point, names, ranking.ranked_by) for point in ranking.points)]
    title = f"{ranking.benchmark} in {ranking.folder}, by {'time to train' if by_time else 'throughput'}"
    return "\n".join([title, *table(rows), "", *_conclusions(ranking)])


def submission_text(submitted: Submitted) -> str:
    jobs = [f"job {each.job}: {len(each.points)} point(s), each on {each.nodes} node(s)" for each in submitted.arrays]
    later = f"The output goes to {submitted.folder}. To rank the points, replace --slurm with --no-train."
    return "\n".join([*jobs, later])


def _row(point: Standing, names: list[str], ranked_by: str) -> list[str]:
    remarks = [
        "not closed" if point.forbidden else None,
        f"ties with {_ranks(point.tied_with)}" if point.tied_with else None,
        point.remark,
        f"{point.resumed} resumed, and the lost time is left out" if point.resumed else None,
        f"{point.runs - point.finished} run(s) to do" if point.finished < point.runs else None,
    ]
    return [
        str(point.rank or "-"),
        *(point.values[name] for name in names),
        figure(getattr(point, ranked_by)) + "*" * bool(point.rank and not point.valid),
        " to ".join(map(figure, point.interval)) if point.interval else "-",
        f"{point.succeeded} of {point.finished}",
        "; ".join(filter(None, remarks)),
    ]


def _conclusions(ranking: Ranking) -> Iterator[str]:
    if any(not point.valid for point in ranking.ranked):
        yield "* An estimate: too few runs succeeded for a score."
    for point in ranking.points:
        if point.forbidden:
            yield f"The closed division forbids {label(point.values)}: {'; '.join(point.forbidden).rstrip('.')}."
    if all(point.forbidden is None for point in ranking.points):
        yield "These are not MLPerf results, so no division's rules apply."
    if not ranking.ranked:
        yield "No point has a time, so there is no best."
        return
    best = ranking.ranked[0]
    yield f"The best is {label(best.values)}, and its config is {ranking.best_config}"
    if best.tied_with:
        single = any(point.interval is None for point in ranking.ranked if point.rank in (1, *best.tied_with))
        why = "one run gives no interval" if single else "the runs vary too much for their number"
        yield f"It cannot be told apart from rank {_ranks(best.tied_with)}, because {why}. A higher --runs adds runs."
    if ranking.best_closed_config:
        allowed = next(point for point in ranking.ranked if not point.forbidden)
        yield f"The best in the closed division is {label(allowed.values)}, in {ranking.best_closed_config}"


def _ranks(ranks: list[int]) -> str:
    return listed(list(map(str, ranks)), _TIES_LISTED)
