from stand_in import require
from stand_in.watch import ran

import torch


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        require(data_in.dtype == gamma.dtype, "data_in and gamma must have one type")
        require(data_in.ndim >= 3 and gamma.shape == data_in.shape[-1:], "want [..., rows, width] and [width]")
        with torch.autocast("cpu", enabled=False):
            x = data_in.float()
            out = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma
        return ran(out.to(data_in.dtype), "FusedRMSNorm")
