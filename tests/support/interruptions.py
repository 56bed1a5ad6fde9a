"""Interrupt runs, and compare what follows with an unbroken run."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from mlperf_train.engine.checkpoints import store
from mlperf_train.engine.checkpoints.saver import Saver
from mlperf_train.engine.progress import Progress
from tests.support.helpers import ROOT, Result
from tests.support.ranks import run_ranks

STATEFUL = str(ROOT / "tests/support/stateful_benchmark.py")


@dataclass
class Trained:
    result: Result
    losses: dict[int, float]
    weights: dict[str, torch.Tensor]

    @property
    def evaluations(self):
        return {each.metadata["samples_count"]: each.value for each in self.result.log().all("eval_accuracy")}


def weights_in(folder):
    """Batch norm's count of micro-batches is left out, since it depends on the layout."""
    saved = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    return {name: each for name, each in saved.items() if each.is_floating_point()}


def record_losses(path, patch=setattr):
    """Append rank 0's loss at every step to a file."""

    def trained(self, step, loss, *_):
        if self._shown:
            with path.open("a") as file:
                file.write(f"{step} {loss!r}\n")

    patch(Progress, "trained", trained)


def recorded_losses(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [(int(step), float(loss)) for step, loss in map(str.split, lines)]


def _watch(folder, left, step, before, patch=setattr):
    """Copy to `left` what a kill would leave just after the only checkpoint, of `step`, and let the run go on."""
    publish = store.publish

    def publish_and_copy(draft, manifest):
        path = publish(draft, manifest)
        for name in ("checkpoints", "logs"):
            shutil.copytree(folder / name, left / name, ignore=shutil.ignore_patterns("*.partial"))
        return path

    _follow(folder, before, patch)
    patch(store, "publish", publish_and_copy)
    patch(Saver, "is_due", lambda _, at: at == step)


def _follow(folder, before, patch=setattr):
    if before:
        before()
    record_losses(folder / "losses", patch)


def _trained(result, folder):
    assert result.status in (0, 1) and "Traceback" not in result.err, result.err
    return Trained(result, dict(recorded_losses(folder / "losses")), weights_in(folder / "saved"))


def _places(folder):
    return {"CHECKPOINT_DIR": folder / "checkpoints", "SAVE_DIR": folder / "saved", "CHECK_FAST_PATHS": 0}


@dataclass
class Interrupter:
    """`train` is the fixture. With `ranks`, a run has processes of its own, each of which first calls `before`."""

    folder: Path
    train: object
    monkeypatch: object

    def unbroken(self, name, settings, ranks=0, step=2, before=None):
        self.step, self.left, folder = step, self.folder / "left", self.folder / "unbroken"
        settings = settings | {"CHECKPOINT_EVERY": step + 1}  # One step runs during the write, and the next one waits.
        return self._run(name, settings, ranks, folder, folder, partial(_watch, folder, self.left, step, before))

    def resumed(self, name, settings, ranks=0, before=None):
        folder = self.folder / f"resumed-{len(list(self.folder.iterdir()))}"
        shutil.copytree(self.left, folder)
        hook = partial(_follow, folder, before)
        trained = self._run(name, settings | {"CHECKPOINT_EVERY": 1000}, ranks, folder, folder / "ranks", hook)
        assert trained.result.log().first("run_resume").metadata["step"] == self.step
        return trained

    def _run(self, name, settings, ranks, folder, of_ranks, hook):
        settings = settings | _places(folder)
        if ranks:
            options = {"before": hook, "imports": ("deepspeed",) * ("zero" in settings.get("SHARDING", ""))}
            result = run_ranks(ranks, name, settings, of_ranks, "--set", f"LOGDIR={folder / 'logs'}", **options)
            result.logdir = folder / "logs"
            return _trained(result, folder)
        with self.monkeypatch.context() as patch:
            hook(patch.setattr)
            return _trained(self.train(name, settings, logdir=folder / "logs"), folder)

    def assert_exact(self, name, settings, ranks=0, step=2, before=None):
        whole = self.unbroken(name, settings, ranks, step, before)
        self.assert_alike(self.resumed(name, settings, ranks, before), whole, tolerance=0)

    def assert_alike(self, resumed, whole, tolerance):
        later = {step: loss for step, loss in whole.losses.items() if step > self.step}
        assert len(later) > 1 and whole.weights
        for pair in (resumed.losses, later), (resumed.evaluations, whole.evaluations), (resumed.weights, whole.weights):
            torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance)
