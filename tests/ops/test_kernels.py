"""The portable kernels."""

import torch
import torch.nn.functional as F

from mlperf_train.ops.kernels import Kernels


def test_attention_sees_all_keys_but_the_masked_ones():
    query, (key, value) = torch.randn(2, 3, 5, 8), torch.randn(2, 2, 3, 7, 8)
    lengths = [7, 4]
    found = Kernels().attention(query, key, value, torch.arange(7) < torch.tensor(lengths)[:, None])
    for row, length in enumerate(lengths):
        weights = F.softmax(query[row] @ key[row, :, :length].mT / 8**0.5, dim=-1)
        torch.testing.assert_close(found[row], weights @ value[row, :, :length])
    assert not torch.allclose(Kernels().attention(query, key, value, dropout=0.5)[0], found[0])
