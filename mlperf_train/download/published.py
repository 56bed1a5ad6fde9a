"""Compare local files with the checksums that ship in this package. No list from a mirror or a folder decides that."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from mlperf_train.download.lists import parse_list
from mlperf_train.download.progress import byte_progress
from mlperf_train.errors import InputError, reading
from mlperf_train.host.cache import cache_root
from mlperf_train.host.checksums import compute_md5, new_md5, stored_md5
from mlperf_train.interface.sources import Place, Source, Verified

_FILES_AT_ONCE = 8
_LOG_NAMES: dict[Place, str] = {"DATADIR": "data", "MODEL": "weights"}
_MAX_LIST_BYTES = 1 << 20


@dataclass(frozen=True)
class Found:
    """The local files that have the names of one source's files, and the MD5 that each should have."""

    source: Source
    files: dict[Path, str]


def among(source: Source, used: Iterable[Path]) -> Found:
    """Find the source's files among those that a run reads.

    A checkpoint's other files count too. A name such as config.json means nothing alone, so they count only beside
    weights that have an official name.
    """
    published = {Path(path): md5 for path, md5 in {**source.checksums, **source.other_names}.items()}
    by_name = {path.name: md5 for path, md5 in published.items()}
    by_folder = {path.parts[-2:]: md5 for path, md5 in published.items()}  # Several folders may have one name each.
    files = {path: by_folder.get(path.parts[-2:], by_name[path.name]) for path in used if path.name in by_name}
    for folder in {path.parent for path in files if source.place == "MODEL"}:
        is_subfolder = any(path.parent.name == folder.name for path in published)
        for path, md5 in published.items():
            places = [folder / path.name, *[folder.parent / path] * is_subfolder]
            files |= dict.fromkeys(filter(Path.is_file, places), md5)
    return Found(source, files)


def raw_files(sources: Sequence[Source], datadir: Path) -> list[Found]:
    """Find the published files in a DATADIR that `prepare` converts, or one folder below it."""
    found = []
    for source in (source for source in sources if source.place == "DATADIR"):
        paths = [path for name in source.checksums for pattern in (name, f"*/{name}") for path in datadir.glob(pattern)]
        for name in map(Path, source.checksums):  # DATADIR may be a folder inside the download.
            tails = (name.relative_to(top) for top in name.parents[:-1] if datadir.match(str(top)))
            paths += filter(Path.is_file, (datadir / tail for tail in tails))
        found += [among(source, paths), *_unpacked(source, datadir)]
    return found


def _unpacked(source: Source, datadir: Path) -> list[Found]:
    """Find an archive's content. Its list is trusted only if that list itself has the published checksum."""
    if not source.unpacked:
        return []
    name, inner = source.unpacked
    folder = datadir if datadir.name == inner else next(datadir.glob(f"*/{inner}"), datadir / inner)
    listing = next(filter(Path.is_file, (folder.parent / name, datadir / name)), None)
    if not (listing and folder.is_dir()):
        return []
    with reading(listing), listing.open("rb") as file:
        content = file.read(_MAX_LIST_BYTES)
    if new_md5(content).hexdigest() != source.checksums[name]:
        return []
    checksums = parse_list(content.decode(), str(listing))
    files = {folder / path: md5 for path, md5 in checksums.items() if (folder / path).is_file()}
    return [Found(replace(source, checksums=checksums), files)]


def compute_checksums(paths: Collection[Path]) -> None:
    """Compute and store the MD5s that are not stored yet."""
    if unread := [path for path in paths if not stored_md5(path)]:
        size = sum(path.stat().st_size for path in unread)
        with byte_progress("checksums", size) as advance, ThreadPool(_FILES_AT_ONCE) as pool:
            pool.map(lambda path: compute_md5(path, advance), unread, chunksize=1)
        if lost := [path for path in unread if not stored_md5(path)]:
            raise InputError(
                f"cannot keep the checksum of {lost[0]}: the file is changing, or {cache_root()} cannot be written. "
                "MLPERF_TRAIN_CACHE chooses another folder."
            )


def compare(found: Sequence[Found]) -> Verified:
    """Compare the stored checksums with the published ones. No file is read."""
    published = {path: md5 for each in found for path, md5 in each.files.items()}
    stored = {path: stored_md5(path) for path in published}
    summary: dict[str, str | int] = {}
    for place, name in _LOG_NAMES.items():
        own = [each for each in found if each.source.place == place]
        matching = {path for each in own for path, md5 in each.files.items() if stored[path] == md5}
        summary |= {name: _state(own, stored), f"{name}_files": len(matching)}
    different = [path for path, md5 in published.items() if stored[path] not in (None, md5)]
    return Verified(different, [path for path, md5 in stored.items() if not md5], summary)


def _state(found: Sequence[Found], stored: Mapping[Path, str | None]) -> str:
    pairs = [(stored[path], md5) for each in found for path, md5 in each.files.items()]
    if not pairs:
        return "unknown"
    if any(own not in (None, md5) for own, md5 in pairs):
        return "different"
    if any(own is None for own, _ in pairs):
        return "unverified"
    whole = (each.files and {*each.files.values()} >= {*each.source.checksums.values()} for each in found)
    return "verified" if any(whole) else "partial"
