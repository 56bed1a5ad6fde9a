"""The prose of Python's language reference as Megatron files: a paragraph is a document, and a byte is a token."""

from pathlib import Path

import numpy as np

from mlperf_train.data.formats.megatron import write_tokens
from mlperf_train.data.python_prose import split_paragraphs


def write_python_reference(folder: Path) -> None:
    splits = split_paragraphs()
    for name, paragraphs in (("train", splits["train"]), ("validation", splits["eval"])):
        write_tokens(folder / name, [np.frombuffer(f"{text}\n".encode(), np.uint8) for text in paragraphs])
