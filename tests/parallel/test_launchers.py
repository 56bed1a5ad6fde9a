"""Test how each launcher's variables are read, alone and nested. The MPI variables match the real programs'."""

import os
import re

import pytest

from mlperf_train.cli import main
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement, job_port, own_ranks, rendezvous_endpoint


def named(names, *values):
    return dict(zip(names.split(), values, strict=True))


BATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8}
STEP = "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE"
SRUN, LONE_TASK = BATCH | named(STEP, 5, 8, 1, "4(x2)"), BATCH | named(STEP, 0, 1, 0, "1")
TASK_PER_NODE = BATCH | named(STEP, 1, 2, 0, "1(x2)")
OPEN_MPI = named(re.sub(r"(\w+)", r"OMPI_COMM_WORLD_\1", "RANK SIZE LOCAL_RANK LOCAL_SIZE"), 3, 4, 1, 2)
OPEN_MPI |= {"PMIX_RANK": 3, "PMIX_NAMESPACE": "prterun-a-1@1"}
MVAPICH = named(re.sub(r"(\w+)", r"MV2_COMM_WORLD_\1", "RANK SIZE LOCAL_RANK LOCAL_SIZE"), 3, 4, 1, 2)
HYDRA = named("PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS", 3, 4, 1, 2)
PALS = named("PALS_RANKID PALS_LOCAL_RANKID PALS_LOCAL_SIZE PMIX_RANK", 3, 1, 2, 3)
PMIX = {"PMIX_RANK": 3, "PMIX_NAMESPACE": "prterun-a-1@1"}
BY_HAND = named("RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE", 9, 16, 1, 8)
TORCHRUN = BY_HAND | {"TORCHELASTIC_RUN_ID": "none", "GROUP_WORLD_SIZE": 2}
STANDALONE = TORCHRUN | {"RANK": 1, "WORLD_SIZE": 8, "GROUP_WORLD_SIZE": 1}
DEEPSPEED = named("RANK WORLD_SIZE LOCAL_RANK LOCAL_SIZE CROSS_SIZE", 9, 16, 1, 8, 2)
OLD_POD = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "job-master-0"}
TRAIN_JOB = named("PET_NNODES PET_NODE_RANK PET_NPROC_PER_NODE PET_MASTER_ADDR PET_MASTER_PORT", 2, 1, "auto", "p0", 5)
PYTORCH_JOB = OLD_POD | TRAIN_JOB | {"WORLD_SIZE": 4, "PET_NPROC_PER_NODE": 2}


def in_pyxis(slurm):
    """Add the variables that enroot's PyTorch hook exports."""
    copies = named("RANK LOCAL_RANK WORLD_SIZE", slurm["SLURM_PROCID"], slurm["SLURM_LOCALID"], slurm["SLURM_NTASKS"])
    return slurm | copies | {"PYTORCH_VERSION": "2.9.0a0", "MASTER_ADDR": "n1"}


@pytest.fixture
def launched_with(monkeypatch):
    def run(variables):
        kept = {name: text for name, text in os.environ.items() if not re.match("SLURM_|OMPI_|MASTER_|PMI", name)}
        monkeypatch.setattr(os, "environ", kept | {name: str(value) for name, value in variables.items()})

    return run


