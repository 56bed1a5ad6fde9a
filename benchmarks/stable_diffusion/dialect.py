"""Read NVIDIA's configs for Stable Diffusion."""

from mlperf_train.interface.dialect import Dialect

DIALECT = Dialect(
    spellings={"CONFIG_MAX_STEPS": "MAX_STEPS"},
    fixed={"INFER_NUM_IMAGES": ("30000", "every caption of the evaluation set is used")},
    signs=("CONFIG_MAX_STEPS",),
)
