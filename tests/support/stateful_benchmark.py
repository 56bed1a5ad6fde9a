"""A user's benchmark that keeps state in every place that a checkpoint must cover."""

import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from mlperf_train.api import Benchmark, Facts, Settings


class StatefulSettings(Settings):
    facts = Facts("stateful", metric="error", higher_is_better=False, target=-1, runs=3)
    nexp: int = 1
    lr: float = 0.01
    batchsize: int = 8
    max_steps: int | None = 6
    eval_steps: int | None = 3
    num_workers: int | None = 0
    device: str = "cpu"
    method: str = "NAdam"
    noise: bool = True


class Odd(torch.optim.Optimizer):
    """It keeps state in its groups, beside its weights' and in containers."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "steps": 0, "squash": torch.tanh})

    @torch.no_grad()
    def step(self):
        self.state["total"] = self.state.get("total", np.float32(1)) * np.float32(1.1)
        for group in self.param_groups:
            group["steps"] += 1
            for weight in (each for each in group["params"] if each.grad is not None):
                history = self.state[weight].setdefault("history", [])
                history[:] = [*history[-1:], weight.grad.clone()]
                weight -= group["lr"] * group["squash"](sum(history)) * float(self.state["total"]) / group["steps"]


class Net(nn.Module):
    def __init__(self, noise, averages):
        super().__init__()
        self.noise, self.averages, self.calls = noise, averages, 0
        normalise = nn.BatchNorm1d(7) if noise else nn.LayerNorm(7)
        layers = nn.Linear(3, 7), normalise, nn.Tanh(), nn.Dropout(0.2 * noise), nn.Linear(7, 1)
        self.layers, self.frozen, self.unused = nn.Sequential(*layers), nn.Linear(3, 3), nn.Linear(2, 2)
        self.frozen.requires_grad_(False).weight.add_(float(os.environ.get("SHIFT_FROZEN", 0)))
        self.average = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("drift", torch.zeros(()), persistent=False)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        if self.training and self.noise:
            self.calls += 1
            self.drift += 0.01
            if self.averages:
                self.average.data.lerp_(self.layers[-1].bias.data, 0.5)
            x = x + 0.1 * (random.random() + np.random.normal()) + self.drift + 0.01 * self.calls
        return self.layers(self.frozen(x))[:, 0] + self.average


class Stateful(Benchmark):
    def datasets(self):
        x = torch.randn(80 + int(os.environ.get("MORE_ROWS", 0)), 3) + float(os.environ.get("SHIFT_DATA", 0))
        return TensorDataset(x[:64], x[:64].sum(1)), TensorDataset(x[64:], x[64:].sum(1))

    def model(self):
        return Net(self.settings.noise, averages=self.settings.sharding == "none")

    def build_optimizer(self, model):
        method, parameters = self.settings.method, [each for each in model.parameters() if each.requires_grad]
        return Odd(parameters) if method == "Odd" else getattr(torch.optim, method)(parameters, lr=self.settings.lr)

    def sample_losses(self, model, batch):
        return F.mse_loss(model(batch["inputs"]).float(), batch["targets"], reduction="none")

    def sample_metrics(self, model, batch):
        return (model(batch["inputs"]) - batch["targets"]).abs()


SETTINGS, BENCHMARK = StatefulSettings, Stateful
