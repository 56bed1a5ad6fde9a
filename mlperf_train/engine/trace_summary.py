"""Tell from the events of a profiler trace where the time of its steps went.

Each instant goes to one operator, or to none, so that the kinds of work add up to the whole step. On a device,
computation hides any collective or copy that overlaps it. On a CPU, the innermost operator of the training thread does.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

STEP, INPUT_WAIT = "step", "input wait"  # These are the names of our own annotations.
_IDLE, _OTHER, _COLLECTIVES, _COPIES = "idle", "other", "collectives", "copies"
_ON_DEVICE, _ON_HOST = ("kernel", "gpu_memcpy", "gpu_memset"), ("cpu_op", "user_annotation")
_OPERATORS_LISTED, _NAME_WIDTH = 8, 72

# The first match decides. These are names of torch's operators, then of kernels, since a CUDA graph has no operators.
_KINDS = {
    None: r"^autograd::|^triton_(poi|red|per)_",  # They wrap other work, or are named after their neighbours.
    INPUT_WAIT: rf"^{INPUT_WAIT}$",
    "optimizer": r"^Optimizer\.|multi_tensor_apply",
    _COLLECTIVES: r"^_?c10d|^gloo:|^record_param_comms|^_A?wait|^[nh]ccl",
    "attention": r"attention|attn|::attend|flash|fmha|sdpa|^_(forward|query_gradient|key_value_gradient)$",
    "convolution": r"conv(olution|olve|\dd|_)|fprop|dgrad|wgrad|cudnn::cnn|"
    r"s\d*cudnn|winograd|implicit_gemm|n[chw]{3}ton[chw]{3}",
    "matmul": r"^aten::(\w*mm(_v2)?|matmul|linear|einsum|(add)?mv)_?$|::_linear|(?<!fb)gem[mv]|nvjet|^triton_tem_",
    "normalization": r"(batch|layer|rms|group)_?norm|::bn_[fb]w",
    _COPIES: r"^mem(cpy|set)",
}


@dataclass(frozen=True)
class Operator:
    name: str
    kind: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The seconds are means for one step, under the profiler."""

    measured_on: str  # It is "device", or "cpu" if the trace has no work of a device.
    steps: int
    step_seconds: float
    kinds: dict[str, float]
    operators: list[Operator]


class _Span(NamedTuple):
    priority: int  # The lowest number gets the time.
    start: float  # In microseconds.
    end: float
    kind: str
    name: str | None  # None if it is not an operator.


_Event = Mapping[str, Any]


def summarise(events: Sequence[_Event]) -> Profile:
    events = [event for event in events if event.get("ph") == "X"]
    host = [event for event in events if event.get("cat") in _ON_HOST]
    kernels = [event for event in events if str(event.get("cat")).lower() in _ON_DEVICE]
    steps = [event for event in host if event["name"] == STEP]
    nested = list(_nested(host))
    spans = _device_spans(kernels, nested) if kernels else _host_spans(nested, steps[0]["tid"])
    start, end = min(step["ts"] for step in steps), max(map(_end, [*steps, *kernels]))

    kinds: dict[str, float] = defaultdict(float)
    operators: dict[tuple[str, str], float] = defaultdict(float)
    for span, microseconds in _timeline([*spans, _Span(3, start, end, _IDLE, None)], start, end):
        kinds[span.kind] += (seconds := microseconds / 1e6 / len(steps))
        if span.name:
            operators[span.name, span.kind] += seconds
    longest = heapq.nlargest(_OPERATORS_LISTED, operators, key=operators.__getitem__)
    return Profile(
        measured_on="device" if kernels else "cpu",
        steps=len(steps),
        step_seconds=(end - start) / 1e6 / len(steps),
        kinds=dict(sorted(kinds.items(), key=lambda item: -item[1])),
        operators=[Operator(*key, operators[key]) for key in longest],
    )


