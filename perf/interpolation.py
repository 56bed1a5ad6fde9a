"""Judge each published entry as `accept` would if its size, or only the entry itself, were missing from the table."""

from collections import defaultdict
from statistics import median, quantiles

from mlperf_train.score.accept.verdict import INTERPOLATED_TOLERANCE, TOLERANCE, Criteria, judge_rate
from mlperf_train.score.published.table import all_entries, read_table


def left_out_ratios() -> dict[str, list[float]]:
    """Return each entry's rate over the expected one, by how that was found."""
    systems, ratios = defaultdict(list), defaultdict(list)
    for entry in all_entries(read_table()):
        if entry.division == "closed":
            systems[entry.current_name, entry.accelerator].append(entry)
    for entries in systems.values():
        for entry in entries:
            alike = [
                e for e in entries if e is not entry and (e.accelerators, e.round) == (entry.accelerators, entry.round)
            ]
            if ratio := judge_rate(entry, Criteria(alike)).ratio:
                ratios["same size and round"].append(ratio)
            verdict = judge_rate(entry, Criteria([e for e in entries if e.accelerators != entry.accelerators]))
            if verdict.ratio and (sizes := verdict.interpolated_between):
                ratios["interpolated"].append(verdict.ratio)
                ratios["  sizes over 16 x apart" if sizes[1] > 16 * sizes[0] else "  sizes up to 16 x apart"].append(
                    verdict.ratio
                )
    return ratios


def main() -> None:
    tolerances = (TOLERANCE, INTERPOLATED_TOLERANCE, 0.15)
    print(
        f"{'':<26}entries  median error  10th to 90th percentile", *(f"  fail at {each:<4.0%}" for each in tolerances)
    )
    for name, ratios in left_out_ratios().items():
        deciles, error = quantiles(ratios, n=10), median(abs(ratio - 1) for ratio in ratios)
        failing = (f"{sum(ratio < 1 - each for ratio in ratios) / len(ratios):>14.1%}" for each in tolerances)
        print(f"{name:<26}{len(ratios):>7}{error:>14.1%}{deciles[0]:>17.2f} to {deciles[-1]:.2f}", *failing)


if __name__ == "__main__":
    main()
