"""Filter a log for a submission: keep numbers, and the keys, fields and words that MLCommons or this package define.

This is an allow list and does not search for secrets. Anything unknown is left out, whatever it contains.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from mlperf_logging.mllog import constants

from mlperf_train.host.source import DIGEST_KEY
from mlperf_train.mllog.records import Log, Record
from mlperf_train.rules.facts import FACTS
from mlperf_train.rules.rule_files import vocabulary

WITHHELD = "withheld"

_OUR_KEYS = {"ruleset", "quality_target", "planned_steps", "software", "devices", "host", "low_precision_provider"}
_OUR_KEYS |= {"model", "starting_weights", "schedule", "settings", "data_fingerprint", "data_loader"}
_OUR_KEYS |= {"samples_in_a_row", "host_fallbacks", "device_energy", "matmul_switch", "verified_files", DIGEST_KEY}
_OUR_KEYS |= {"scoring", "checkpoint_saved", "enlarged_batches", "quality_targets"}
_REFERENCE_KEYS = {"tracked_stats", "train_loss", "throughput", "d_batch_size", "local_batch_size", "target_accuracy"}
_REFERENCE_KEYS |= {"number_of_nodes", "accelerators_per_node", "opt_epsilon", "eval_error", "eval_result"}
_METADATA = {"lineno", "status", "epoch_num", "first_epoch_num", "epoch_count", "samples_count", "step_num", "step"}
_METADATA |= {"tensor", "metric", "method", "iteration", "timestamp", "instance", "node", "verified", "listing", "unit"}
_METADATA |= {"hyperparameter", "pause_seconds", "write_seconds"}
_WORDS = {"", "true", "false", "abort", "fail", "failed", "random", "host", "device", "j", "drop_caches"}
_WORDS |= {"posix_fadvise", "auto", "pow2", "sgd_with_momentum", "nag", "bf16"}
_WORDS |= {"none", "optimizer", "fsdp", "zero1", "zero2", "zero3"}
_WORDS |= {"c", "numpy", "fp16", "fp8"}
_WORDS |= {"throughput", "train_loss", "loss", "gradient_norm", "data_wait", "data_wait_rank", "train_step_time"}
_WORDS |= {facts.log_name(tier) for facts in FACTS.values() for tier in ("mini", "custom")}
_WORDS |= {facts.metric.lower() for facts in FACTS.values()}
_RULE_KEYS, _RULE_WORDS = vocabulary()
_CONSTANTS = {value for name, value in vars(constants).items() if name.isupper() and isinstance(value, str) and value}
_KEYS = _RULE_KEYS | _CONSTANTS | _OUR_KEYS | _REFERENCE_KEYS
_WORDS |= {word.lower() for word in _RULE_WORDS | _CONSTANTS}

NUMBER = re.compile(r"-?\d{1,20}(\.\d{1,20})?(e[-+]?\d{1,3})?", re.ASCII | re.IGNORECASE)
NAME = re.compile(r"[\w .,+()&/-]{0,100}|[\w .,()-]{1,90} @ [\d.]+GHz")  # Admits no URL, assignment or command.
ALLOCATOR_OPTIONS = re.compile(r"([a-z_]{1,40}:(True|False|[\d.]{1,10}|native|cudaMallocAsync)(,|$)){1,10}", re.ASCII)
COUNTS = re.compile(r"[0-9]{1,9}([, ]{1,3}[0-9]{1,9}){0,9}")
DIGEST = re.compile("[0-9a-f]{16}")
_SHORT_TEXT = re.compile(r"(?![/~])(?!.*:/)[\w .,:;+()/'*-]{0,200}", re.ASCII)  # Admits no URL or absolute path.
_FIELD = re.compile(r"[A-Za-z][\w -]{0,39}", re.ASCII)
# The only free text that is kept is the submission's names, and the versions and digests that we log.
_TEXTS = dict.fromkeys(("submission_org", "submission_platform"), NAME) | {"ruleset": re.compile(r"\d+\.\d+\.\d+")}
_TEXTS |= dict.fromkeys(("data_fingerprint", "starting_weights", DIGEST_KEY), DIGEST)
_TEXTS["low_precision_provider"] = re.compile(r"(torch|(Intel )?Transformer Engine( \d[\w.+]{0,30})?), [\w -]{1,30}")
_TEXTS["config_filename"] = re.compile(r"config_[\w.-]{1,100}\.sh|environment", re.ASCII)
_TEXT_FIELDS = {
    "devices": ("name", "bf16_units", "kernels"),
    "host": ("processor", "operating_system", "caches", "nvme_drives", "network", "device_link"),
    "software": (
        *("mlperf_train", "torch", "Python", "CUDA", "cuDNN", "NCCL", "compute capability", "driver"),
        *("habana-torch-plugin", "intel-transformer-engine", "habana-media-loader", "habana-pyhlml"),
        *("NGC image", "numpy", "triton", "transformer-engine", "deepspeed", "mlperf-logging"),
    ),
}
_SOURCE_FILE = re.compile(r"[\w.-]{1,60}\.(py|c|cc|cpp|cu|h|sh)", re.ASCII)


class RecordFilter:
    """Filters logs, and remembers the names of what it dropped."""

    def __init__(self) -> None:
        self.dropped: dict[str, None] = {}

    def log(self, log: Log) -> Log:
        return replace(log, records=list(filter(None, map(self._record, log.records))))

    def _record(self, record: Record) -> Record | None:
        if record.key not in _KEYS:
            self.dropped[record.key] = None
            return None
        value = self._value(record.value, record.key, _TEXTS.get(record.key))
        metadata = {"file": _source_file(record.metadata["file"])} if "file" in record.metadata else {}
        for name, part in record.metadata.items():
            if name in _METADATA:
                metadata[name] = self._value(part, f"{record.key}'s {name}", DIGEST if name == "listing" else None)
        return Record(record.line, record.time_ms, record.key, value, metadata)

    def _value(self, value: Any, place: str, text: re.Pattern[str] | None = None) -> Any:
        if isinstance(value, list):
            return [self._value(part, place) for part in value]
        if isinstance(value, dict):
            return self._fields(value, place)
        if not isinstance(value, str) or _is_known(value) or (text and text.fullmatch(value)):
            return value
        self.dropped[f"the text of {place}"] = None
        return WITHHELD

    def _fields(self, value: Mapping[str, Any], place: str) -> dict[str, Any]:
        """Keep the known fields. Our own records may have further fields, if they hold no unknown text."""
        kept = {}
        for name, part in value.items():
            if name in _TEXT_FIELDS.get(place, ()):
                kept[name] = self._value(part, f"{place}.{name}", NAME)
            elif place == "verified_files" and _SHORT_TEXT.fullmatch(name):
                kept[name] = self._value(part, f"{place}.{name}", _SHORT_TEXT)
            elif place == "settings" and name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
                kept[name] = self._value(part, f"{place}.{name}", ALLOCATOR_OPTIONS)
            elif _is_known(name) or (place.partition(".")[0] in _OUR_KEYS and _is_our_field(name, part)):
                kept[name] = self._value(part, f"{place}.{name}")
            else:
                self.dropped[f"fields of {place}"] = None
        return kept


def _is_our_field(name: str, value: object) -> bool:
    return bool(_FIELD.fullmatch(name)) and (not isinstance(value, str) or _is_known(value))


def _is_known(text: str) -> bool:
    return text.lower() in _WORDS or bool(NUMBER.fullmatch(text) or COUNTS.fullmatch(text))


def _source_file(path: object) -> str:
    """Keep the file name, which the seed checker needs, and drop the user's folders."""
    name = PureWindowsPath(path).name if isinstance(path, str) else ""
    return name if _SOURCE_FILE.fullmatch(name) else WITHHELD