def profile_rows(profile: Profile) -> Iterator[tuple[str, str]]:
    """Yield labels and texts, as in the report of `bench`."""

    def share(seconds: float) -> str:
        return f"{seconds / profile.step_seconds:6.1%} {seconds * 1000:10,.2f} ms"

    on_cpu = profile.measured_on == "cpu"
    whole = f"{profile.step_seconds * 1000:,.2f} ms a step over {profile.steps} profiled step(s)"
    yield "profile", f"{whole}, by {'CPU' if on_cpu else 'device'} time on rank 0"
    remarks = {_IDLE: " (outside operators, as in Python)"} if on_cpu else {}
    remarks |= {_COLLECTIVES: " (the part that no computation hides)"}
    for kind, seconds in profile.kinds.items():
        yield "", f"{share(seconds)}  {kind}{remarks.get(kind, '')}"
    for number, operator in enumerate(profile.operators):
        yield (
            "" if number else "operators",
            f"{share(operator.seconds)}  {operator.name[:_NAME_WIDTH]} ({operator.kind})",
        )


def _end(event: _Event) -> float:
    return event["ts"] + event["dur"]


@cache
def _kind_by_name(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE)), None)


def _kind(name: str, caller: str | None) -> str | None:
    """Work belongs to what called it, as a matmul does to attention. A collective is one wherever it is called."""
    own = _kind_by_name(name)
    return own if own == _COLLECTIVES else caller or own


_Nested = tuple[_Event, int, str | None]  # An event of the host, its depth in its thread's calls, and its kind.


def _nested(host: Sequence[_Event]) -> Iterator[_Nested]:
    stacks: dict[object, list[tuple[float, str | None]]] = defaultdict(list)
    for event in sorted(host, key=lambda event: (event["ts"], -event["dur"])):
        callers = stacks[event["tid"]]
        while callers and callers[-1][0] < event["ts"] + event["dur"] / 2:  # The ends themselves are rounded.
            callers.pop()
        callers.append((_end(event), kind := _kind(event["name"], callers[-1][1] if callers else None)))
        yield event, len(callers), kind


def _host_spans(nested: Sequence[_Nested], thread: object) -> Iterator[_Span]:
    for event, depth, kind in nested:
        name = event["name"] if event["cat"] == "cpu_op" else None
        if event["name"].startswith("gloo:"):  # It lasts until the collective ends, on whichever thread.
            yield _Span(1, event["ts"], _end(event), _COLLECTIVES, event["name"])
        elif event["tid"] == thread and (name or kind):
            yield _Span(-depth, event["ts"], _end(event), kind or _OTHER, name)


def _device_spans(kernels: Sequence[_Event], nested: Sequence[_Nested]) -> Iterator[_Span]:
    """A kernel has the "External id" of the innermost operator or annotation that launched it."""
    launchers = {}
    for event, _, kind in nested:
        if number := event.get("args", {}).get("External id"):
            launchers[number] = event["name"] if event["cat"] == "cpu_op" else None, kind
        if event["name"] == INPUT_WAIT:
            yield _Span(2, event["ts"], _end(event), INPUT_WAIT, None)
    for kernel in kernels:
        operator, caller = launchers.get(kernel.get("args", {}).get("External id"), (None, None))
        kind = _kind(kernel["name"], caller) or _OTHER
        name = kernel["name"] if kind == _COLLECTIVES else operator or kernel["name"]
        yield _Span(int(kind in (_COLLECTIVES, _COPIES, INPUT_WAIT)), kernel["ts"], _end(kernel), kind, name)


def _timeline(spans: Sequence[_Span], start: float, end: float) -> Iterator[tuple[_Span, float]]:
    """Cut the time wherever a span starts or ends, and yield each piece's length with the span that gets it."""
    waiting = sorted(spans, key=lambda span: -span.start)
    running: list[tuple[int, int, _Span]] = []
    for cut, next_cut in pairwise(sorted({time for span in spans for time in span[1:3] if start <= time <= end})):
        while waiting and waiting[-1].start <= cut:
            heapq.heappush(running, (waiting[-1].priority, len(waiting), waiting.pop()))
        while running[0][2].end <= cut:
            heapq.heappop(running)
        yield running[0][2], next_cut - cut
