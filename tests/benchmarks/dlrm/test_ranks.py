"""Tables that are divided among real ranks. Each rank imports this file, so it imports nothing slow at the top."""

import os
import shutil
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.benchmarks.dlrm import auc, tables
from mlperf_train.benchmarks.dlrm.settings import DlrmSettings
from mlperf_train.commands.layout_check import compare_with_one_device
from mlperf_train.engine.blocks import Blocks
from mlperf_train.mllog.reader import read_log
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import launcher_placement
from mlperf_train.parallel.world import World, connected
from tests.benchmarks.dlrm import plain
from tests.benchmarks.dlrm.scores import auc_of, scored
from tests.support.clicks import write_tiny_clicks
from tests.support.graph_stand_in import record_on_the_cpu
from tests.support.helpers import flags, relative_error, settings_of
from tests.support.ranks import fork_ranks, run_ranks

pytestmark = pytest.mark.slow


def saved(folder):
    weights, rows = plain.load_saved(folder)
    return [*weights.values(), *rows]


def check_tables(world, rows, lookups, width, folder):
    """Compare with the same tables on one rank. The gradients are near epsilon, so their scale shows."""
    backend, pair = CpuBackend(DlrmSettings(precision="fp32"), world.placement), []
    for where in (world, World()):
        torch.manual_seed(0)
        pair.append(tables.Tables(rows, lookups, width, backend))
        pair[-1].place(where)
    divided, whole = pair
    assert divided.weights.shape[1] < width
    for _ in range(2):
        for _ in range(2):
            indices = torch.randint(1000, (world.size * 5, sum(lookups)), dtype=torch.int32)
            gradient, own = 1e-8 * torch.randn(len(indices), len(rows) * width), slice(world.rank, None, world.size)
            found, expected = divided(indices[own]), whole(indices)
            torch.testing.assert_close(found, expected[own])
            found.backward(gradient[own])
            expected.backward(gradient)
        for each in pair:
            each.update(0.5, torch.tensor(0.1), {"epsilon": 1e-8})
    torch.testing.assert_close(dict(divided.whole_tensors()), dict(whole.whole_tensors()))

    sizes, exchange = [], divided._exchange
    divided._exchange = lambda *arguments: sizes.append((result := exchange(*arguments)).numel()) or result
    divided.save(folder)
    assert max(sizes) == (tables.BLOCK_ROWS * width if world.rank == 0 else 0)
    with pytest.raises(OSError) if world.rank == 0 else nullcontext():  # No rank is left waiting.
        divided.save(folder / "0.npy/below a file")


def check_the_parts(folder, aucs):
    tables.BLOCK_ROWS = 16
    with connected(launcher_placement(), "gloo", torch.device("cpu")) as world:
        check_tables(world, [50, 3, 400, 17], [2, 1, 7, 3], 32, folder / "four")
        check_tables(world, [50], [2], 16, folder / "one")  # One rank holds nothing.
        gathered, gather = [], auc.all_gather
        auc.all_gather = lambda whole, own: gathered.append(len(whole)) or gather(whole, own)
        for share, expected in aucs.items():
            scores, labels, real = scored(9600, share, 200)
            for order in (torch.arange(9600), labels.argsort()):  # In the second, a rank has one class only.
                gathered.clear()
                found = auc_of(*(each[order].chunk(world.size)[world.rank] for each in (scores, labels, real)), world)
                assert found == pytest.approx(expected, abs=1e-12)
                assert max(gathered) == 9600 / 32 and (share == 0.5 or sum(gathered) < 960)
        for precision in ("fp32", "bf16"):  # A GPU job makes this comparison before its first run.
            changes = {"DEVICE": "cpu", "PRECISION": precision, "DGXNGPU": world.size, "GRADIENT_REDUCTION": "bf16"}
            settings = settings_of("dlrm/DGXH100", changes)
            backend, mesh = CpuBackend(settings, world.placement), Mesh(settings.layout(world.size), replica=world.rank)
            error, tolerance, _ = compare_with_one_device(settings, backend, world, mesh)
            assert error < tolerance / 2
    sys.exit(0)


