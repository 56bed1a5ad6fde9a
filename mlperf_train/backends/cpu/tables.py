"""Embedding tables on native.c's loops, which read each row once and make no copy of it."""

import torch
from torch import Tensor

from mlperf_train.backends.cpu import native
from mlperf_train.ops.adagrad import Bags, TableKernels


class NativeTableKernels(TableKernels):
    def pool(self, weights: Tensor, keys: Tensor, bags: Bags, dtype: torch.dtype) -> Tensor:
        sums = torch.empty(len(keys), bags.number, weights.shape[1], dtype=dtype)
        native.pool_rows(weights, keys, bags.starts, sums)
        return sums

    def update(
        self,
        weights: Tensor,
        squares: Tensor,
        keys: Tensor,
        bags: Bags,
        gradients: Tensor,
        scale: float,
        rate: Tensor,
        epsilon: float,
    ) -> None:
        native.adagrad_rows(weights, squares, keys, bags.of_column, gradients, scale, float(rate), epsilon)
