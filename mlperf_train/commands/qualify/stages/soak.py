"""Keep every device under load, and watch for drift, throttling and errors."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mlperf_train.backends.health import Health
from mlperf_train.commands.qualify.cluster import Failure, Subject, Task
from mlperf_train.commands.qualify.devices import DEADLINE, Texts, open_device
from mlperf_train.commands.qualify.inspection import Inspection
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.readings import Reading, Readings, lower_of, peer_limits, reading, sample_rates
from mlperf_train.commands.qualify.stages.compute import plain_matmul
from mlperf_train.commands.qualify.stages.correctness import exact_check
from mlperf_train.commands.qualify.suspects import Faults, answered, examine, shortfalls
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.score.qualification.result import Figure, Threshold

_RATE = "sustained matmul"
_WINDOWS, _LONGEST_WINDOW = 20, 5.0
_THROTTLED_SHARE = 0.1
_REPEAT_SECONDS = 120
THRESHOLDS = [
    Threshold(
        "soak",
        f"the device threshold between its first and last quarter, throttling for {_THROTTLED_SHARE:.0%} of the time, "
        "or any error",
        "A sound device holds its rate. Its power limit does not count as throttling.",
    )
]


def measure(placement: Placement, texts: Texts, seconds: float) -> Message:
    backend = open_device(placement, texts)
    (call, work), check = plain_matmul(backend, backend.compute_dtype), exact_check(backend)

    def health() -> Health:
        with suppress(InputError):
            return backend.health()
        return Health()

    states, rates, wrong_sums, end = [health()], list[float](), 0, time.monotonic() + seconds
    while len(rates) < 4 or time.monotonic() < end:
        samples = sample_rates(call, backend.synchronize, work, min(_LONGEST_WINDOW, seconds / _WINDOWS))
        rates.append(reading("device", "", samples).middle)
        wrong_sums += check()
        states.append(health())
    errors = {name: count - states[0].errors.get(name, 0) for name, count in states[-1].errors.items()}
    quarter = len(rates) // 4
    first, last = (reading("device", "TFLOP/s", part) for part in (rates[:quarter], rates[-quarter:]))
    return {
        "readings": {_RATE: reading("device", "TFLOP/s", rates)},
        "quarters": [first, last],
        "errors": errors | {"wrong sums in an exact matmul": wrong_sums},
        "throttled": sum(bool(each.throttled) for each in states[1:]) / len(rates),
        "causes": sorted({cause for each in states for cause in each.throttled}),
        "celsius": max(each.celsius or 0 for each in states),
    }


def run(inspection: Inspection) -> None:
    seconds = 60 * (inspection.request.minutes or 0)
    task, repeat = (
        inspection.task("soak", length + DEADLINE, seconds=length)
        for length in (seconds, min(seconds, _REPEAT_SECONDS))
    )
    outcomes = inspection.measure(task, inspection.each_device())
    for subject, outcome in outcomes.items():  # A short repeat could not clear these.
        if isinstance(outcome, Failure):
            inspection.find("error", subject, f"it failed under load: {outcome.message}", "a result", "none")
    for subject, answer in answered(outcomes).items():
        first, last = (Reading(*fields) for fields in answer["quarters"])
        for name, count in answer["errors"].items():
            if count > 0:
                inspection.find("error", subject, f"it had {count} {name} under load", 0, count)
        if share := answer["throttled"]:
            message = f"it was throttled for {share:.0%} of the time, by {' and '.join(answer['causes'])}"
            inspection.find("error" if share >= _THROTTLED_SHARE else "warning", subject, message, 0, share)
        place = inspection.place(subject)
        kept = round(100 * last.middle / first.middle, 1)
        inspection.result.figures.append(Figure("soak", "last quarter's rate, of the first's", "%", kept, *place))
        if answer["celsius"]:
            inspection.result.figures.append(
                Figure("soak", "highest temperature", "C", answer["celsius"], *place, False)
            )
    if not inspection.on_cpu and (unread := sum(not each["celsius"] for each in answered(outcomes).values())):
        message = f"{unread} device(s) gave no temperature, so throttling and memory errors may have gone unseen"
        inspection.find("warning", None, f"{message}. They are read through nvidia-ml-py or habana-pyhlml.")
    _judge_rates(inspection, repeat, answered(outcomes))


def _judge_rates(inspection: Inspection, repeat: Task, answers: Mapping[Subject, Message]) -> None:
    """The repeats follow at once, while a device that has slowed down is still hot."""

    def quarter(answer: Message, index: int) -> Readings:
        return {_RATE: Reading(*answer["quarters"][index])}

    usual = peer_limits((quarter(answer, 0) for answer in answers.values()), inspection.on_cpu)
    start = {name: limit._replace(source="the first quarter") for name, limit in usual.items()}

    def drift(answer: Message, beside: Sequence[Message]) -> Faults:
        limits = lower_of(start, peer_limits((quarter(peer, -1) for peer in beside), inspection.on_cpu))
        faults = shortfalls(quarter(answer, -1), limits)
        return {name: each._replace(text=f"in the last quarter, {each.text}") for name, each in faults.items()}

    latest = examine(inspection, repeat, answers, also=drift)
    for subject, answer in answers.items():
        if (faults := drift(answer, [])) and not drift(latest[subject], []):
            text, expected, measured = faults[_RATE]
            inspection.find("warning", subject, f"{text}. A repeat passed.", expected, measured)