RANKS = {
    "srun": (SRUN, (5, 8, 1, 4)),
    "srun --mpi=pmi2": (SRUN | {"PMI_RANK": 5, "PMI_SIZE": 8}, (5, 8, 1, 4)),
    "srun --mpi=pmix": (SRUN | {"PMIX_RANK": 5, "PMIX_NAMESPACE": "slurm.pmix.7.0"}, (5, 8, 1, 4)),
    "pyxis": (in_pyxis(SRUN), (5, 8, 1, 4)),
    "pyxis, and a config's WORLD_SIZE": (in_pyxis(SRUN) | {"WORLD_SIZE": 64}, (5, 8, 1, 4)),
    "srun, and a leftover rank": (
        SRUN | named("RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE", 0, 1, 0, 1),
        (5, 8, 1, 4),
    ),
    "Open MPI": (OPEN_MPI, (3, 4, 1, 2)),
    "Open MPI in a step": (TASK_PER_NODE | OPEN_MPI, (3, 4, 1, 2)),
    "Open MPI in pyxis": (in_pyxis(LONE_TASK | {"SLURM_NTASKS": 1}) | OPEN_MPI, (3, 4, 1, 2)),
    "Open MPI in a pod": (OLD_POD | OPEN_MPI, (3, 4, 1, 2)),
    "MVAPICH": (MVAPICH | {"PMI_RANK": 3}, (3, 4, 1, 2)),
    "Hydra": (HYDRA, (3, 4, 1, 2)),
    "Hydra in a step": (TASK_PER_NODE | HYDRA, (3, 4, 1, 2)),
    "PALS": (PALS | {"PMI_RANK": 3, "PMI_SIZE": 4}, (3, 4, 1, 2)),
    "PALS with PMIx": (PALS | {"WORLD_SIZE": 4}, (3, 4, 1, 2)),
    "PMIx": (PMIX | {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}, (3, 4, 1, 2)),
    "PMIx in a step": (TASK_PER_NODE | PMIX | {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}, (3, 4, 1, 2)),
    "torchrun": (TORCHRUN, (9, 16, 1, 8)),
    "torchrun in pyxis": (in_pyxis(TASK_PER_NODE) | TORCHRUN, (9, 16, 1, 8)),
    "torchrun in a lone task": (LONE_TASK | STANDALONE, (1, 8, 1, 8)),
    "torchrun in a pod": (PYTORCH_JOB | TORCHRUN, (9, 16, 1, 8)),
    "deepspeed": (DEEPSPEED, (9, 16, 1, 8)),
    "by hand in a step": (SRUN | OPEN_MPI | BY_HAND, (9, 16, 1, 8)),
    "by hand on one machine": (named("RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR", 1, 2, 1, "localhost"), (1, 2, 1, 2)),
    "a pod of one rank": (OLD_POD, (1, 2, 0, 1)),
    "a pod of a TrainJob": (TRAIN_JOB, (1, 2, 0, 1)),
}


@pytest.mark.parametrize(("variables", "place"), RANKS.values(), ids=RANKS)
def test_the_innermost_launcher_gives_the_rank(launched_with, variables, place):
    launched_with(variables)
    assert own_ranks(1, 1) == [Placement(*place)]


def test_the_config_tells_the_ranks_on_a_node_where_the_launcher_does_not(launched_with):
    launched_with({"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "MASTER_ADDR": "a"})
    assert own_ranks(2, 4) == [Placement(5, 8, 1, 4)]


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"RANK": 0, "WORLD_SIZE": 1},
        {"RANK": "", "WORLD_SIZE": ""},
        {"RANK": 16},
        {"WORLD_SIZE": 8, "SLURM_NTASKS": 8},
        BATCH,
        in_pyxis(BATCH),
        LONE_TASK,
        in_pyxis(LONE_TASK),
        LONE_TASK | {"PMIX_RANK": 0, "PMIX_NAMESPACE": "slurm.pmix.7.0"},
        SRUN | OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": 1},
        TRAIN_JOB | {"PET_NNODES": 1, "PET_NODE_RANK": 0},
    ],
)
def test_a_lone_process_starts_the_ranks(launched_with, variables):
    launched_with(variables)
    assert own_ranks(1, 2) == [Placement(0, 2, 0, 2), Placement(1, 2, 1, 2)]


