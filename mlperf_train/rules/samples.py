"""Convert logged positions to samples, and match the different names of one benchmark."""

from typing import NamedTuple

from mlperf_train.mllog.records import Log, is_number
from mlperf_train.rules.convergence import position_field
from mlperf_train.rules.facts import facts_of, tier_of
from mlperf_train.rules.goals import is_users
from mlperf_train.rules.rulesets import Ruleset

# Samples per epoch are fixed here, since several benchmarks log batches or steps as `train_samples`.
_EPOCH_SAMPLES = {"resnet": 1_281_167, "retinanet": 1_170_301, "ssd": 117_266, "maskrcnn": 117_266, "rgat": 94_605_581}
_EPOCH_SAMPLES |= {"unet3d": 168, "dlrm": 4_195_197_692, "dlrm_dcnv2": 4_195_197_692}
_EPOCHS_AS_LOGGED = ("rnnt", "cosmoflow", "deepcam", "oc20")
_GPT3_TOKENS = 2048
_UNET3D_MAX_EPOCHS = 10_000  # Some logs count samples from before the rules asked for that.


class Positions(NamedTuple):
    """The metadata field in which a log's evaluations record progress, and how it converts to samples."""

    field: str
    samples_each: float | None = 1  # Samples per unit of the field. None if that is unknown.
    origin: float = 0  # The value of the field before any training.
    least: float = 0  # Below this, the field counts something else.

    def samples(self, position: object) -> float | None:
        if self.samples_each and is_number(position) and position >= max(self.origin, self.least):
            return (position - self.origin) * self.samples_each
        return None


def positions_of(log: Log, benchmark: str, ruleset: Ruleset | None) -> Positions:
    """Return how this log counts its progress. `ruleset` is None for an unofficial run, which counts samples."""
    field = position_field(ruleset, benchmark) if ruleset else "samples_count"
    batch = log.value("global_batch_size")
    if not ruleset or field == "samples_count":
        return Positions(field)
    if benchmark == "bert":
        return Positions(field, least=batch if is_number(batch) else 0)
    if benchmark == "gpt3":
        return Positions(field, 1 / _GPT3_TOKENS)
    if benchmark == "unet3d" and (ruleset.round >= (4, 0) or _first_position(log, field) > _UNET3D_MAX_EPOCHS):
        return Positions(field)
    if field == "step_num" or benchmark in _EPOCHS_AS_LOGGED:
        size = batch if field == "step_num" else log.value("train_samples")
        return Positions(field, size if is_number(size) and size > 0 else None)
    return Positions(field, _EPOCH_SAMPLES.get(current_name(benchmark, ruleset.version)), origin=benchmark == "dlrm")


def _first_position(log: Log, field: str) -> float:
    position = record.metadata.get(field) if (record := log.first("eval_accuracy")) else None
    return position if is_number(position) else 0


def current_name(benchmark: str, version: str | None) -> str:
    """Return the benchmark's latest name. `ssd` has been RetinaNet since round 2.0, and was another model before."""
    if benchmark == "ssd" and not (version or "").startswith(("0.", "1.")):
        return "retinanet"
    return "rgat" if benchmark == "gnn" else benchmark


def same_benchmark(first: str, second: str) -> bool:
    """Compare two current names. A mini or custom run matches every official model of its family."""
    if is_users(first) or is_users(second) or "official" == tier_of(first) == tier_of(second):
        return first == second
    families = [facts.family if (facts := facts_of(name)) else name for name in (first, second)]
    return families[0] == families[1]
