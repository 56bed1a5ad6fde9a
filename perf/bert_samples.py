"""Build BERT's samples from a text with the reference's script and with ours, and compare the samples and CPU times.

    python perf/bert_samples.py REFERENCE VOCAB [--text FILE] [--rows]

REFERENCE is retired_benchmarks/bert in a clone of https://github.com/mlcommons/training. Its script imports
tensorflow, absl and six, so put them on PYTHONPATH. Its time leaves out the encoding and writing of its records, and
ours includes writing the file. The default text is made from the reference's sample of Wikipedia.
"""

import argparse
import hashlib
import html
import importlib
import re
import sys
import tempfile
import time
from itertools import starmap
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import ArrayLike

from mlperf_train.benchmarks.bert import wikipedia
from mlperf_train.benchmarks.bert.batches import batch_of_samples, check_sample
from mlperf_train.benchmarks.bert.data import find_samples
from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.benchmarks.bert.own_text import sentences_of
from mlperf_train.benchmarks.bert.rows import make_rows
from mlperf_train.benchmarks.bert.shapes import Grid
from mlperf_train.data.split import Split, read_through
from mlperf_train.data.verify import verify
from mlperf_train.host.cache import STORE

_OPTIONS = {"max_seq_length": 512, "dupe_factor": 10, "short_seq_prob": 0.1}
_OPTIONS |= {"masked_lm_prob": 0.15, "max_predictions_per_seq": 76}
_OFFICIAL_SAMPLES = 156_726_829


def run_reference(reference: Path, text: Path, vocabulary: Path) -> tuple[list[str], float]:
    """Return a digest of each of the reference's samples, and the CPU time in which it drew them."""
    sys.path.insert(0, str(reference / "cleanup_scripts"))
    sys.modules["tensorflow"] = tensorflow = importlib.import_module("tokenization").tf  # The script needs version 1.
    script = importlib.import_module("create_pretraining_data")
    tensorflow.flags.FLAGS.mark_as_parsed()
    start = time.process_time()
    tokenizer = script.tokenization.FullTokenizer(str(vocabulary), do_lower_case=True)
    drawn = script.create_training_instances([str(text)], tokenizer, rng=Random(12345), **_OPTIONS)
    ids = tokenizer.convert_tokens_to_ids
    samples = [
        (ids(each.tokens), each.segment_ids, each.masked_lm_positions, ids(each.masked_lm_labels), each.is_random_next)
        for each in drawn
    ]
    seconds = time.process_time() - start
    return list(starmap(_digest, samples)), seconds


def _digest(*columns: ArrayLike) -> str:
    return hashlib.sha256(np.hstack(columns).astype("<i4").tobytes()).hexdigest()


def _sample_text(reference: Path) -> str:
    """Return paragraphs of Wikipedia as documents of 1 to 8 of them, which gives samples of about the official size."""
    raw = "".join(path.read_text() for path in sorted(reference.glob("cleanup_scripts/sample_data/wiki_*")))
    paragraphs = [line for line in html.unescape(raw).split("\n") if line and not re.match("</?doc", line)]
    ends = np.random.default_rng(0).random(len(paragraphs)) < 0.3
    return "".join("\n".join(sentences_of(each)) + "\n" * (1 + end) for each, end in zip(paragraphs, ends, strict=True))


def _report(step: str, seconds: float, samples: int, files: list[Path]) -> None:
    size = f", {sum(path.stat().st_size for path in files) / samples:.0f} bytes" * bool(files)
    hours = seconds / samples * _OFFICIAL_SAMPLES / 3600
    print(
        f"{step:<10} {seconds / samples * 1e6:4.0f} us{size} a sample, or {hours:.1f} core-hours for the official count"
    )


def _time_later_steps(train: Split, evaluation: Split, folder: Path) -> None:
    def collate(samples: list, _: object) -> dict:
        for sample in samples:
            check_sample(sample, BertShape())
        return batch_of_samples(samples, Grid(512), 512)

    start = time.process_time()
    verify(train, evaluation, collate, "")
    _report("verifying", time.process_time() - start, len(train) + len(evaluation), [])
    start = time.process_time()
    rows = make_rows(train, 512)
    _report("packing", time.process_time() - start, len(train), list(folder.glob(f"{STORE}/packed/*/part_*")))
    print(f"{rows.samples_in_a_row:.3f} samples in a row")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference", type=Path)
    parser.add_argument("vocabulary", type=Path)
    parser.add_argument("--text", type=Path, help="a text with one sentence on each line")
    parser.add_argument("--rows", action="store_true", help="also time verification and packing")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, text = Path(scratch), Path(scratch, "part-00000-of-00001")
        (folder / STORE).mkdir()
        text.write_bytes(options.text.read_bytes() if options.text else _sample_text(options.reference).encode())
        (folder / wikipedia.EVALUATION_TEXT).write_text("This stands for the evaluation set.\n")
        conversion = wikipedia.sampling([text], options.vocabulary.read_text().rstrip().split("\n"), 512, True)
        conversion.folder.mkdir(parents=True)
        start = time.process_time()
        for part in conversion.parts:
            part.build(conversion.folder / part.name)
        ours = time.process_time() - start
        train, evaluation = find_samples(conversion.folder, None)
        names = ("tokens", "segments", "masked", "labels", "next_sentence")
        found = [_digest(*(sample[name] for name in names)) for sample in read_through(train.shards)]
        tokens = sum(len(sample["tokens"]) for sample in read_through(train.shards))
        expected, theirs = run_reference(options.reference, text, options.vocabulary)
        print(f"{text.stat().st_size:,} bytes of text, {len(expected):,} samples of {tokens / len(found):.0f} tokens")
        print(f"the reference's samples have the digest {hashlib.sha256(''.join(expected).encode()).hexdigest()}")
        _report("reference", theirs, len(expected), [])
        _report("ours", ours, len(found), [train.shards[0].path])
        print(
            f"ours is {theirs / ours:.1f} times as fast; the samples {'are equal' if found == expected else 'DIFFER'}"
        )
        if options.rows:
            _time_later_steps(train, evaluation, folder)
    return 0 if found == expected else 1


if __name__ == "__main__":
    sys.exit(main())
