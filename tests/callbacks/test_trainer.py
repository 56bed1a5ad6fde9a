"""The callback for transformers' Trainer, with the real library."""

import math
import sys
from importlib import import_module

import pytest
import torch
from transformers import Trainer, TrainingArguments

from mlperf_train.api import log_trainer
from tests.support.own_loops import GOAL, ending, evaluated_at, example, hyperparameters, only_log

pytestmark = pytest.mark.slow
ROWS = [{"x": torch.ones(1), "labels": 1.0}] * 20


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen, self.fault = 0, lambda: 1

    def forward(self, x, labels):
        self.seen += len(x) * self.training
        output = super().forward(x)
        return {"loss": (output - labels).square().mean() * self.fault(), "logits": output}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS * 2)


def timed(folder, qualities, *, goal=None, parts=None, **arguments):
    usual = {"eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": 4, "disable_tqdm": True}
    settings, results = TrainingArguments(folder / "out", use_cpu=True, **usual | arguments), iter(qualities)
    parts = {"train_dataset": ROWS, "eval_dataset": ROWS[:8]} | (parts or {})
    trainer = Trainer(Model(), settings, compute_metrics=lambda _: {"accuracy": next(results)}, **parts)
    log_trainer(trainer, folder / "logs", **GOAL | (goal or {}))
    return trainer


def test_the_example_reaches_its_target(tmp_path):
    example("with_trainer")["main"](tmp_path)
    expected = {"opt_name": "adamw", "opt_base_learning_rate": 3e-3, "lr_scheduler_type": "linear", "max_steps": 375}
    assert ending(tmp_path) == "success" and hyperparameters(tmp_path).items() >= expected.items()
    assert [only_log(tmp_path).value(key) for key in ("global_batch_size", "seed")] == [16, 0]


@pytest.mark.parametrize(
    ("arguments", "batch", "samples"),
    [
        ({}, 8, [20, 40]),
        ({"gradient_accumulation_steps": 2, "logging_steps": 1}, 16, [20, 40]),
        ({"gradient_accumulation_steps": 3, "dataloader_drop_last": True}, 24, [16, 32]),
        ({"eval_strategy": "steps", "eval_steps": 2, "logging_strategy": "epoch"}, 8, [16, 28]),
        (
            {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 9, "parts": {"train_dataset": Stream()}},
            8,
            [16, 32],
        ),
    ],
)
def test_it_counts_the_samples_that_the_model_saw_and_stops_at_the_target(tmp_path, arguments, batch, samples):
    trainer, logs = timed(tmp_path, [0.5, 0.9, 0, 0], **arguments), tmp_path / "logs"
    trainer.train()
    assert (ending(logs), evaluated_at(logs), trainer.model.seen) == ("success", samples, samples[-1])
    assert only_log(logs).value("global_batch_size") == batch


def test_evaluations_before_and_after_the_training_do_not_count(tmp_path):
    trainer = timed(tmp_path, [1, 1, 0.5, 1], eval_on_start=True, num_train_epochs=1)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    assert (ending(tmp_path / "logs"), evaluated_at(tmp_path / "logs")) == ("target_missed: target missed", [20])


def test_the_metric_may_be_that_of_one_of_several_sets(tmp_path):
    sets = {"eval_dataset": dict.fromkeys("abc", ROWS[:2])}
    timed(tmp_path, [1, 0, 1, 0, 1, 0], goal={"metric": "eval_b_accuracy"}, parts=sets).train()
    assert (ending(tmp_path / "logs"), evaluated_at(tmp_path / "logs")) == ("success", [20, 40])


def test_an_exception_ends_the_log_at_once(tmp_path):
    trainer = timed(tmp_path, [0.5])
    trainer.model.fault = lambda: 1 / (trainer.model.seen < 30)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert ending(tmp_path / "logs") == "error: division by zero"


def test_a_loss_of_nan_stops_the_training(tmp_path):
    trainer = timed(tmp_path, [], logging_steps=1, logging_nan_inf_filter=False)
    trainer.model.fault, trainer.compute_metrics = lambda: math.nan, None
    trainer.train()
    assert (ending(tmp_path / "logs"), trainer.model.seen) == ("diverged: the loss is nan after 8 samples", 8)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"goal": {"metric": "f1"}}, "metric eval_f1; it has eval_loss, eval_accuracy"),
        ({"goal": {"metric": "f1"}, "num_train_epochs": 1}, "metric eval_f1"),
        ({"eval_strategy": "no"}, "set eval_strategy"),
        ({"auto_find_batch_size": True}, "set a batch size"),
        ({"goal": {"target": None}}, "target must be"),
    ],
)
def test_a_training_that_cannot_be_timed_is_refused(tmp_path, arguments, words):
    with pytest.raises(ValueError, match=words):
        timed(tmp_path, [0.5], **arguments).train()


def test_a_continued_training_stops_at_the_target_and_gets_no_log(tmp_path, capsys):
    first = timed(tmp_path, [0.5, 1], save_strategy="epoch", num_train_epochs=1)
    first.train()
    first.train()
    resumed = timed(tmp_path, [1])
    resumed.train(resume_from_checkpoint=True)
    assert (ending(tmp_path / "logs"), resumed.state.global_step) == ("target_missed: target missed", 6)
    assert capsys.readouterr().err.count("continues an earlier one") == 2


@pytest.mark.parametrize(
    ("name", "module", "libraries"),
    [
        ("log_trainer", "trainer", ["transformers"]),
        ("LightningLog", "lightning", ["lightning.pytorch", "pytorch_lightning"]),
    ],
)
def test_a_missing_library_is_named(monkeypatch, name, module, libraries):
    for library in (*libraries, "torch"):
        monkeypatch.setitem(sys.modules, library, None)
    for ours in (f"callbacks.{module}", "callbacks.timer", "loop.torch_ranks"):
        monkeypatch.delitem(sys.modules, f"mlperf_train.{ours}", raising=False)
    with pytest.raises(ImportError, match=f"{name} needs .*: pip install"):
        getattr(import_module("mlperf_train.api"), name)
