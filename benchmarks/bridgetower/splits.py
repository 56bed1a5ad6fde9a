"""Find the pairs, and check that retrieval can be measured on those for evaluation."""

from pathlib import Path
from typing import cast

from mlperf_train.benchmarks.bridgetower.retrieval import require_wrong_answers
from mlperf_train.benchmarks.pairs.data import Pairs
from mlperf_train.benchmarks.pairs.splits import split_pairs
from mlperf_train.benchmarks.pairs.table_base import Columns
from mlperf_train.benchmarks.pairs.text_table import TextTable
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError

ADVICE = (
    "The published runs use the Hugging Face dataset jmhessel/newyorker_caption_contest. DATADIR must hold its "
    "matching/ folder, or other tables of images and texts (.parquet, .csv, .tsv or .jsonl)."
)


def find_pairs(datadir: Path | None, columns: Columns, held_out: float) -> tuple[Split, Split]:
    train, evaluation = split_pairs(datadir, columns, held_out, ADVICE)
    if evaluation.redraw:
        return train, evaluation
    shards = cast(list[Pairs], evaluation.shards)
    if len(evaluation) < 2:
        raise InputError(f"{shards[0].origin(0)} is the only pair to evaluate on, but retrieval needs at least two")
    if all(isinstance(shard.table, TextTable) for shard in shards):  # Verification checks the other formats.
        require_wrong_answers({pair for shard in shards for pair in _as_written(shard)})
    return train, evaluation


def _as_written(shard: Pairs) -> list[tuple[str, Path]]:
    texts, images = shard.table.cells(shard.table.columns.text), shard.table.image_paths()
    return [(texts[row].strip(), shard.path.parent / images[row]) for row in shard.rows]
