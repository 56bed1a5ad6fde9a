"""The optimizers for shards give what the plain ones give after clipping."""

import copy

import pytest
import torch
from torch._inductor import metrics

from mlperf_train.ops.optim import Lamb
from mlperf_train.ops.shard_optim import ShardAdamW, ShardLamb
from mlperf_train.parallel.buckets import Bucket
from mlperf_train.parallel.model_shard import Axis
from tests.support.helpers import relative_error

RATES = (0.5, 0.1, 0.9)
FACTOR = 0.3
HOW = [
    ("cpu", False),
    pytest.param("cpu", True, marks=pytest.mark.slow),
    pytest.param("cuda", True, marks=pytest.mark.gpu),
]


def weights_on(device):
    torch.manual_seed(0)
    tensors = [torch.randn(40, 50), 30 * torch.randn(5, 6), torch.zeros(3, 3), torch.randn(7)]
    return [torch.nn.Parameter(tensor.to(device)) for tensor in tensors]


def steps(plain, weights, ours, compiles):
    """Take each step with the plain optimizer, and yield its gradients in bf16."""
    torch.compiler.reset()
    for module in ours.passes * compiles:
        module.compile(fullgraph=True, dynamic=False)
    for rate in RATES:
        gradients = [(torch.randn_like(weight) * 1e-5).bfloat16() for weight in weights]  # Epsilon matters here.
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.float() * FACTOR
        for group in plain.param_groups + ours.param_groups:
            group["lr"] = rate
        plain.step()
        yield gradients


@pytest.mark.parametrize(("device", "compiles"), HOW)
def test_adamw_matches_torchs_and_finds_each_largest_value(device, compiles):
    theirs = weights_on(device)[: 1 if compiles else None]
    weights, metrics.generated_kernel_count = copy.deepcopy(theirs), 0
    plain, wrapped = (
        torch.optim.AdamW(each, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1) for each in (theirs, weights)
    )
    ours = ShardAdamW(wrapped)
    for gradients in steps(plain, theirs, ours, compiles):
        largest = ours.update(dict(zip(weights, gradients, strict=True)), torch.tensor(FACTOR, device=device))
        assert max(map(relative_error, weights, theirs)) < 1e-5
        assert [largest[weight] for weight in weights] == [weight.abs().max() for weight in weights]
    if device == "cuda":
        assert metrics.generated_kernel_count <= 2  # The second reduces the rows' maxima.


@pytest.mark.parametrize(("device", "compiles"), HOW[::2])
def test_lamb_on_buckets_matches_lamb_on_tensors(device, compiles):
    theirs = weights_on(device)
    plain, groups = Lamb(theirs, (0.6, 0.85), 1e-6, 0.1), (slice(0, 2), slice(2, 3), slice(3, 4))
    buckets = [Bucket(theirs[group], Axis()) for group in groups]

    def packed(tensors):
        return [bucket.pack(tensors[group]).detach() for bucket, group in zip(buckets, groups, strict=True)]

    masters, owners = packed(theirs), torch.cat([buckets[0].owners(), buckets[1].owners() + 2]).to(device)
    ours = ShardLamb(plain, masters[:2], masters[2], owners, 3)
    for gradients in steps(plain, theirs, ours, compiles):
        factor = torch.tensor(FACTOR, device=device)
        ours.update(dict(zip(masters, packed(gradients), strict=True)), factor, lambda sums: 3 * sums)
        weights = [view for bucket, master in zip(buckets, masters, strict=True) for view in bucket.views(master)]
        assert max(map(relative_error, weights, theirs)) < 1e-5
