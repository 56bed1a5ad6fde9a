"""Decide whether a run can use packed rows and CUDA graphs, and tell the user what to do if it cannot."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlperf_train.benchmarks.bert.packed import PackedFile
from mlperf_train.benchmarks.bert.rows import Rows, cached_rows, rows_in
from mlperf_train.benchmarks.bert.settings import BertSettings
from mlperf_train.benchmarks.bert.shapes import ROW_COUNTS_AS
from mlperf_train.errors import InputError
from mlperf_train.host.cache import store_for


class Obstacle(NamedTuple):
    """Why a run has no packed rows, although its settings or its data call for them."""

    cause: str
    remedy: str

    def explained(self, settings: BertSettings, replicas: int) -> str:
        graphs = " and without CUDA graphs" * needs_one_shape(settings, replicas)
        return f"{self.cause}, so a run trains on single samples{graphs}, which is slower. {self.remedy}"


def needs_one_shape(settings: BertSettings, replicas: int) -> bool:
    """NCCL needs all ranks to launch graphs from one joint capture, and a graph holds all micro-batches of a step."""
    return settings.cuda_graphs and (replicas > 1 or settings.gradient_steps > 1)


def find_rows(
    settings: BertSettings, files: Sequence[Path], packed: Sequence[PackedFile], positions: int
) -> tuple[Rows | None, Obstacle | None]:
    """Return the packed rows for the training `files`, or why there are none. `packed` lists any pre-packed files."""
    for file in packed:
        if file.longest_row > positions:
            raise InputError(f"{file.path} has a row of {file.longest_row} tokens, and the model {positions} positions")
    if not (packed or settings.packed_rows):
        return None, None
    if obstacle := odd_micro_batch(settings):
        return None, obstacle
    rows = rows_in(packed) if packed else None
    if settings.packed_rows and not (rows and rows.has_nominal_density):
        rows = cached_rows(files, positions) or rows
    if rows and rows.has_nominal_density:
        return rows, None
    if not rows:
        cause = f"The samples in {files[0].parent} have no packed rows in {store_for(files[0].parent)}"
    else:
        cause = (
            f"Packed rows of the samples in {files[0].parent} hold {rows.samples_in_a_row:.2f} samples each, "
            f"but would count as {ROW_COUNTS_AS}"
        )
        if rows.samples_in_a_row < ROW_COUNTS_AS:
            return None, Obstacle(cause, "Packing is for samples that fill half of a row or less on average.")
    return None, Obstacle(cause, f"Pack them once, before the run: {_prepare_command(settings)}")


def odd_micro_batch(settings: BertSettings) -> Obstacle | None:
    if not settings.micro_batch % ROW_COUNTS_AS:
        return None
    cause = f"A packed row counts as {ROW_COUNTS_AS} samples, but a micro-batch has {settings.micro_batch}"
    return Obstacle(cause, "Make BATCHSIZE / GRADIENT_STEPS even.")


def _prepare_command(settings: BertSettings) -> str:
    given = {name: getattr(settings, name.lower()) for name in ("DATADIR", "EVALDIR", "MODEL", "TARGET")}
    given |= {"MINI": int(settings.mini), "PACKED_ROWS": 1}
    flags = [part for name, value in given.items() if value for part in ("--set", f"{name}={value}")]
    return shlex.join(["mlperf-train", "prepare", "bert", *flags])
