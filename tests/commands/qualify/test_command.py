"""The real command, with real agents and ranks on this machine's CPUs."""

import json
import os
import pickle
import signal
import socket
import stat
import sys
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest

from mlperf_train.cli import main
from mlperf_train.commands.qualify import cluster, command, meeting
from mlperf_train.commands.qualify.stages import compute, training
from mlperf_train.parallel import bandwidth
from mlperf_train.parallel.node_list import expand_node_list
from mlperf_train.score.qualification.files import read_qualification
from tests.support.gaudi_processes import install
from tests.support.own_benchmarks import register, write_example
from tests.support.ranks import _CONTEXT


def _node(index, count, arguments, environment, before):
    os.environ.update(environment, DEVICE="cpu", SLURMD_NODENAME=f"n{index}", MASTER_ADDR="127.0.0.1")
    os.environ.update(RANK=str(index), WORLD_SIZE=str(count), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if before:
        before(index)
    sys.exit(main(["qualify", *arguments]))


@pytest.fixture
def qualify(tmp_path):
    def run(nodes, *options, before=None, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        arguments = [*map(str, options), "--out", str(tmp_path / "out")]
        processes = [
            _CONTEXT.Process(target=_node, args=(index, nodes, arguments, environment, before))
            for index in range(nodes)
        ]
        for process in processes:
            process.start()
        processes[0].join(600)
        status = processes[0].exitcode
        for process in processes:
            process.kill()
        return status, read_qualification(tmp_path / "out")

    return run


def errors(result):
    return [(each.node, each.rank, each.message) for each in result.findings if each.severity == "error"]


def one_benchmark(_):
    training.benchmarks = lambda: {"bridgetower": ["bridgetower/mini"]}


@pytest.mark.slow
def test_two_healthy_nodes_pass_all_seven_stages_whatever_config_is_exported(qualify, tmp_path):
    (data := tmp_path / "data/part").mkdir(parents=True)
    (data / "samples").write_bytes(bytes(40 * 2**20))
    exported = {"DATADIR": data.parent, "BENCHMARK": "bert", "TP": 4, "FP8": 1, "MODEL": "/nowhere"}
    status, result = qualify(2, "--minutes", 0.01, before=one_benchmark, **exported)
    assert (status, errors(result)) == (0, []) and [stage.status for stage in result.stages] == ["passed"] * 7
    assert [(each.config, each.nodes) for each in result.scaling] == [("bridgetower_mini", 1), ("bridgetower_mini", 2)]
    assert [(link.a, link.b) for link in result.links] == [("n0", "n1")] and os.listdir(data) == ["samples"]  # noqa: PTH208
    assert any("slow everywhere would pass" in each.message for each in result.findings)


def a_hang_a_crash_and_a_death(index):
    compute.DEADLINE, agent = 8, os.getpid()
    faults = {1: lambda: time.sleep(600), 2: lambda: os.kill(os.getpid(), signal.SIGKILL)}
    faults[3] = lambda: os.kill(agent, signal.SIGKILL)
    if index in faults:
        command._TASKS["compute"] = lambda *_, **__: faults[index]()


@pytest.mark.slow
def test_a_hung_device_a_crash_and_a_dead_node_are_findings_and_later_stages_run(qualify):
    status, result = qualify(4, "--only", "compute", "--only", "correctness", before=a_hang_a_crash_and_a_death)
    found = {node: message for node, _, message in errors(result)}
    assert status == 1 and "did not finish" in found["n1"] and "SIGKILL" in found["n2"] and "died" in found["n3"]
    assert [node.status for node in result.nodes] == ["passed", "failed", "failed", "lost"]
    assert result.stages[2].status == "passed" and {figure.node for figure in result.figures} == {"n0"}


def the_last_never_starts(index):
    cluster._LATE_JOIN_SECONDS = 1
    os.environ["SLURM_STEP_NODELIST"] = "n[0-2]"
    if index == 2:
        sys.exit(1)


@pytest.mark.slow
def test_a_node_that_never_starts_is_named(qualify):
    status, result = qualify(3, "--only", "inventory", before=the_last_never_starts)
    assert (status, result.exclude) == (1, "n2") and "did not start" in errors(result)[0][2]


def interrupted(_):
    compute.run = lambda _: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(60)


@pytest.mark.slow
def test_a_stopped_command_keeps_its_results_and_has_not_passed(qualify):
    status, result = qualify(1, "--only", "inventory,compute", before=interrupted)
    assert (status, result.passed) == (143, False)
    assert [stage.status for stage in result.stages[:3]] == ["passed", "incomplete", "skipped"]


@pytest.mark.slow
def test_a_system_whose_devices_are_missing_fails(qualify):
    status, result = qualify(1, "DGXH100")
    assert (status, errors(result)) == (1, [("n0", None, "it has no accelerator, and should have 8 x H100")])
    assert "passed" not in {stage.status for stage in result.stages}


def on_gaudi(_):
    install(DEVICE="auto")
    compute.MATMUL_SIZES["accelerator"], compute.COPY_BYTES["accelerator"], compute.SECONDS["accelerator"] = (
        128,
        2**16,
        0.05,
    )
    compute.data_sheet, bandwidth._ACCELERATOR_BYTES = lambda _: {}, 2**16


@pytest.mark.slow
def test_gaudis_stand_in_accepts_every_call(qualify):
    _, result = qualify(
        1, "Gaudi2x2", "--only", "inventory,compute,correctness,network,soak", "--minutes", 0.002, before=on_gaudi
    )
    # Its cards are this machine's cores, which are too noisy for an accelerator's thresholds.
    assert [message for _, _, message in errors(result) if ", against " not in message] == [] and len(result.links) == 1
    assert {"bf16 matmul", "fp8 matmul", "copy from the host", "sustained matmul"} <= {
        each.name for each in result.figures
    }
    assert result.nodes[0].inventory["devices"].endswith("x Gaudi2")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--only", "speed"], "not a stage"),
        (["--only", "soak"], "needs --minutes"),
        (["--only", "compute", "--minutes", "5"], "needs the soak stage"),
        (["--only", "storage"], "needs DATADIR"),
        (["--devices", "5000"], "at most 64"),
        (["Cray1"], "names none of"),
        (["--baseline", "/no/such/folder"], "/no/such/folder"),
        ([], "nothing is ever overwritten"),
    ],
)
def test_wrong_usage_gives_status_2_and_loses_nothing(tmp_path, capsys, options, words):
    (tmp_path / "qualify.json").write_text("earlier")
    assert main(["qualify", "--out", str(tmp_path), *options]) == 2 and words in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_only_a_peer_with_the_key_is_heard_and_only_in_json(tmp_path):
    heard, done = [], threading.Event()

    def admit(connection, *_):
        try:
            heard.append(meeting.receive(connection))
            meeting.receive(connection)
        except ValueError:
            done.set()

    with meeting.inviting(tmp_path, "127.0.0.1", admit):
        invitation = tmp_path / meeting.INVITATION
        address = "127.0.0.1", json.loads(invitation.read_text())["port"]
        assert stat.S_IMODE(invitation.stat().st_mode) == 0o600
        with socket.create_connection(address):  # A silent peer must not keep the others out.
            with pytest.raises(AuthenticationError):
                Client(address, authkey=b"another key")
            with meeting.join(tmp_path, "127.0.0.1") as connection:
                meeting.send(connection, {"index": 1})
                connection.send_bytes(pickle.dumps({"index": 2}))
                assert done.wait(30)
    assert heard == [{"index": 1}] and not invitation.exists()


