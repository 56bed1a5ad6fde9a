"""Where a benchmark's official files come from. Its sources.py exports SOURCES, which maps settings to these."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Place = Literal["DATADIR", "MODEL"]
Fetch = Callable[[Iterable[tuple[str, Path]]], None]  # Downloads each URL to its path, unless that exists.


@dataclass(frozen=True)
class Hosted:
    """One of MLCommons' download lists."""

    name: str
    licence: str
    licence_file: str = ""  # Its path in the list.
    host: str = "https://training.mlcommons-storage.org"
    agreement: str = ""  # If only members may download, this is the page on which they accept the terms.


@dataclass(frozen=True)
class Public:
    """Files that their makers host, without a login and without a list of checksums."""

    name: str
    licence: str
    size: int  # About how many bytes it takes.
    last_files: tuple[str, ...]  # With these, the folder is complete.
    fill: Callable[[Path, Fetch], None]  # Completes the folder.


@dataclass(frozen=True)
class Source:
    place: Place
    checksums: Mapping[str, str]  # The published MD5 of each file that a run needs, by its path in the download.
    hosted: Hosted | None = None
    public: Public | None = None
    advice: str = ""  # Where to get the files, if MLCommons does not host them.
    other_names: Mapping[str, str] = field(default_factory=dict)  # The same files, as other downloads name them.
    # One of the files may list the MD5s of an archive's content. This is its name, and the folder that it describes.
    unpacked: tuple[str, str] | None = None
    derived_ratio: float = 0  # About how many bytes `prepare` writes beside the download for each byte of it.


@dataclass(frozen=True)
class Verified:
    """What is known about the files that have official names."""

    different: list[Path] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)  # `prepare` has not computed their checksums.
    summary: dict[str, str | int] = field(default_factory=dict)  # The value of the log key `verified_files`.
