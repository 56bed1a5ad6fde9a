"""The learning rate and the evaluation cadence. They depend on the settings and the global batch, not on the data."""

import math
from dataclasses import dataclass

from mlperf_train.benchmarks.llama31.settings import Llama31Settings
from mlperf_train.errors import InputError
from mlperf_train.rules.rounds import chosen_round

_HORIZON = 1_200_000
_BATCH_405B = 1152  # The rules state 405B's schedule for this global batch, and scale it for others.
_RATE_405B = 8e-5


@dataclass(frozen=True)
class Schedule:
    base_rate: float
    end_rate: float
    warmup_steps: int
    horizon: int  # The step at which the cosine reaches `end_rate`. Runs reach their target long before.
    last_step: int
    interval: int  # Steps between evaluations.
    skipped: int  # Evaluations skipped at the start.

    def rate(self, step: int) -> float:
        """Return the learning rate at `step`, which counts from 0."""
        if step <= self.warmup_steps:
            return self.base_rate * (step + 1) / (self.warmup_steps + 1)
        progress = min(1, (step - self.warmup_steps) / (self.horizon - self.warmup_steps))
        return self.end_rate + (self.base_rate - self.end_rate) * 0.5 * (1 + math.cos(math.pi * progress))

    @property
    def first_evaluation(self) -> int:
        return (self.skipped + 1) * self.interval


def rules_schedule(settings: Llama31Settings, global_batch: int) -> Schedule:
    """Return the rules' schedule. 8B may choose its rate and warm-up, which default to its RCP at a batch of 16."""
    if settings.model_size == "8b":
        rate = settings.lr or 4e-4
        warmup = 16 if settings.warmup_steps is None else settings.warmup_steps
        return Schedule(rate, rate / 10, warmup, _HORIZON, _HORIZON, math.ceil(12_288 / global_batch), skipped=0)
    horizon = _horizon(settings, _HORIZON, global_batch)
    is_first_round = chosen_round(settings.facts, settings.mlperf_ruleset) == "5.0.0"
    return Schedule(
        base_rate=global_batch * _RATE_405B / _BATCH_405B,  # A rounded value would fail MLCommons' checker.
        end_rate=8e-7,
        warmup_steps=math.ceil(8000 * _BATCH_405B / global_batch),
        horizon=horizon,
        last_step=horizon,
        interval=math.ceil((46_080 if is_first_round else 18_432) / global_batch),
        skipped=0 if is_first_round else 26 * global_batch // 10_000 + 12,
    )


def schedule_of(settings: Llama31Settings, global_batch: int) -> Schedule:
    rules = rules_schedule(settings, global_batch)
    horizon = _horizon(settings, settings.opt_lr_decay_steps or _HORIZON, global_batch)
    schedule = Schedule(
        base_rate=settings.lr or rules.base_rate,
        end_rate=rules.end_rate if settings.min_lr is None else settings.min_lr,
        warmup_steps=rules.warmup_steps if settings.warmup_steps is None else settings.warmup_steps,
        horizon=horizon,
        last_step=settings.max_steps or horizon,
        interval=settings.val_check_interval or rules.interval,
        skipped=rules.skipped if settings.skip_evals is None else settings.skip_evals,
    )
    if (warmup := schedule.warmup_steps) >= horizon:
        raise InputError(f"WARMUP_STEPS={warmup} must be less than the {horizon} steps of OPT_LR_DECAY_STEPS")
    return schedule


def cadence_of(settings: Llama31Settings, global_batch: int) -> str:
    """Describe the evaluation cadence. Any cadence other than the rules' makes a run custom."""
    used, rules = schedule_of(settings, global_batch), rules_schedule(settings, global_batch)
    if (used.interval, used.skipped) == (rules.interval, rules.skipped):
        return "the rules'"
    return f"every {used.interval} steps, skipping {used.skipped}"


def closed_division_breaches(settings: Llama31Settings, global_batch: int) -> list[str]:
    used, rules = schedule_of(settings, global_batch), rules_schedule(settings, global_batch)
    fixed = {
        "WARMUP_STEPS": (used.warmup_steps, rules.warmup_steps),
        "OPT_LR_DECAY_STEPS": (settings.opt_lr_decay_steps or _HORIZON, _HORIZON),
    }
    if settings.model_size == "8b":
        fixed["MAX_STEPS"] = (used.last_step, rules.last_step)
    breaches = [f"{name}: {found} (closed: {wanted})" for name, (found, wanted) in fixed.items() if found != wanted]
    if not math.isclose(used.end_rate, rules.end_rate):
        breaches.append(f"MIN_LR: {used.end_rate} (closed: {rules.end_rate:g})")
    if settings.model_size == "405b" and not _checker_accepts(used.base_rate, global_batch):
        unreachable = f"MLCommons' checker accepts no rate at a global batch of {global_batch}"
        wanted = rules.base_rate if _checker_accepts(rules.base_rate, global_batch) else unreachable
        breaches.append(f"LR: {used.base_rate} (closed: {wanted})")
    return breaches


def _horizon(settings: Llama31Settings, steps: int, global_batch: int) -> int:
    """Convert OPT_LR_DECAY_STEPS to steps. As in NVIDIA's configs, 405B's value assumes a global batch of 1152."""
    return math.ceil(steps * _BATCH_405B / global_batch) if settings.model_size == "405b" else steps


def _checker_accepts(rate: float, global_batch: int) -> bool:
    """Repeat the checker's exact float comparison. At about one batch size in eleven, no rate passes it."""
    return rate * _BATCH_405B == global_batch * _RATE_405B
