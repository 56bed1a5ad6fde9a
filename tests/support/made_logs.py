"""Small synthetic logs of the closed LoRA benchmark. tests/rules/test_official_tools.py shows that they comply."""

import json

from hypothesis import strategies as st

from mlperf_train.rules.systems import REQUIRED_FIELDS
from tests.support.trees import add_code

MAY_2025 = 1_746_057_600_000
TIMES = [10, 11, 12, 13, 14, 15, 16, 17, 18, 30]
SCORE = 14.5
SCORE_WITHOUT_THE_FASTEST = 16.875
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


class MadeLog(list):
    def find(self, key, index=0):
        return [record for record in self if record["key"] == key][index]

    def line(self, key, index=0):
        return next(number for number, record in enumerate(self, 1) if record is self.find(key, index))

    def set(self, key, value, index=0):
        self.find(key, index)["value"] = value

    def drop(self, key):
        self[:] = [record for record in self if record["key"] != key]

    def add(self, key, value, time_ms=MAY_2025, **metadata):
        metadata = {"file": "train.py", "lineno": 7, **metadata}
        self.append({"time_ms": time_ms, "key": key, "value": value, "metadata": metadata})

    def abort(self):
        self.set("eval_accuracy", 0.95, -1)
        self.find("run_stop")["metadata"]["status"] = "aborted"

    def text(self):
        return "".join(f":::MLLOG {json.dumps(record)}\n" for record in self)


def lora_log(minutes, index=0, samples=3456, batch=8, first=1536, every=384, date=MAY_2025, **changes):
    log, start = MadeLog(), date + index * 3_600_000
    values = {"cache_clear": True, "init_start": None, "submission_benchmark": "llama2_70b_lora"}
    values |= {"submission_division": "closed", "submission_org": "acme", "submission_platform": "box"}
    values |= {"submission_status": "onprem", "seed": 100 + index, "global_batch_size": batch}
    values |= {"gradient_accumulation_steps": 1, "opt_base_learning_rate": 4e-4, "opt_gradient_clip_norm": 0.3}
    values |= {"opt_learning_rate_training_steps": 1024, "opt_adamw_weight_decay": 1e-4, "lora_alpha": 32}
    values |= {"lora_rank": 16, "train_samples": 3901, "eval_samples": 173, **changes}
    for key, value in (values | {"init_stop": None, "run_start": None}).items():
        log.add(key, value, start)
    stop, positions = start + round(minutes * 60_000), range(first, samples + 1, every)
    for position in positions:
        log.add("block_start", None, start, samples_count=position - every)
        log.add("block_stop", None, stop, samples_count=position)
        quality = 0.92 if position == positions[-1] else 0.94
        log.add("eval_accuracy", quality, stop, samples_count=position, epoch_num=position)
    log.add("run_stop", None, stop, status="success")
    return log


def write_set(folder, times=TIMES, change=None, changed=(0,), name="result_{}.txt", **options):
    """Write one log for each of `times`. `change` edits the logs whose numbers are in `changed`."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, minutes in enumerate(times):
        log = lora_log(minutes, index, **options)
        if change and index in changed:
            change(log)
        (folder / name.format(index)).write_text(log.text())
    return folder


def write_submission(root, system=None, **options):
    """Write a set with its system file and code, and return the set's folder."""
    fields = dict.fromkeys(REQUIRED_FIELDS, "1") | {"division": "closed", "status": "Preview"} | (system or {})
    (root / "systems").mkdir(parents=True)
    (root / "systems/box.json").write_text(
        json.dumps({key: value for key, value in fields.items() if value is not None})
    )
    add_code(root)
    return write_set(root / "results/box/llama2_70b_lora", **options)


def findings(result, rule=None, severity=None):
    return [
        finding
        for finding in result["findings"]
        if rule in (None, finding["rule"]) and severity in (None, finding["severity"])
    ]


B200 = {"accelerator_model_name": "NVIDIA B200", "number_of_nodes": "1", "accelerators_per_node": "8"}
TO_CONVERGE = [3072, 3456, 3072, 3072, 2688, 3840, 3072, 3072, 3456, 3456]


def paced_log(rate, index=0, samples=3072, evaluation_ms=12_000, **options):
    """Return the log of a run that trains at `rate` samples/s, after two minutes of initialisation."""
    made, log, paused = lora_log(1, index, samples, **options), MadeLog(), 0
    start = now = made.find("run_start")["time_ms"]
    made.find("init_start")["time_ms"] -= 120_000
    for record in made:
        key, position = record["key"], record["metadata"].get("samples_count")
        if key == "block_stop":
            now = start + round(position / rate * 1000) + paused
        if key == "eval_accuracy":
            log.add("eval_start", None, now, samples_count=position)
            now, paused = now + evaluation_ms, paused + evaluation_ms
        log.append(record | {"time_ms": now} if position is not None or key == "run_stop" else record)
        if key == "eval_accuracy":
            log.add("eval_stop", None, now, samples_count=position)
    return log


def write_paced(root, rate, later=0, runs=10, system=B200, **options):
    """Write a submission of paced logs, and return the set's folder."""
    folder = write_submission(root, system, times=[])
    for index, samples in enumerate((TO_CONVERGE * 2)[:runs]):
        (folder / f"result_{index}.txt").write_text(paced_log(rate, index, samples + later, **options).text())
    return folder
