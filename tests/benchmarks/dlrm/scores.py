"""Scores for the tests of the AUC."""

import torch

from mlperf_train.benchmarks.dlrm.auc import Auc
from mlperf_train.parallel.world import World


def scored(count, share, levels, seed=0):
    """Return scores with ties, from 0 to 1 inclusive, labels, and which rows are not padding."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(count, generator=generator) < share).float()
    scores = ((torch.rand(count, generator=generator) + 0.3 * labels).clamp(max=1) * levels).round() / levels
    return scores, labels, torch.rand(count, generator=generator) < 0.9


def auc_of(scores, labels, real, world=None):
    metric = Auc("AUC")
    for batch in zip(*(each.split(1000) for each in (scores, labels, real)), strict=True):
        metric.update(batch[:2], batch[2])
    return metric.compute(world or World())["AUC"]
