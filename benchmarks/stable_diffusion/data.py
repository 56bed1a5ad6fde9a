"""Find the shards, the captions and the statistics under DATADIR."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlperf_train.benchmarks.stable_diffusion.shards import open_moments, open_prompts
from mlperf_train.benchmarks.stable_diffusion.sources import CAPTIONS, STATISTICS
from mlperf_train.data.listing import complete_series, existing_datadir, files_under, listed
from mlperf_train.data.split import Split
from mlperf_train.data.split_names import split_called
from mlperf_train.errors import InputError, note

ADVICE = (
    "DATADIR must hold MLCommons' moments (00000.tar and on) with val2014_30k.tsv and val2014_30k_stats.npz, which "
    "`mlperf-train prepare stable_diffusion --download` fetches, or your own pictures with their captions."
)


class Data(NamedTuple):
    train: Split
    evaluation: Split
    latent_size: int


def is_encoded(files: Sequence[Path]) -> bool:
    """Return whether these files are meant as moments, and not as pictures."""
    names, suffixes = {path.name for path in files}, {path.suffix.lower() for path in files}
    return bool(names & {CAPTIONS, STATISTICS, "00000.tar"}) or suffixes >= {".tar", ".npz"}


def find_data(datadir: Path | None) -> Data:
    datadir = existing_datadir(datadir, ADVICE)
    files = list(files_under(datadir))
    shards = open_moments(_training_archives(datadir, files))
    size = shards[0].latent_size()
    for shard in shards[1:]:
        if (other := shard.latent_size()) != size:
            raise InputError(f"{shard.path} has moments of size {other}, and {shards[0].path} of size {size}")
    prompts = open_prompts(*(_only(datadir, files, name) for name in (CAPTIONS, STATISTICS)))
    return Data(Split(shards), Split([prompts]), size)


def _training_archives(datadir: Path, files: list[Path]) -> list[Path]:
    """The reference's scripts put the moments in a folder beside that of the pictures' archives."""
    archives = {
        path: path.relative_to(datadir).with_suffix("").parts for path in files if path.suffix.lower() == ".tar"
    }
    used = [path for path, names in archives.items() if not any(map(split_called, names))]
    used = [path for path in used if "moments" in "/".join(archives[path][:-1]).lower()] or used
    if not used:
        raise InputError(f"{datadir} holds no .tar files to train on. {ADVICE}")
    if left_out := sorted({*archives} - {*used}):
        note(f"left out {len(left_out):,} archive(s) that are not named as moments for training: {listed(left_out)}")
    return complete_series(used)


def _only(datadir: Path, files: list[Path], official: str) -> Path:
    suffix = Path(official).suffix
    found = [path for path in files if path.name == official] or [
        path for path in files if path.suffix.lower() == suffix
    ]
    if not found:
        raise InputError(f"{datadir} holds neither {official} nor another {suffix} file. {ADVICE}")
    if len(found) > 1:
        raise InputError(f"{datadir} holds several {suffix} files, and evaluation needs one: {listed(found)}")
    return found[0]