def test_three_ranks_give_the_sums_updates_and_auc_of_one(tmp_path):
    from sklearn.metrics import roc_auc_score

    cases = {share: scored(9600, share, 200) for share in (0.03, 0.5, 0.97)}
    aucs = {share: roc_auc_score(labels[real], scores[real]) for share, (scores, labels, real) in cases.items()}
    result = fork_ranks(3, [], tmp_path / "ranks", partial(check_the_parts, tmp_path, aucs))
    assert result.status == 0 and "Traceback" not in result.err, result.err


@pytest.mark.parametrize("fast", [False, True], ids=["DDP", "the fast path"])
def test_the_tables_gradient_has_the_scale_of_one_rank(tiny, train, tmp_path, monkeypatch, fast):
    """With a large epsilon, an update is proportional to its gradient. Both ways of summing gradients must agree."""
    settings = tiny["dlrm"] | {"LR": 10}
    monkeypatch.setattr("mlperf_train.benchmarks.dlrm.benchmark.EPSILON", 100.0)
    train("dlrm", settings | {"SAVE_DIR": tmp_path / "start", "LR": 1e-30})
    train("dlrm", settings | {"SAVE_DIR": tmp_path / "one"})
    changes = {"BATCHSIZE": 8, "GRADIENT_STEPS": 2, "SAVE_DIR": tmp_path / "two"}
    changes |= {"CUDA_GRAPHS": 1, "GRADIENT_REDUCTION": "bf16", "DEVICE": "auto"} if fast else {}
    result = run_ranks(2, "dlrm", settings | changes, tmp_path / "ranks", before=partial(linear, tmp_path, fast))
    assert result.status == 1 and "Traceback" not in result.err, result.err
    for start, one, two in zip(*(saved(tmp_path / name) for name in ("start", "one", "two")), strict=True):
        assert relative_error(two - start, one - start) < 0.05
    assert not fast or (tmp_path / "rank1").read_text().split("run_start")[1].split() == ["replay0"] * 4


def linear(folder, with_graphs):
    from mlperf_train.benchmarks.dlrm import benchmark

    benchmark.EPSILON = 100.0
    if with_graphs:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        record_on_the_cpu(folder)


def small_blocks(last_step=None):
    tables.BLOCK_ROWS, evaluate = 64, Blocks._evaluate
    Blocks._evaluate = lambda run, *rest: os._exit(9) if run.step == last_step else evaluate(run, *rest)


def test_a_run_resumes_exactly_and_on_another_number_of_ranks(tiny, tmp_path):
    """Step 3 waits for the checkpoint of step 2, and the kill comes before the next one begins."""
    settings = tiny["dlrm"] | write_tiny_clicks(tmp_path / "clicks", (144, 41)) | {"EVALS_PER_EPOCH": 3}

    def run(ranks, name, last_step=None):
        places = {each: tmp_path / "run" / each for each in ("LOGDIR", "SAVE_DIR", "CHECKPOINT_DIR")}
        arguments = ["run", "dlrm", *flags(settings | places | {"BATCHSIZE": 24 // ranks, "CHECKPOINT_EVERY": 3})]
        result = fork_ranks(ranks, arguments, tmp_path / name, partial(small_blocks, last_step))
        assert result.status == (9 if last_step else 1), result.err
        return places

    expected = saved(run(2, "whole")["SAVE_DIR"])
    shutil.rmtree(tmp_path / "run")
    run(2, "killed", last_step=4)
    shutil.copytree(tmp_path / "run", tmp_path / "after the kill")
    for name, ranks in {"same": 2, "more": 3, "one": 1}.items():
        shutil.rmtree(tmp_path / "run")
        shutil.copytree(tmp_path / "after the kill", tmp_path / "run")
        places = run(ranks, name)
        assert read_log(places["LOGDIR"] / "result_0.txt").first("run_resume").metadata["step"] == 2
        for found, right in zip(saved(places["SAVE_DIR"]), expected, strict=True):
            assert torch.equal(found, right) if name == "same" else relative_error(found, right) < 1e-4
