"""Real processes: several ranks, torchrun, and signals."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

from mlperf_train.mllog.reader import read_log
from tests.support.helpers import COMMAND, FAMILIES, NO_DROPOUT, flags, relative_error, run_process
from tests.support.ranks import run_ranks
from tests.support.timed_imports import WATCHED_COMMAND, timed_imports, watch_imports

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_give_the_losses_metric_and_weights_of_one(tiny, train, tmp_path, family):
    """Both runs accumulate micro-batches of the same size. Every evaluation set has an odd size."""
    size = "MINIBS" if "llama" in family else "BATCHSIZE"
    settings = tiny[family] | NO_DROPOUT[family] | ({"IMAGE_SIZE": 48} if family == "resnet" else {})
    whole, half = ({"MBS": 1} if "llama" in family else {"GRADIENT_STEPS": steps} for steps in (4, 2))
    one = train(family, settings | whole | {"SAVE_DIR": tmp_path / "one"})
    halved = settings | half | {size: settings[size] // 2, "SAVE_DIR": tmp_path / "two", "NUM_WORKERS": 1}
    if family == "bert":  # One benchmark shows that the command starts its ranks, and forked ones start sooner.
        two = run_process([family, *flags(halved), "--devices", 2], tmp_path / "logs")
    else:
        two = run_ranks(2, family, halved, tmp_path / "ranks", before=watch_imports)
        assert timed_imports(two) == set()
    assert two.status == (family != "bridgetower") and two.out.count("not comparable") == 1, two.err
    assert two.log().value("eval_samples") % 2 and two.log().value("devices")["count"] == 2
    assert two.curve() == pytest.approx(one.curve(), rel=1e-4)
    expected, found = (load_file(next((tmp_path / name).glob("*.safetensors"))) for name in ("one", "two"))
    for name, tensor in expected.items():
        if torch.equal(found[name], tensor):  # It may be all zeros.
            continue
        if tensor.is_floating_point() and not name.endswith("key.bias"):  # This parameter's gradient is rounding noise.
            assert found[name].equal(tensor) or relative_error(found[name], tensor) < 5e-3, name


def test_under_torchrun_each_rank_has_its_own_dropout(tiny, tmp_path):
    (tmp_path / "spy.py").write_text(
        "import os, pathlib, sys, torch\n"
        "from mlperf_train import cli\n"
        "from mlperf_train.engine.blocks import Blocks\n"
        "block = Blocks._train_block\n"
        "def spy(*arguments):\n"
        "    pathlib.Path(__file__).with_name('seed' + os.environ['RANK']).write_text(str(torch.initial_seed()))\n"
        "    block(*arguments)\n"
        "Blocks._train_block = spy\n"
        "if __name__ == '__main__':\n"
        "    sys.exit(cli.main())\n"
    )
    arguments = ["llama_lora", *flags(tiny["llama_lora"] | {"TARGET": 9, "SEED": ""}), "--runs", 3]
    result = run_process(arguments, tmp_path / "logs", [*TORCHRUN, "--nproc-per-node=2", tmp_path / "spy.py"])
    assert result.status == 0 and result.out.count("time to train") == 1, result.err
    assert result.log().value("global_batch_size") == 8
    assert "DGXNGPU=2\n" in (result.logdir / "config_0.sh").read_text()
    assert (tmp_path / "seed0").read_text() != (tmp_path / "seed1").read_text()


def test_heavy_accumulation_needs_few_file_descriptors_and_nothing_is_imported_on_the_clock(tiny, tmp_path):
    """Unlike a forked rank, this process has only the modules that its own run imports."""
    settings = tiny["bert"] | {"NUM_WORKERS": 1, "BATCHSIZE": 56, "GRADIENT_STEPS": 56}
    settings |= {"CHECKPOINT_DIR": tmp_path / "checkpoints", "CHECKPOINT_EVERY": 2}
    limited = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "bash", *WATCHED_COMMAND]
    result = run_process(["bert", *flags(settings)], tmp_path / "logs", limited)
    assert result.log().records[-1].metadata["reason"] == "target missed" and timed_imports(result) == set()


def test_a_fault_on_every_rank_gives_one_message(tiny, tmp_path, monkeypatch):
    (tmp_path / "my café").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "my café"))  # The ranks rendezvous in this folder.
    arguments = ["bert", *flags(tiny["bert"] | {"DATADIR": tmp_path / "nowhere"}), "--devices", 2]
    run_process(arguments, tmp_path).assert_refused("nowhere")


@contextmanager
def endless_run(tiny, logdir, devices):
    settings = tiny["llama_lora"] | {"MAX_STEPS": 10**6, "NUM_WORKERS": 1, "LOGDIR": logdir, "DGXNGPU": devices}
    command = [*COMMAND, "run", "llama_lora", *flags(settings), "--runs", "2"]
    with (logdir / "err").open("w") as err:
        process = subprocess.Popen(command, stderr=err, start_new_session=True)
    try:
        log, deadline = logdir / "result_0.txt", time.monotonic() + 200
        while not (log.exists() and "eval_stop" in log.read_text()):
            assert process.poll() is None and time.monotonic() < deadline, (logdir / "err").read_text()
            time.sleep(0.05)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_ended_as_aborted(logdir):
    log = read_log(logdir / "result_0.txt")
    assert log.all("run_stop") == log.records[-1:] and log.records[-1].metadata["status"] == "aborted"
    assert "Traceback" not in (logdir / "err").read_text() and not (logdir / "result_1.txt").exists()


@pytest.mark.parametrize(
    ("devices", "number", "send"),
    [
        (1, signal.SIGINT, os.killpg),
        (1, signal.SIGTERM, os.killpg),
        (2, signal.SIGINT, os.killpg),
        (2, signal.SIGTERM, os.kill),
    ],
)
def test_a_signal_ends_in_an_aborted_run_stop(tiny, tmp_path, devices, number, send):
    with endless_run(tiny, tmp_path, devices) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        assert process.wait(60) == 128 + number
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(family, 10)[1])
    assert_ended_as_aborted(tmp_path)


def test_a_killed_launcher_ends_its_ranks_and_their_workers(tiny, tmp_path):
    with endless_run(tiny, tmp_path, 2) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert len(family) == 6
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(family, 30)[1])
    assert_ended_as_aborted(tmp_path)
    assert (tmp_path / "err").read_text().count("the launcher has ended") == 1


def test_two_pods_each_start_two_ranks_that_join(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "4"}
    job |= {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2"}
    command = [*COMMAND, "run", "llama31", *flags(tiny["llama31"] | {"TARGET": 99, "LOGDIR": tmp_path})]
    pods = [subprocess.Popen(command, env=os.environ | job | {"RANK": pod, "PET_NODE_RANK": pod}) for pod in "01"]
    try:
        assert [pod.wait(400) for pod in pods] == [0, 0]
    finally:
        for pod in pods:
            pod.kill()
    [log] = map(read_log, tmp_path.glob("result_*"))
    assert log.value("global_batch_size") == 4 * tiny["llama31"]["MINIBS"]


def test_a_killed_rank_ends_the_run(tiny, tmp_path):
    with endless_run(tiny, tmp_path, 2) as process:
        next(child for child in psutil.Process(process.pid).children() if child.environ()["RANK"] == "1").kill()
        assert process.wait(60) != 0
    assert_ended_as_aborted(tmp_path)
    assert "rank 1 was killed by SIGKILL, as when memory runs out" in (tmp_path / "err").read_text()


def test_a_killed_worker_ends_the_run(tiny, tmp_path):
    with endless_run(tiny, tmp_path, 1) as process:
        psutil.Process(process.pid).children()[0].kill()
        assert process.wait(60) == 2
    assert_ended_as_aborted(tmp_path)


def test_a_killed_run_keeps_its_log(tiny, tmp_path):
    with endless_run(tiny, tmp_path, 1):
        pass
    log = read_log(tmp_path / "result_0.txt")
    assert log.first("eval_accuracy") and not log.first("run_stop") and not log.damage


def test_ctrl_c_while_the_process_exits_prints_no_traceback():
    script = "import atexit, signal, mlperf_train.cli as c; atexit.register(signal.raise_signal, 2); c.main()"
    process = subprocess.run([sys.executable, "-c", script, "run", "no such config"], capture_output=True, text=True)
    assert process.returncode == -signal.SIGINT and "KeyboardInterrupt" not in process.stderr
