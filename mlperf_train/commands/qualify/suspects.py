"""Judge measurements, and measure each suspect again before it is blamed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlperf_train.commands.qualify.cluster import Failure, Outcome, Subject, Task
from mlperf_train.commands.qualify.inspection import Inspection
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.readings import (
    CONTROLS,
    REPEATS,
    Limits,
    Readings,
    lower_of,
    peer_limits,
    readings_of,
)

FAILED = "failed"


class Fault(NamedTuple):
    text: str  # It follows the subject's name.
    expected: float | str | None
    measured: float | str | None


Faults = dict[str, Fault]  # A repeat must show a fault with the same key.
Judge = Callable[[Message, Sequence[Message]], Faults]  # It takes an answer, and those of healthy peers beside it.


def answered(outcomes: Mapping[Subject, Outcome]) -> dict[Subject, Message]:
    return {subject: outcome for subject, outcome in outcomes.items() if not isinstance(outcome, Failure)}


def failure_faults(failure: Failure) -> Faults:
    return {FAILED: Fault(f"the measurement failed: {failure.message}", "a result", "none")}


def shortfalls(readings: Readings, *references: Limits) -> Faults:
    """Return a fault for each reading that a reference rejects, in the words of the first one that does."""
    faults: Faults = {}
    for limits in references:
        for name, each in readings.items():
            if (limit := limits.get(name)) and limit.rejects(each):
                found, usual, least = map(each.shown, (each.middle, limit.usual, limit.least))
                text = f"{name} is {found:g} {each.unit}, against {usual:g} from {limit.source}; the limit is {least:g}"
                faults.setdefault(name, Fault(text, usual, found))
    return faults


def persisting(earlier: Faults, later: Faults) -> Faults:
    """A very slow subject may miss its deadline in one measurement, and finish in another."""
    if FAILED in earlier or (FAILED in later and earlier):
        return later if FAILED in earlier else earlier
    return {key: fault for key, fault in later.items() if key in earlier}


def examine(
    inspection: Inspection,
    task: Task,
    outcomes: Mapping[Subject, Outcome],
    sheet: Limits | None = None,
    also: Judge = lambda *_: {},
) -> dict[Subject, Message]:
    """Hold the readings against their peers, the baseline and the data sheet, and record them as figures."""
    first = [readings_of(answer) for answer in answered(outcomes).values()]
    usual, baseline = peer_limits(first, inspection.on_cpu), inspection.baseline_limits(first)

    def judge(answer: Message, beside: Sequence[Message]) -> Faults:
        # If the healthy peers have slowed down too, the cause is not in the suspect.
        peers = lower_of(usual, peer_limits(map(readings_of, beside), inspection.on_cpu))
        faults = shortfalls(readings_of(answer), peers if len(first) > 1 else {}, baseline, sheet or {})
        return also(answer, beside) | faults

    answers = confirm(inspection, task, outcomes, judge)
    for subject, answer in answers.items():
        inspection.record(subject, readings_of(answer))
    return answers


def confirm(
    inspection: Inspection, task: Task, outcomes: Mapping[Subject, Outcome], judge: Judge
) -> dict[Subject, Message]:
    """Report the faults that recur in every repeat. Return the latest answer of each suspect, and the others' first."""

    def faults_of(outcome: Outcome, beside: Sequence[Message]) -> Faults:
        return failure_faults(outcome) if isinstance(outcome, Failure) else judge(outcome, beside)

    answers, blamed = answered(outcomes), dict[Subject, Faults]()
    suspects = {subject: faults for subject, outcome in outcomes.items() if (faults := faults_of(outcome, []))}
    healthy = [subject for subject in outcomes if subject not in suspects]
    for _ in range(REPEATS):
        if not suspects:
            break
        inspection.progress(f"measure {len(suspects)} suspect(s) again")
        # A suspect's neighbours in its node work too, since they share its power and cooling.
        groups, usable = {subject.nodes for subject in suspects}, set(inspection.nodes())
        controls = dict.fromkeys(each.nodes for each in healthy if each.nodes not in groups and usable >= {*each.nodes})
        groups.update(list(controls)[:CONTROLS])
        again = inspection.measure(task, [subject for subject in outcomes if subject.nodes in groups])
        beside = [answer for subject, answer in answered(again).items() if subject not in suspects]
        answers |= {subject: answer for subject, answer in answered(again).items() if subject in suspects}
        earlier, suspects = suspects, {}
        for subject in (subject for subject in earlier if subject in again):
            later = faults_of(again[subject], beside)
            if FAILED in earlier[subject] and FAILED in later:  # A third deadline would take too long.
                blamed[subject] = later
            elif faults := persisting(earlier[subject], later):
                suspects[subject] = faults
            elif FAILED in earlier[subject]:
                inspection.find("warning", subject, f"{earlier[subject][FAILED].text}. A repeat passed.")
    _blame(inspection, blamed | suspects, len(outcomes))
    return answers


def _blame(inspection: Inspection, blamed: Mapping[Subject, Faults], subjects: int) -> None:
    """A fault that every subject has is the cluster's, and excluding nodes would not mend it."""
    counts = Counter(key for faults in blamed.values() for key in faults)
    everywhere = {key for key, count in counts.items() if count == subjects > 1}
    for key in sorted(everywhere):
        subject, (text, expected, measured) = next((subject, faults[key]) for subject, faults in blamed.items())
        inspection.find("error", None, f"all {subjects} fail alike, such as {subject}: {text}", expected, measured)
    for subject, faults in blamed.items():
        for key in (key for key in faults if key not in everywhere):
            text, expected, measured = faults[key]
            inspection.find("error", subject, text, expected, measured)
            if key == FAILED and len(subject.nodes) == 1 and inspection.stage != "storage":
                inspection.unusable.update(subject.nodes)
