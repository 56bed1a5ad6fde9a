"""The callback for Lightning, with the real library."""

import math
import pickle
import signal

import lightning
import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from mlperf_train.api import LightningLog
from tests.support.own_loops import GOAL, ending, evaluated_at, example, hyperparameters, new_log, only_log

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
ROWS = torch.ones(20, 1)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Module(lightning.LightningModule):
    def __init__(self, qualities, width=3, token="secret"):
        super().__init__()
        self.save_hyperparameters("width", "token")
        self.layer, self.qualities, self.seen, self.fault = torch.nn.Linear(1, 1), iter(qualities), 0, lambda: 1

    def training_step(self, batch):
        self.seen += len(batch)
        return self.layer(batch).square().mean() * self.fault()

    def validation_step(self, batch):
        self.log("accuracy", 1.0 if self.trainer.sanity_checking else float(next(self.qualities)))

    def configure_optimizers(self):
        groups = [{"params": self.layer.weight}, {"params": self.layer.bias, "weight_decay": 0}]
        optimizer = torch.optim.SGD(groups, 0.1, weight_decay=0.5)
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer)]


def timed(folder, goal=None, **arguments):
    callback = pickle.loads(pickle.dumps(LightningLog(folder, **GOAL | (goal or {}))))  # ddp_spawn pickles it.
    return lightning.Trainer(callbacks=[callback], accelerator="cpu", **QUIET | {"max_epochs": 4} | arguments)


def fit(trainer, module, loader=None, **options):
    trainer.fit(module, loader or DataLoader(ROWS, 8), DataLoader(ROWS, 20), **options)
    return module


def test_the_example_reaches_its_target(tmp_path):
    example("with_lightning")["main"](tmp_path, "5")
    assert ending(tmp_path) == "success" and hyperparameters(tmp_path)["lr"] == 0.01
    assert [only_log(tmp_path).value(key) for key in ("global_batch_size", "seed")] == [16, 5]


@pytest.mark.parametrize(
    ("arguments", "batch", "samples"),
    [
        ({}, 8, [20, 40]),
        ({"accumulate_grad_batches": 2}, 16, [20, 40]),
        ({"val_check_interval": 2, "check_val_every_n_epoch": None}, 8, [16, 28]),
        ({"limit_train_batches": 1}, 8, [8, 16]),
    ],
)
def test_it_counts_the_samples_that_the_model_saw_and_stops_at_the_target(tmp_path, arguments, batch, samples):
    module = fit(timed(tmp_path, **arguments), Module([0.5, 1]))
    assert (ending(tmp_path), evaluated_at(tmp_path), module.seen) == ("success", samples, samples[-1])
    assert only_log(tmp_path).value("global_batch_size") == batch


def test_the_hyperparameters_are_the_optimizers_the_modules_numbers_and_the_users(tmp_path):
    fit(timed(tmp_path, {"hyperparameters": {"opt_name": "mine"}}), Module([1]))
    expected = {"width": 3, "opt_name": "mine", "opt_base_learning_rate": 0.1, "opt_weight_decay": [0.5, 0]}
    assert hyperparameters(tmp_path).items() >= expected.items()
    assert "secret" not in only_log(tmp_path).path.read_text()


def test_only_validations_within_a_real_fit_count(tmp_path):
    trainer, module = timed(tmp_path, max_epochs=1), Module([1, 1, 0.5, 1])
    fit(timed(tmp_path, fast_dev_run=True), module)
    trainer.validate(module, DataLoader(ROWS, 20))
    fit(trainer, module)
    trainer.validate(module, DataLoader(ROWS, 20))
    assert (ending(tmp_path), evaluated_at(tmp_path)) == ("target_missed: target missed", [20])


def test_a_loader_without_a_batch_size_needs_one_given(tmp_path):
    loader = DataLoader(ROWS.split(10), batch_size=None)
    with pytest.raises(ValueError, match="pass global_batch_size="):
        fit(timed(tmp_path), Module([1]), loader)
    fit(timed(tmp_path, {"global_batch_size": 10}), Module([1]), loader)
    assert evaluated_at(tmp_path) == [20]


@pytest.mark.parametrize(
    ("fault", "raised", "expected"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "error: division by zero"),
        (lambda: signal.raise_signal(signal.SIGTERM) or 1, SIGTERMException, "signal: stopped by SIGTERM"),
    ],
)
def test_a_failure_ends_the_log_and_lightning_still_handles_it(tmp_path, fault, raised, expected):
    module, before = Module([]), signal.getsignal(signal.SIGTERM)
    module.fault = fault
    # Lightning finds the outer log's handler, and calls it after its own.
    with pytest.raises(raised), new_log(tmp_path / "outer"):
        fit(timed(tmp_path / "inner"), module)
    assert ending(tmp_path / "inner") == ending(tmp_path / "outer") == expected
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)] == [before, signal.SIG_DFL]


def test_a_loss_of_nan_stops_the_training(tmp_path):
    module = Module([1])
    module.fault = lambda: math.nan
    assert fit(timed(tmp_path), module).seen == 20 and ending(tmp_path).startswith("diverged: the loss is nan")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"goal": {"metric": "f1"}}, "metric f1; it has accuracy"), ({"limit_val_batches": 0}, "needs evaluations")],
)
def test_a_training_that_cannot_be_timed_is_refused(tmp_path, arguments, words):
    with pytest.raises(ValueError, match=words):
        fit(timed(tmp_path, **arguments), Module([1]))


def test_a_training_that_is_too_short_for_an_evaluation_says_so(tmp_path, capsys):
    fit(timed(tmp_path, check_val_every_n_epoch=9), Module([]))
    assert "before its first evaluation" in capsys.readouterr().err and ending(tmp_path) != "success"


def test_a_continued_training_stops_at_the_target_and_gets_no_log(tmp_path, capsys):
    first = timed(tmp_path / "logs", max_epochs=1)
    fit(first, Module([0.5]))
    first.save_checkpoint(tmp_path / "saved.ckpt")
    assert fit(timed(tmp_path / "logs"), Module([1]), ckpt_path=tmp_path / "saved.ckpt").seen == 20
    assert ending(tmp_path / "logs") != "success" and "continues an earlier one" in capsys.readouterr().err
