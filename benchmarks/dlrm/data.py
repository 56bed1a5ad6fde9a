"""Find the prepared click logs in DATADIR."""

import re
from dataclasses import replace
from pathlib import Path

from mlperf_train.benchmarks.dlrm.layout import EVALUATION_FILE, TRAIN_FILE, RowLayout, layout_in
from mlperf_train.benchmarks.dlrm.shards import day, row_file
from mlperf_train.benchmarks.dlrm.sources import DAY_FILES
from mlperf_train.data.listing import existing_datadir, visible
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError

_ADVICE = (
    f"It must hold {TRAIN_FILE} and {EVALUATION_FILE}, which `mlperf-train prepare --download` fetches, or the "
    "reference's day_N files, or your own click logs as text or parquet."
)
_DAY = re.compile(r"day_(\d+)_(labels|dense|sparse|sparse_multi_hot)\.np[yz]")


def is_prepared(datadir: Path) -> bool:
    return any(path.name in (TRAIN_FILE, EVALUATION_FILE) or _DAY.fullmatch(path.name) for path in visible(datadir))


def find_clicks(datadir: Path | None, evaldir: Path | None) -> tuple[Split, Split, RowLayout]:
    folder = existing_datadir(datadir, _ADVICE)
    if not is_prepared(folder):
        raise InputError(f"DATADIR={folder} holds no click logs. {_ADVICE}")
    layout, days = (
        layout_in(folder),
        {int(match[1]) for path in visible(folder) if (match := _DAY.fullmatch(path.name))},
    )
    if (folder / TRAIN_FILE).exists() or not days:
        held_out = evaldir if evaldir and evaldir.is_file() else (evaldir or folder) / EVALUATION_FILE
        return Split([row_file(folder / TRAIN_FILE, layout)]), Split([row_file(held_out, layout)]), layout
    if evaldir and evaldir != folder:
        raise InputError(f"EVALDIR goes with {TRAIN_FILE}. The day_N files in {folder} evaluate on their last day.")
    files = [[folder / name.format(number) for name in DAY_FILES] for number in range(max(*days, 1) + 1)]
    if missing := next((path for paths in files for path in paths if not path.exists()), None):
        raise InputError(f"{missing} is missing. Each day needs its labels, dense values and multi-hot indices.")
    *trained, last = (day(labels, dense, sparse, layout) for labels, dense, sparse in files)
    if not (last.count and any(each.count for each in trained)):
        raise InputError(f"the day_N files in {folder} have no rows to train or to evaluate on")
    return Split(trained), Split([replace(last, count=-(-last.count // 2))]), layout  # The other half is the test set.
