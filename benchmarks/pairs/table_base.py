"""The interface of a table of images and texts, and how its two columns are chosen."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlperf_train.errors import InputError, reading

_IMAGE_COLUMNS = ("image", "file_name", "image_path", "filename", "filepath", "path")
_TEXT_COLUMNS = ("image_description", "text", "caption", "description")


class MissingColumn(InputError):
    """The message advises IMAGE_COLUMN or TEXT_COLUMN."""


class Columns(NamedTuple):
    image: str
    text: str


@dataclass(frozen=True)
class Table(ABC):
    path: Path
    columns: Columns
    starts: tuple[int, ...]  # The first row of each row group, followed by the total number of rows.
    holds_paths: bool = True  # Whether the image column holds plain paths.

    def __len__(self) -> int:
        return self.starts[-1]

    @abstractmethod
    def rows(self, group: int) -> Iterator[tuple[Any, Any]]:
        """Yield the image cell and the text cell of each row in the group, unchecked."""

    @abstractmethod
    def first_cells(self) -> dict[str, Any]:
        """Return the first cell of every other scalar column. A nested field has a name such as `meta.split`."""

    @abstractmethod
    def cells(self, column: str) -> list[Any]: ...

    def image_paths(self) -> list[str]:
        """Return each row's image path, or "" where the table has none. No image is read."""
        with reading(self.path):
            return list(map(image_name, self.cells(self.columns.image))) if self.holds_paths else [""] * len(self)


def image_name(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name.strip().replace("\\", "/") if isinstance(name, str) else ""


def choose_columns(path: Path, names: Sequence[str], wanted: Columns) -> Columns:
    found = match_columns(names, wanted)
    for name, asked, usual, kind in zip(found, wanted, (_IMAGE_COLUMNS, _TEXT_COLUMNS), Columns._fields, strict=True):
        if not name:
            missing = f"{path} has no column {asked or ' or '.join(usual)}"
            raise MissingColumn(f"{missing}: set {kind.upper()}_COLUMN to one of {', '.join(names)[:300]}")
    if found.image == found.text:
        raise InputError(f"{path}: IMAGE_COLUMN and TEXT_COLUMN are both {found.image}")
    return found


def match_columns(names: Sequence[str], wanted: Columns) -> Columns:
    """Return the two column names as the table spells them, with "" for a missing column."""
    spellings = {_normalized(name): name for name in reversed(names)}

    def find(asked: str, usual: Sequence[str]) -> str:
        if asked and asked in names:
            return asked
        return next((spellings[name] for name in ([_normalized(asked)] if asked else usual) if name in spellings), "")

    return Columns(find(wanted.image, _IMAGE_COLUMNS), find(wanted.text, _TEXT_COLUMNS))


def _normalized(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())
