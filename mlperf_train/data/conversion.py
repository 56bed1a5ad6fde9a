"""Turn files that training cannot read, such as raw text, into files that it can. Only `prepare` does this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from mlperf_train.data.pool import map_files
from mlperf_train.host.cache import entry_for, store_for
from mlperf_train.host.writing import drafted, writing


@dataclass(frozen=True)
class Part:
    """A file or folder that is built on its own, in any process. It has its final name only when it is whole."""

    name: str
    build: Callable[[Path], None]  # It is pickled, and writes the file or folder at the path that it gets.
    size: int  # An estimate of the bytes that it writes.


@dataclass(frozen=True)
class Conversion:
    description: str  # This completes "`mlperf-train prepare` will ...".
    folder: Path  # With all parts, this takes the place of DATADIR. It may need a further conversion.
    parts: Sequence[Part]

    def missing(self) -> list[Part]:
        return [part for part in self.parts if not (self.folder / part.name).exists()]


def conversion_folder(kind: str, datadir: Path, sources: Sequence[Path], recipe: str) -> Path:
    """Return a folder whose name changes with any source file and with `recipe`, the options and format version."""
    return entry_for(kind, sources, recipe, store_for(datadir))


def convert(conversion: Conversion) -> None:
    """Build the missing parts on all cores."""
    jobs = [(conversion.folder / part.name, part) for part in conversion.missing()]
    map_files(_build, jobs, sum(part.size for _, part in jobs), conversion.description)


def _build(job: tuple[Path, Part]) -> None:
    path, part = job
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with drafted(path) as draft:
                    part.build(draft)