@pytest.mark.parametrize(
    ("variables", "nodes", "devices"),
    [(TASK_PER_NODE, 2, 2), (in_pyxis(TASK_PER_NODE), 2, 2), (OLD_POD, 2, 2), (TRAIN_JOB, 2, 2), (PYTORCH_JOB, 1, 1)],
)
def test_the_only_task_of_a_node_starts_that_nodes_ranks(launched_with, variables, nodes, devices):
    launched_with(variables)
    assert own_ranks(nodes, devices) == [Placement(2, 4, 0, 2), Placement(3, 4, 1, 2)]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2"}, "--ntasks-per-node"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 3}, "do not fit together"),
        (OLD_POD | {"RANK": 2}, "do not fit together"),
        (OLD_POD | {"RANK": "one"}, "RANK=one must be a whole number"),
        (PALS, "export WORLD_SIZE"),
        (PMIX | {"PMIX_RANK": 0}, "export WORLD_SIZE"),
        ({"RANK": 0, "MASTER_ADDR": "a"}, "export WORLD_SIZE"),
        ({"PMI_RANK": 0, "PMI_SIZE": 4}, "export LOCAL_WORLD_SIZE"),
        (OLD_POD | {"LOCAL_RANK": 0}, "export LOCAL_WORLD_SIZE"),
        ({"NODE_RANK": 0, "WORLD_SIZE": 2}, "without RANK"),
        (TASK_PER_NODE | STANDALONE, "srun started 2 tasks, and torchrun joins only 1"),
        (OPEN_MPI | TORCHRUN, "mpirun started 4 tasks, and torchrun joins only 2"),
        (TASK_PER_NODE | DEEPSPEED | {"CROSS_SIZE": 1}, "deepspeed joins only 1"),
        (PYTORCH_JOB | STANDALONE, "the job has 2 pods"),
        ({"PET_NNODES": "1:4", "PET_RDZV_BACKEND": "c10d"}, "torchrun"),
        ({"PET_NNODES": 2}, "torchrun"),
    ],
)
def test_ranks_that_could_not_join_are_refused(launched_with, variables, words):
    launched_with(variables)
    with pytest.raises(InputError, match=words):
        own_ranks(1, 1)


@pytest.mark.parametrize("command", ["plan", "prepare"])
def test_plan_and_prepare_read_no_launchers_variables(launched_with, train, tiny, command):
    launched_with({"RANK": 7, "WORLD_SIZE": "x", "PMIX_RANK": 1, "PET_NNODES": "1:4"})
    assert train("llama31", tiny["llama31"], command=command).status == 0


@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=0"])
def test_the_flag_that_some_launchers_put_first_is_accepted(flag, capsys):
    assert main([flag, "run", "resnet/mini", "--set", "LR=fast"]) == 2 and "LR=fast" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[007-009,012],big1", "gpu007"), ("a1,b[2-3]", "a1"), ("r[1-2]n[03,05]-ib", "r1n03-ib")]
)
def test_ranks_of_srun_meet_on_the_first_node(launched_with, nodes, first):
    launched_with(SRUN | {"SLURM_STEP_NODELIST": nodes})
    assert rendezvous_endpoint(own_ranks(1, 1)[0])["MASTER_ADDR"] == first
    launched_with({"MASTER_ADDR": "mine", "MASTER_PORT": 1234})
    assert rendezvous_endpoint(own_ranks(1, 1)[0]) == {"MASTER_ADDR": "mine", "MASTER_PORT": "1234"}


def test_pods_meet_where_kubeflow_says(launched_with):
    launched_with(TRAIN_JOB)
    assert rendezvous_endpoint(own_ranks(1, 1)[0]) == {"MASTER_ADDR": "p0", "MASTER_PORT": "5"}


@pytest.mark.parametrize("mpi", [OPEN_MPI, HYDRA])
def test_mpi_takes_neither_address_nor_port_from_the_step_of_its_daemons(launched_with, mpi):
    launched_with(BATCH | mpi)
    on_the_first_node = job_port()
    launched_with(TASK_PER_NODE | mpi | {"SLURM_STEP_ID": 3, "SLURM_STEP_NODELIST": "n2"})
    assert job_port() == on_the_first_node
    with pytest.raises(InputError, match="-x MASTER_ADDR"):
        rendezvous_endpoint(own_ranks(1, 1)[0])
