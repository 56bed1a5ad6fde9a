"""The rendezvous port that a Slurm job gets by default."""

import os

from mlperf_train.parallel.placement import job_port


def test_neighbouring_jobs_and_steps_get_ports_of_their_own(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_"))]:
        monkeypatch.delenv(name)
    ports = set()
    for job in range(9900, 10100):
        for step in range(5):
            monkeypatch.setenv("SLURM_JOB_ID", str(job))
            monkeypatch.setenv("SLURM_STEP_ID", str(step))
            ports.add(job_port())
    assert len(ports) == 1000 and min(ports) > 1024 and max(ports) < 32768
