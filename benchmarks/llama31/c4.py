"""Rebuild MLCommons' token files from raw C4, and compare the result with their checksums."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from mlperf_train.benchmarks.llama31.pieces import Documents, blocks_in
from mlperf_train.benchmarks.llama31.settings import Llama31Settings
from mlperf_train.benchmarks.llama31.sources import C4
from mlperf_train.benchmarks.llm.raw_text import mark_unproven
from mlperf_train.data.formats.documents import read_documents
from mlperf_train.data.formats.megatron import token_writer
from mlperf_train.data.listing import listed
from mlperf_train.errors import InputError, note
from mlperf_train.host.checksums import md5_of

_FILES_PER_GROUP = 128
_GROUPS = {"8b": [6], "405b": [6, 7]}
_VALIDATION_DOCUMENTS = 91_205
_VALIDATION = "c4-validation-91205-samples.en"
# Any of these holds the evaluated documents, at its start.
_VALIDATION_FORMS = ([_VALIDATION], ["c4-validation.en"], [f"c4-validation.{n:05}-of-00008" for n in range(3)])
_SUFFIX = "_text_document"
_RAW_NAME = re.compile(r"(c4-(?:train|validation).*)\.jsonl?(\.gz)?")


def find_pieces(settings: Llama31Settings, files: Sequence[Path]) -> list[tuple[list[Path], Documents]]:
    """Return the files and documents of each piece. There are none if this is not C4, or a sample of it by intent."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        if match := _RAW_NAME.fullmatch(path.name):
            found[match[1]].append(path)
    training = {f"c4-train.en_{group}": _raw_names(group, found) for group in _GROUPS[settings.model_size]}
    validation = next((form for form in _VALIDATION_FORMS if found.keys() >= {*form}), _VALIDATION_FORMS[-1])
    names = [*chain(*training.values()), *validation]
    if missing := [f"{name}.json.gz" for name in names if name not in found]:
        if not found or settings.quality_target != settings.facts.target:
            return []
        raise InputError(f"raw C4 lacks files that the rules use: {listed(missing)}. For a part of C4, set TARGET.")
    if twice := next((found[name] for name in names if len({path.parent for path in found[name]}) > 1), None):
        raise InputError(f"C4's files are in several folders: {listed(twice)}. Set DATADIR to the one called `en`.")
    plans = [(pair, [name], None) for pair, own in training.items() for name in own]
    pieces: list[tuple[list[Path], Documents]] = []
    for pair, own, count in [(_VALIDATION, validation, _VALIDATION_DOCUMENTS), *plans]:
        paths = [found[name][0] for name in own]
        pieces.append((paths, partial(_documents, pair, paths, count)))
    return pieces


def join(pieces: Path, size: str, folder: Path) -> None:
    folder.mkdir()
    published = C4[size].checksums
    for pair in dict.fromkeys(name.partition(_SUFFIX)[0] for name in published):
        with token_writer(folder / f"{pair}{_SUFFIX}") as add:
            for block in blocks_in(pieces, pair):
                add(block)
    differing = [name for name, md5 in published.items() if md5_of(folder / name) != md5]
    if differing:
        mark_unproven(folder, f"rebuilt from raw C4, and {differing[0]} does not have the published MD5")
    verdict = "differ from MLCommons' files, so runs are custom" if differing else "have the published MD5s"
    note(f"the rebuilt files {verdict}. {pieces} may now be deleted.")


def _raw_names(group: int, found: dict[str, list[Path]]) -> list[str]:
    """Prefer the single files, which can be tokenized at once, to the one that the reference joins them into."""
    singles = [f"c4-train.{group * _FILES_PER_GROUP + number:05}-of-01024" for number in range(_FILES_PER_GROUP)]
    joined = f"c4-train.en_{group}"
    return [joined] if joined in found and not found.keys() >= {*singles} else singles


def _documents(pair: str, paths: list[Path], count: int | None) -> Iterator[tuple[str, str]]:
    return ((pair, text) for text in islice(chain.from_iterable(map(read_documents, paths)), count))
