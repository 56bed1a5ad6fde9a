"""Ranks that replay CUDA graphs use the same capture in each step, as NCCL demands. A stand-in records on a CPU."""

from functools import partial

import pytest

from mlperf_train.errors import InputError
from mlperf_train.ops.kernels import Kernels
from tests.support.assets import write_hdf5, write_packed_hdf5
from tests.support.bert_assets import rows_of_two_on_average, sample_of
from tests.support.graph_stand_in import record_on_the_cpu
from tests.support.helpers import make_benchmark
from tests.support.ranks import run_ranks

ROWS = rows_of_two_on_average(18)
ROWS[3] = [sample_of(32, 0, masked_share=0.95)]  # Whichever rank draws it has far more words than the other.
STEPS = 5  # More than an epoch.


@pytest.fixture
def on_two_ranks(tiny, train, tmp_path):
    def run(data):
        settings = tiny["bert"] | {"DATADIR": tmp_path / "data", "EVALDIR": tiny["bert"]["DATADIR"] / "eval"}
        settings |= {"BATCHSIZE": 4, "MAX_STEPS": STEPS, "EVAL_ITER_SAMPLES": 40, "PACKED_ROWS": 1}
        if data == "nvidia":
            write_packed_hdf5(tmp_path / "data/part_00000", ROWS)
        else:
            write_hdf5(tmp_path / "data/part_0.hdf5", [sample for row in ROWS for sample in row])
        if data == "prepared":
            assert train("bert", settings, command="prepare").status == 0
        before = partial(record_on_the_cpu, tmp_path)
        result = run_ranks(2, "bert", settings | {"CUDA_GRAPHS": 1}, tmp_path / "ranks", before=before)
        return result, [path.read_text().split() for path in sorted(tmp_path.glob("rank?")) if path.is_file()]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("data", ["prepared", "nvidia"])
def test_both_ranks_replay_one_capture_in_every_step(on_two_ranks, data):
    result, events = on_two_ranks(data)
    assert events == [["plain", "capture0", "replay0", "run_start", *["replay0"] * STEPS]] * 2, result.err
    assert result.log().first("run_stop").metadata["reason"] == "target missed"


@pytest.mark.slow
def test_without_prepare_no_rank_uses_a_graph_and_the_run_says_so(on_two_ranks):
    result, events = on_two_ranks("unpacked")
    assert events == [["run_start"]] * 2 and len(result.curve()) == 2, result.err
    assert result.err.count("without CUDA graphs") == 1 and "mlperf-train prepare bert" in result.err
    assert "export CUDA_GRAPHS=0" in (result.logdir / "config_0.sh").read_text()


def test_graphs_on_two_ranks_without_packed_rows_are_refused(tiny):
    benchmark = make_benchmark("bert", tiny["bert"] | {"CUDA_GRAPHS": 1}, replicas=2)
    with pytest.raises(InputError, match=r"on 2 devices needs packed rows.*PACKED_ROWS=1"):
        benchmark.adapt_to_kernels(Kernels())
