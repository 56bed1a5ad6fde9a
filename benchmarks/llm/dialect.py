"""Read the parallel layout in NVIDIA's configs for both Llama benchmarks."""

from mlperf_train.interface.dialect import Translation

LAYOUT_SPELLINGS = {
    "TENSOR_MODEL_PARALLEL": "TP",
    "PIPELINE_MODEL_PARALLEL": "PP",
    "CONTEXT_PARALLEL": "CP",
    "MICRO_BATCH_SIZE": "MBS",
}
SEQUENCE_PARALLEL_NAMES = ("SP", "SEQ_PARALLEL")


def nvidia_layout(config: Translation) -> None:
    if not config.is_on("INTERLEAVED_PIPELINE"):
        config.texts["INTERLEAVED_PIPELINE"] = ""
    switch = max(SEQUENCE_PARALLEL_NAMES, key=lambda name: (bool(config.get(name)), config.source(name)))
    if config.is_turned_off(switch) and config.get("TP") not in ("", "1"):
        config.notes.append(f"{config.shown(switch)} is not available: with TP, sequence parallelism is on")
