import json
import re

import pytest

from mlperf_train.commands.doctor import command
from mlperf_train.commands.doctor.collectives import bandwidth_checks
from mlperf_train.host import fabric
from mlperf_train.parallel import bandwidth
from tests.support.ranks import fork_ranks, run_ranks


@pytest.mark.parametrize(("collective", "expected"), [("all-reduce", 175), ("all-gather", 87.5), ("all-to-all", 87.5)])
def test_bus_bandwidth_has_the_factors_of_nccl_tests(collective, expected):
    assert bandwidth.bus_bandwidth(collective, ranks=8, size=10**9, seconds=0.01) == pytest.approx(expected)


def test_only_active_rdma_ports_count(tmp_path, monkeypatch):
    for name, state in {"mlx5_0": "4: ACTIVE", "mlx5_1": "1: DOWN"}.items():
        (port := tmp_path / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
        (port / "link_layer").write_text("Ethernet\n" if name == "mlx5_0" else "InfiniBand\n")
    monkeypatch.setattr(fabric, "RDMA_DEVICES", tmp_path)
    assert fabric.rdma_rates() == [50] and fabric.infiniband_ports() == 1


def only_bandwidth():
    def must_notice_tcp(*arguments):
        timed = time_collective(*arguments)
        assert timed.over_tcp or not fabric.ip_bytes_received()
        return timed

    time_collective, bandwidth.time_collective = bandwidth.time_collective, must_notice_tcp
    command.all_checks = lambda _, backend, world: bandwidth_checks(backend, world)


@pytest.mark.slow
def test_doctor_reports_each_collective_and_gloo_shows_as_tcp(tmp_path):
    result = fork_ranks(2, ["doctor", "--set", "DEVICE=cpu", "--json"], tmp_path / "ranks", only_bandwidth)
    rows = {row["name"]: row["remark"] for row in json.loads(result.out)["checks"]}
    assert list(rows) == list(bandwidth.COLLECTIVES) and all(float(text.split()[0]) > 0 for text in rows.values())


@pytest.mark.slow
def test_a_job_reports_its_bandwidth_once(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MLPERF_TRAIN_LATER_TRIAL", "")
    result = run_ranks(2, "resnet", tiny["resnet"], tmp_path / "ranks", "--runs", "2")
    assert len(re.findall(r"all-reduce: [\d.]+ GB/s of bus bandwidth .* on 2 ranks", result.err)) == 1, result.err
