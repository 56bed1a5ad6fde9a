"""What must stay the same for a run to continue, and the refusal that names what has not."""

import json
from dataclasses import asdict, fields
from importlib.metadata import distributions
from math import gcd
from pathlib import Path
from typing import Any

from mlperf_train.config.plug_ins import code_digest
from mlperf_train.engine.checkpoints.sketch import differing, sample_sketches
from mlperf_train.engine.job import Job
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.rules.settings import INCIDENTAL, PLACES
from mlperf_train.settings import Settings
from mlperf_train.weights.digest import weights_digest

Identity = dict[str, Any]

_FREE = INCIDENTAL | PLACES | {"CHECKPOINT_EVERY", "DGXSYSTEM", "DGXNNODES", "DGXNGPU"}
# These may change together with the number of ranks.
_LAYOUT = {"BATCHSIZE", "GRADIENT_STEPS", "MINIBS", "MBS", "VAL_MBS", "RECOMPUTE", "SHARD_SIZE", "TP", "PP", "CP"}
_LAYOUT |= {"INTERLEAVED_PIPELINE", "TP_PP_DP_MAPPING", "TP_COMM_OVERLAP", "FEATURE_MEMORY"}


def identity_of(job: Job, resolved: Settings) -> Identity:
    benchmark, fingerprint, weights = job.benchmark, job.fingerprint, job.benchmark.inputs.checkpoint
    # A user's own setting may have the name of one of ours.
    free = _FREE if resolved.facts.is_built_in else _FREE & {*DatasetSettings.names()}
    free = free | {name for name in resolved.library_variables() if not name.startswith("NVTE_")}
    named = [item.name for item in fields(resolved) if not isinstance(getattr(resolved, item.name), Path)]
    sizes, code = [len(benchmark.inputs.train), len(benchmark.inputs.evaluation)], code_digest(resolved.family)
    # A user's fingerprint covers only the file of the code, so some samples stand for the data.
    of_user = {"the benchmark's code": code, "the number of samples": sizes}
    inputs: dict[str, Any] = {
        **(of_user if code else {"the data": [fingerprint.listing, *sizes]}),
        "the starting weights": weights_digest(weights) if weights else None,
        "the model": asdict(benchmark.traits()["model"]),
        "the schedule": [benchmark.last_step, job.spec.evaluation_steps[:3]],
    }
    if job.mesh.layout.zero_stage:  # It decides how the weights lie in its partitions.
        inputs["the version of DeepSpeed"] = [each.version for each in distributions(name="deepspeed")]
    identity = {
        "benchmark": resolved.family,
        "settings": {name.upper(): resolved.text_of(name) for name in named if name.upper() not in free},
        "ranks": job.world.size,
        "global_batch": benchmark.batching.global_size,
        "micro_batch": benchmark.batching.micro,
        "inputs": inputs,
        "contents": fingerprint.digest if fingerprint.verified and not code else None,
        "samples": sample_sketches(benchmark),
    }
    return json.loads(json.dumps(identity, default=str))


def objection(stored: Identity, now: Identity, job: Job, is_finished: bool) -> str | None:
    """Say how the stored run differs. One that is finished only has to belong in the same set."""
    if stored["benchmark"] != now["benchmark"]:
        return f"is of {stored['benchmark']}, and not of {now['benchmark']}"
    moved = stored["ranks"] != now["ranks"]
    pairs = {name: (text, now["settings"].get(name, text)) for name, text in stored["settings"].items()}
    changed = [name for name, (old, new) in pairs.items() if old != new and not (moved and name in _LAYOUT)]
    if changed:
        return "has " + ", ".join(f"{name}={pairs[name][0]} (now {pairs[name][1] or 'unset'})" for name in changed)
    if moved and job.mesh.layout.zero_stage and not is_finished:
        return (
            f"has {stored['ranks']} rank(s), and with SHARDING={job.mesh.layout.sharding} it cannot have {now['ranks']}"
        )
    if stored["global_batch"] != now["global_batch"]:
        return (
            f"has a global batch of {stored['global_batch']} (now {now['global_batch']}): {_batch_advice(stored, job)}"
        )
    changed = [name for name, value in stored["inputs"].items() if value != now["inputs"].get(name, value)]
    contents = {stored["contents"], now["contents"]} - {None}
    if "the data" not in changed and (len(contents) > 1 or differing(stored["samples"], now["samples"])):
        changed.append("the data")
    return f"differs in {' and '.join(changed)}" if changed else None


def _batch_advice(stored: Identity, job: Job) -> str:
    """Keep the micro-batch too, if that is possible, since batch norm and some losses depend on it."""
    replicas = job.benchmark.batching.replicas
    each, rest = divmod(stored["global_batch"], replicas)
    if rest:
        return f"{replicas} data-parallel ranks cannot divide it"
    micro = gcd(each, stored["micro_batch"])
    if "MINIBS" in stored["settings"]:
        return f"set MINIBS={each} and MBS={micro}"
    return f"set BATCHSIZE={each} and GRADIENT_STEPS={each // micro}"
