"""`accept` and `compare` on the JSON of `bench`, and `accept` between published sizes."""

import json
import math

import pytest

from mlperf_train.score.accept.verdict import INTERPOLATED_TOLERANCE, TOLERANCE
from mlperf_train.score.inputs.bench import read_bench
from perf.interpolation import left_out_ratios
from tests.support.helpers import ROOT
from tests.support.made_logs import B200, write_paced

ENTRY = "v5.0/NVIDIA/nyx_n1_ngc25.04_nemo/llama2_70b_lora"
RESULT = {
    **{"benchmark": "llama_lora", "logged_as": "llama2_70b_lora", "layers": 80, "device": "NVIDIA B200"},
    **{"precision": "fp8", "provider": "torch", "world_size": 8, "global_batch_size": 8, "samples_per_second": 5.3},
    **{"flops_per_sample": 2.5e15, "tflops_per_device": 1650.0, "loss_is_finite": True, "projection": None},
    "ranks": [{"rank": 0, "host": "a", "slow": False}],
}
PROJECTION = {"layers": 80, "devices": 8, "global_batch_size": 8, "samples_per_second": 5.5}
SLICE = {"layers": 4, "is_slice": True, "world_size": 1, "flops_per_sample": 1.3e14, "samples_per_second": 13.0}


@pytest.fixture
def saved(tmp_path):
    def write(name="bench", **changes):
        (path := tmp_path / f"{name}.json").write_text(json.dumps(RESULT | changes, indent=2))
        return path

    return write


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f'NCCL {{"odd\n{{"other": 1}}\nwarm up\n{text}\nsrun: done }}\n'.encode() + b"\xff",
        lambda text: "".join(f" 0: {line}\n" for line in text.splitlines()).encode(),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    ],
)
def test_a_result_reads_the_same_however_it_was_saved(saved, form):
    clean = read_bench(path := saved())
    path.write_bytes(form(path.read_text()))
    assert read_bench(path) == clean and (clean.accelerator, clean.samples_per_second) == ("B200", 5.3)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-30], "cut short"),
        (lambda text: text * 2, "2 results"),
        (lambda text: text.replace("5.3", "NaN"), "samples_per_second"),
        (lambda text: text.replace('"NVIDIA B200"', "7"), "device is 7"),
        (lambda text: text.replace("provider", "loaders"), "--part input"),
    ],
)
def test_an_unusable_result_is_refused_with_its_cause(ask, saved, spoil, words):
    (path := saved()).write_text(spoil(path.read_text()))
    ask("accept", path).assert_refused(2, words)


def test_a_gap_to_a_vendors_entry_is_not_called_a_fault_but_a_slow_rank_is(ask, saved):
    fast = ask("accept", saved(), "--round", "5.0")
    assert fast.status == 0 and "bench's synthetic rate" in fast.out
    slower = ask("accept", saved(samples_per_second=3.5))
    assert slower.status == 1 and slower.out.startswith("NOT JUDGED") and "our software" in slower.out
    faulty = ask("accept", saved(ranks=[{"rank": 3, "host": "node7", "slow": True}]), "--round", "5.0")
    assert faulty.status == 1 and faulty.out.startswith("FAIL") and "rank 3 on node7" in faulty.out
    assert ask("accept", saved(loss_is_finite=False), "--round", "5.0").out.startswith("FAIL")
    assert "cannot be the same work" in ask("accept", saved(samples_per_second=50)).out


@pytest.mark.parametrize("model", [{}, SLICE, {"logged_as": None}])
def test_a_baseline_from_bench_decides(ask, saved, model):
    healthy = saved("healthy", **model | {"samples_per_second": 4})
    for rate, word in ((3.9, "PASS"), (3.5, "FAIL")):
        assert ask("accept", saved(**model | {"samples_per_second": rate}), "--baseline", healthy).out.startswith(word)
    assert ask("compare", healthy, saved(**model | {"samples_per_second": 5}), "--json").json["speedup"] == 1.25
    assert ask("accept", healthy, "--baseline", healthy).out.startswith("NOT JUDGED")


def test_a_slice_or_another_model_never_passes_for_the_whole_one(ask, saved):
    projected, bare = saved("projected", **SLICE, projection=PROJECTION), saved("bare", **SLICE)
    answer = ask("accept", projected, "--round", "5.0")
    assert answer.out.startswith("NOT JUDGED") and "5.5" in answer.out and "slice of 4 layer(s)" in answer.out
    for path in (bare, saved("custom", logged_as="llama_lora_custom"), saved("older", logged_as=None)):
        assert ask("accept", path).out.startswith("NOT JUDGED")
        ask("compare", path, ENTRY).assert_refused(1, "only another result of `bench`")
    assert ask("accept", bare, "--baseline", saved()).out.startswith("NOT JUDGED")
    found = ask("compare", saved(), projected, "--json").json
    assert found["speedup"] == 5.5 / 5.3 and "projected" in found["b"]["measured"]
    ask("compare", saved(), ROOT / "logs/examples/llama_lora_mini").assert_refused(1, "different models")


def test_bench_and_logs_are_held_against_each_other_by_throughput(ask, saved, tmp_path):
    logs = write_paced(tmp_path / "logs", 4)
    found = ask("compare", logs, saved(), "--json").json
    assert found["speedup"] == pytest.approx(5.3 / 4, rel=0.01) and found["convergence_ratio"] is None
    assert "in throughput" in ask("compare", ENTRY, saved()).out
    assert ask("accept", saved(), "--baseline", logs).status == 0
    assert ask("accept", logs, "--baseline", saved()).out.startswith("FAIL")
    assert len(ask("accept", logs, saved(), "--json").json["sets"]) == 2


def test_a_size_between_published_ones_is_interpolated(ask, tmp_path):
    def judged(devices, rate, *options):
        folder = write_paced(
            tmp_path / f"{devices}_{rate}", rate, system=B200 | {"accelerators_per_node": str(devices)}
        )
        return ask("accept", folder, *options)

    low, high = (judged(devices, 9, "--json").json["sets"][0]["expected_samples_per_second"] for devices in (8, 16))
    [found] = judged(12, 9, "--json").json["sets"]
    assert found["expected_samples_per_second"] == pytest.approx(low * (high / low) ** math.log2(12 / 8))
    assert (found["interpolated_between"], found["tolerance"]) == ([8, 16], 0.1)
    near, far = (share * found["expected_samples_per_second"] for share in (0.92, 0.88))
    answer = judged(12, near)
    assert answer.status == 0 and "interpolated between the entries on 8 and 16" in answer.out
    assert judged(12, far).status == judged(12, near + 0.01, "--tolerance", "5%").status == 1
    assert judged(4096, 900).out.startswith("NOT JUDGED")


def test_interpolation_fails_no_more_published_entries_than_a_direct_comparison():
    ratios = left_out_ratios()

    def failing(name, tolerance):
        return sum(ratio < 1 - tolerance for ratio in ratios[name]) / len(ratios[name])

    assert failing("interpolated", INTERPOLATED_TOLERANCE) < failing("same size and round", TOLERANCE) + 0.01
