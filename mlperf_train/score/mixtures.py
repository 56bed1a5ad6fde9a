"""Runs that differ in what they trained, how, or on what, and so make no score together."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mlperf_train.mllog.records import Log
from mlperf_train.rules.findings import NO_SCORE, UNCHANGED, Finding, error, listed, warning
from mlperf_train.score.discovery import Group
from mlperf_train.score.traits import Trait, Traits, same, spelt, traits_of

_Kinds = list[list[tuple[Log, Trait]]]  # For each value of a trait, the logs that have it.

_ALWAYS_THE_SAME = ("global_batch_size", "quality_target", "data_fingerprint")
# MLCommons has published these results although their runs differ. Each is known by the sum of its run_start times.
_PUBLISHED_MIXTURES = {
    8309271948980,  # hpc_v2.0/HelmholtzAI/juwelsbooster_gpu_n2048_pytorch1.13/strong/deepcam
    7965397456100,  # v0.7/SIAT/modelarts_512_tensorflow_open/resnet
    8172935386356,  # v1.1/Dell/XE8545x4A100-SXM-40GB/resnet
    8328696699632,  # v2.1/Azure/NC96ads_A100_v4_pytorch_2209/maskrcnn
    16656426957769,  # v2.1/Intel/8-nodes-SPR-pytorch/bert
    8417885632877,  # v3.0/NVIDIA/dgxh100_n64_ngc23.04_mxnet/resnet
    17151246148523,  # v4.0/JuniperNetworks/h100_n4_ngc24.1_pytorch_deepspeed/llama2_70b_lora
    17285922407430,  # v4.1/Google/cloud-tpu-v5p-128-maxdiffusion/stable_diffusion
    17268771997613,  # v4.1/Google/cloud-tpu-v5p-2048-maxdiffusion/stable_diffusion
    5279560333646,  # v5.1/University-of-Florida/hpg.dgxb200x8.n32/llama31_405b
    17598191473655,  # v5.1/University-of-Florida/hpg.dgxb200x8.n8/rgat
}


def mixed_runs(group: Group, spoiled: Collection[Path] = ()) -> Iterator[Finding]:
    """One finding for each way in which the runs fall apart, with all the traits that part them so.

    The `spoiled` runs have broken a rule, often by the very value that differs, and their times are in no mean.
    """
    traits = [
        {name: trait for name, trait in stated.items() if log.path not in spoiled or name.startswith(_ALWAYS_THE_SAME)}
        for log, stated in zip(group.logs, traits_of(group), strict=True)
    ]
    splits: dict[object, dict[str, _Kinds]] = defaultdict(dict)
    for name in dict.fromkeys(name for each in traits for name in each):
        if len(kinds := _kinds(name, group.logs, traits)) > 1:
            splits[tuple(tuple(log.path for log, _ in kind) for kind in kinds)][name] = kinds
    for names in splits.values():
        first = min(names, key=lambda name: not name.startswith(_ALWAYS_THE_SAME))
        further = [name for name in names if name != first]
        log, trait = min(names[first], key=len)[0]
        message = _difference(first, names[first]) + f", and in {listed(further)}" * bool(further)
        if not first.startswith(_ALWAYS_THE_SAME) and _is_published(group):
            yield warning("mixed-runs", log.path, trait.line, f"{message}; MLCommons has published them as one result")
        else:
            yield error("mixed-runs", log.path, trait.line, f"{message}; expected one: score them apart", NO_SCORE)
    yield from _divisions(group.logs)


def _divisions(logs: Sequence[Log]) -> Iterator[Finding]:
    """The same training under two labels keeps its score."""
    key = "submission_division"
    stated = [{key: Trait(record.value, record.line)} if (record := log.first(key)) else {} for log in logs]
    if len(kinds := _kinds(key, logs, stated)) > 1:
        log, trait = min(kinds, key=len)[0]
        yield error("mixed-runs", log.path, trait.line, f"{_difference(key, kinds)}; expected one", UNCHANGED)


def _kinds(name: str, logs: Sequence[Log], traits: Sequence[Traits]) -> _Kinds:
    kinds: _Kinds = []
    for log, stated in zip(logs, traits, strict=True):
        if trait := stated.get(name):
            if kind := next((kind for kind in kinds if same(name, kind[0][1].value, trait.value)), None):
                kind.append((log, trait))
            else:
                kinds.append([(log, trait)])
    return kinds


def _difference(name: str, kinds: _Kinds) -> str:
    found = (f"{spelt(name, kind[0][1].value)} in {listed([log.path.name for log, _ in kind])}" for kind in kinds)
    return f"the runs differ in {name} ({'; '.join(found)})"


def _is_published(group: Group) -> bool:
    starts = [record.time_ms for log in group.logs if (record := log.first("run_start"))]
    return group.published or round(sum(starts)) in _PUBLISHED_MIXTURES
