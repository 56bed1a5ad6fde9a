"""A regression with its own optimizer, schedule and metric, and with attribute names that the engine uses too."""

from __future__ import annotations

from pathlib import Path

import torch
from table_rows import make_rows
from torch import nn
from torch.utils.data import random_split

from mlperf_train.api import Benchmark, Facts, Settings, WholeSetMetric


class TableSettings(Settings):
    facts = Facts("table", metric="log error", higher_is_better=False, target=-50.0)
    lr: float = 0.05
    batchsize: int = 8
    max_steps: int | None = 5
    eval_steps: int | None = 1
    optimizer: str = "SGD"
    hidden_size: int = 6
    shift: float = -0.5
    squared: bool = True
    notes: Path | None = None


class Network(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(features, width), nn.Dropout()).requires_grad_(False).eval()
        self.body = nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True))
        self.dropout, self.head = nn.Dropout().eval(), nn.Linear(width, 1)
        self.register_buffer("calls", torch.zeros(()))
        self.passes = 0

    def get_extra_state(self):
        return torch.tensor(self.passes)

    def set_extra_state(self, state):
        self.passes = int(state)

    def forward(self, x):
        if self.training:
            self.calls, self.passes = self.calls + 1, self.passes + 1
        return self.head(self.dropout(self.body(self.frozen(x)[:, None])))[:, 0, 0] * (1 if self.training else 1.1)


def log_median(errors):
    return errors.median().log().item()


class Table(Benchmark):
    clip_norm = 0.3

    def datasets(self):
        rows = make_rows(43)
        self.inputs = self.batching = self.order = len(rows[0][0])
        return random_split(rows, [30, 13], torch.Generator().manual_seed(0))

    def model(self):
        torch.manual_seed(1)
        self.model = Network(self.inputs, self.settings.hidden_size)
        return self.model

    def loss(self, errors):
        return errors.square() if self.settings.squared else errors.abs()

    def sample_losses(self, model, batch):
        return self.loss(model(batch["inputs"]) + self.settings.shift - batch["targets"])

    def sample_metrics(self, model, batch):
        return self.sample_losses(model, batch)

    def build_metric(self, backend):
        return WholeSetMetric("log error", backend, log_median)

    def build_optimizer(self, model):
        rate, name = self.settings.lr, self.settings.optimizer
        slow = {"params": [*model.frozen.parameters(), *model.body.parameters()], "lr": rate / 4}
        options = {"SGD": {"momentum": 0.9, "dampening": 0.5}, "Adagrad": {"initial_accumulator_value": 0.1}}
        groups = [slow, {"params": model.head.parameters()}]
        return getattr(torch.optim, name)(groups, lr=rate, weight_decay=0.01, **options.get(name, {}))

    def learning_rate(self, step):
        return self.settings.lr * (1 - step / self.last_step)


SETTINGS, BENCHMARK = TableSettings, Table