def test_a_list_of_nodes_expands_as_scontrol_does():
    assert expand_node_list("gpu[08-10,12],big1,r[1-2]n[1-2]") == [
        *("gpu08", "gpu09", "gpu10", "gpu12", "big1"),
        *("r1n1", "r1n2", "r2n1", "r2n2"),
    ]


def only_plug_ins(_):
    sys.path.append(os.environ["SITE"])
    training.benchmarks = dict


@pytest.mark.slow
def test_installed_plug_ins_train_and_a_broken_one_blames_no_node(qualify, tmp_path):
    site = write_example(tmp_path).parent
    (site / "crashes.py").write_text("import os; os._exit(7)")
    (site / "fails.py").write_text("1 / 0")
    for entry in [("mine", "mine_benchmark"), ("crashes", "crashes"), ("fails", "fails"), ("resnet", "clashes")]:
        register(site, *entry)
    status, result = qualify(2, "--only", "training", before=only_plug_ins, SITE=site)
    assert (status, errors(result)) == (0, [])
    assert [(each.config, each.nodes) for each in result.scaling] == [("mine", 1), ("mine", 2)]
    clash, crash, failure = (each.message for each in result.findings if "left out" in each.message)
    assert "the name resnet belongs" in clash and crash.startswith("crashes") and "fails.py:1: ZeroDiv" in failure


@pytest.mark.slow
def test_a_flag_picks_the_benchmarks(qualify, tmp_path, capsys):
    status, result = qualify(1, "--only", "training", "--benchmark", write_example(tmp_path))
    assert status == 0 and [each.config for each in result.scaling] == ["mine_benchmark.py"]
    for name in ("absent", "absent.py"):
        assert main(["qualify", "--benchmark", name, "--out", str(tmp_path / "other")]) == 2
        assert f"--benchmark {name} must be one of" in capsys.readouterr().err
