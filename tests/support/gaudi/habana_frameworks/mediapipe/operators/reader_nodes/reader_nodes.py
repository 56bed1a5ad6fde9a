from dataclasses import dataclass

import numpy as np


class media_ext_reader_op_impl:
    """`fn.MediaExtReaderOp` checks that a subclass has every method."""


@dataclass
class media_ext_reader_op_tensor_info:
    dtype: str
    shape: np.ndarray
    layout: str
