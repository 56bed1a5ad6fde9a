"""Compare `prepare`'s tokenizing with the reference's loop over transformers' tokenizer, in CPU time and memory."""

import argparse
import json
import os
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from transformers import PreTrainedTokenizerFast

from mlperf_train.benchmarks.llama31.conversion import find_conversion
from mlperf_train.benchmarks.llm.checkpoint import model_folder
from mlperf_train.config.load import load_config
from mlperf_train.data.conversion import convert
from mlperf_train.data.python_prose import split_paragraphs

MODEL = "HuggingFaceTB/SmolLM2-135M"
PARAGRAPHS_IN_A_DOCUMENT = 8  # This gives about the length of C4's documents.


def write_text(folder: Path, size: float) -> Path:
    paragraphs, rng = split_paragraphs()["train"], np.random.default_rng(0)
    folder.mkdir()
    with (folder / "text.jsonl").open("w") as file:
        while file.tell() < size:
            chosen = rng.integers(len(paragraphs), size=PARAGRAPHS_IN_A_DOCUMENT)
            print(json.dumps({"text": "\n".join(paragraphs[number] for number in chosen)}), file=file)
    return folder


def ours(folder: Path, tokenizer: Path) -> None:
    changes = [f"TOKENIZER_PATH={tokenizer}", "VAL_SAMPLES=4"]
    settings = load_config("llama31", None, changes).settings
    while conversion := find_conversion(settings, folder):
        convert(conversion)
        folder = conversion.folder


def reference(folder: Path, tokenizer: Path) -> None:
    loaded = PreTrainedTokenizerFast(tokenizer_file=str(tokenizer))
    with (folder / "text.jsonl").open() as lines, (folder.parent / "reference.bin").open("wb") as tokens:
        for line in lines:
            tokens.write(np.array(loaded.convert_tokens_to_ids(loaded.tokenize(json.loads(line)["text"])), "<u2").data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=5, help="the smaller text; the larger has four times that")
    megabytes, tokenizer = parser.parse_args().megabytes, model_folder(MODEL, "") / "tokenizer.json"
    with TemporaryDirectory() as scratch:
        os.environ["MLPERF_TRAIN_CACHE"] = scratch
        for number, (contender, size) in enumerate([(ours, megabytes), (ours, 4 * megabytes), (reference, megabytes)]):
            folder, start = write_text(Path(scratch, str(number)), size * 1e6), time.process_time()
            contender(folder, tokenizer)
            rate, peak = size / (time.process_time() - start), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(f"{contender.__name__:<10} {size:4g} MB  {rate:.2f} MB per CPU second  peak so far {peak >> 10} MiB")


if __name__ == "__main__":
    main()
