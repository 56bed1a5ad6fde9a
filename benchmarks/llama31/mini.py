"""The prose of Python's language reference as Megatron files: a paragraph is a document, and a byte is a token."""

from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.bert.mini import split_paragraphs
from mlperf_train.data.formats.megatron import write_tokens


def write_python_reference(folder: Path) -> None:
    from pydoc_data.topics import topics

    splits = split_paragraphs(topics)
    for name, paragraphs in (("train", splits["train"]), ("validation", splits["eval"])):
        write_tokens(folder / name, [np.frombuffer(f"{text}\n".encode(), np.uint8) for text in paragraphs])
