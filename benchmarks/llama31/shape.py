"""The model that the settings describe."""

from mlperf_train.models.llama import LlamaShape, RopeScaling


def llama31_shape(sizes: dict[str, int]) -> LlamaShape:
    """`sizes` is a row of `settings.SIZES`, or `Llama31Settings.sizes`."""
    return LlamaShape(
        layers=sizes["layers"],
        hidden=sizes["hidden"],
        heads=sizes["heads"],
        kv_heads=sizes["kv_heads"],
        head_size=sizes["hidden"] // sizes["heads"],
        intermediate=sizes["intermediate"],
        vocabulary=sizes["vocabulary"],
        rope_theta=500_000.0,
        rope_scaling=RopeScaling(),
    )
