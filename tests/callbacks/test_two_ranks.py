"""A plain loop, Trainer and Lightning on two real ranks. One pair of processes does it all, since imports are slow."""

import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch.distributed as dist

from tests.callbacks import test_lightning, test_trainer
from tests.support.own_loops import ending, evaluated_at, example, new_log, only_log
from tests.support.ranks import _CONTEXT


def join_group(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)


def plain_loops(rank, folder):
    with new_log(folder / "plain", target=0.1 + 1e-12) as log:  # Nothing tells this process its rank yet.
        join_group(rank, folder / "first")
        time.sleep(0.3 * rank)
        (folder / f"ready{rank}").touch()
        log.start()
        assert (folder / "ready1").exists()
        assert not log.evaluated([0.1, 1][rank], samples=8)
        assert log.evaluated([0.1 + 1e-12, None][rank], samples=16)
        dist.destroy_process_group()
    join_group(rank, folder / "second")
    signal.signal(signal.SIGTERM, lambda *_: None)
    with new_log(folder / "signalled") as log:
        log.start()
        for signalled in (1, 0):
            if rank == signalled:
                signal.raise_signal(signal.SIGTERM)
            assert log.evaluated(0, samples=8) == (signalled == 0)


def libraries(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", CUDA_VISIBLE_DEVICES="")
    trainer = test_trainer.timed(folder / "trainer", [[0.5, 1], [1, 0]][rank], per_device_train_batch_size=5)
    trainer.train()
    assert trainer.model.seen == 20
    module = test_lightning.fit(test_lightning.timed(folder / "lightning", devices=2), test_lightning.Module([0.5, 1]))
    assert module.seen == 20
    with pytest.raises(ValueError, match="sync_dist=True"):
        test_lightning.fit(test_lightning.timed(folder / "unsynced", devices=2), test_lightning.Module([1 - rank]))
    for name in ("with_trainer", "with_lightning"):
        example(name)["main"](folder / name)


def be_rank(rank, folder):
    plain_loops(rank, folder)
    libraries(rank, folder)


def start_ranks(folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1")
    ranks = [multiprocessing.get_context("fork").Process(target=be_rank, args=(rank, folder)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


@pytest.mark.slow
def test_rank_0_writes_one_log_and_all_ranks_stop_together(tmp_path):
    parent = _CONTEXT.Process(target=start_ranks, args=[tmp_path])
    parent.start()
    parent.join()
    assert parent.exitcode == 0
    assert evaluated_at(tmp_path / "plain") == [8, 16] and ending(tmp_path / "signalled").startswith("signal")
    assert evaluated_at(tmp_path / "trainer/logs") == evaluated_at(tmp_path / "lightning") == [20, 40]
    for name, batch in {
        "plain": 64,
        "trainer/logs": 10,
        "lightning": 16,
        "with_trainer": 32,
        "with_lightning": 32,
    }.items():
        log = only_log(tmp_path / name)
        assert (ending(tmp_path / name), log.value("global_batch_size")) == ("success", batch)
        assert log.value("devices")["count"] == 2
