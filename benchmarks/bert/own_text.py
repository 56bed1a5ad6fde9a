"""Bring a user's text into the layout of the official text: a sentence on each line, and an evaluation file."""

import hashlib
import heapq
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path

from mlperf_train.benchmarks.bert.layout import Files
from mlperf_train.benchmarks.bert.wikipedia import EVALUATION_TEXT, FOLDER
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.data.formats.documents import read_documents, text_bytes
from mlperf_train.data.listing import listed
from mlperf_train.errors import InputError, note

_VERSION = 1  # Increase this when the same text would produce different files.
_PART_CHARACTERS = 1 << 24
_HELD_OUT_FRACTION = 0.05
_MOST_HELD_OUT = 10_000  # In documents, as in the official set.
# A sample is made of whole sentences and then cut to size, so a very long sentence would mostly be lost.
_LONGEST_SENTENCE = 500  # In characters.
_LONGEST_DOCUMENT = 128  # In sentences. A book becomes many documents, of which some can be held out.

_FULL_STOP = re.compile(r"""[.!?\u2026]+["'\u2019\u201d)\]]*(?=\s|$)|[\u3002\uff01\uff1f][\u300d\u300f\u201d]*""")
_ABBREVIATION = re.compile(r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|No|Fig|vs|e\.g|i\.e)\.$")

_Document = list[str]


def splitting(datadir: Path, files: Files, holds_out: bool) -> Conversion:
    """With `holds_out`, the evaluation text is taken from the training files."""
    sources = files.train + files.evaluation
    part = Part(FOLDER, partial(_write_text, files, holds_out), sum(map(text_bytes, sources)))
    folder = conversion_folder("bert-text", datadir, sources, f"{_VERSION} {len(files.train)} {holds_out}")
    return Conversion("cut the text into sentences", folder, [part])


def sentences_of(text: str) -> Iterator[str]:
    """A sentence ends at a full stop or with its line. In punctuated text, neither holds before a small letter."""
    lines = [" ".join(words) for line in text.splitlines() if (words := line.split())]
    wrapped = _FULL_STOP.search(text) is not None
    unwrapped: list[list[str]] = []
    for line in lines:
        if wrapped and unwrapped and line[0].islower() and unwrapped[-1][-1][-1] not in ".!?":
            unwrapped[-1].append(line)
        else:
            unwrapped.append([line])
    for sentence in chain.from_iterable(map(_cut_at_full_stops, map(" ".join, unwrapped))):
        yield from textwrap.wrap(sentence, _LONGEST_SENTENCE) if len(sentence) > _LONGEST_SENTENCE else [sentence]


def _cut_at_full_stops(line: str) -> Iterator[str]:
    start = 0
    for stop in _FULL_STOP.finditer(line):
        end = stop.end()
        if not line[end + 1 : end + 2].islower() and not _ABBREVIATION.search(line, max(0, end - 5), end):
            yield line[start:end].strip()
            start = end
    if rest := line[start:].strip():
        yield rest


def _documents(files: Sequence[Path]) -> Iterator[_Document]:
    for text in chain.from_iterable(map(read_documents, files)):
        sentences = list(sentences_of(text))
        yield from (sentences[at : at + _LONGEST_DOCUMENT] for at in range(0, len(sentences), _LONGEST_DOCUMENT))


def _write_text(files: Files, holds_out: bool, folder: Path) -> None:
    folder.mkdir()
    train, evaluation = files.train, files.evaluation
    if files.unused:
        note(f"{len(files.unused):,} file(s) are not used as text: {listed(files.unused)}")
    held_out = _choose_held_out(train) if holds_out else {}
    unseen = {sentence.lower() for document in held_out.values() for sentence in document}

    def trained() -> Iterator[_Document]:
        for document in _documents(train):
            if _key(document) not in held_out:
                unseen.difference_update(map(str.lower, document))
                yield document

    if not _write_parts(trained(), folder):
        cause = "too little text to hold some out for evaluation" if held_out else "no text"
        raise InputError(f"{listed(train)} has {cause}. A blank line, or the end of a JSON record, ends a document.")
    documents: Iterable[_Document] = _documents(evaluation)
    if holds_out:  # A sentence that is also trained on, such as a footer, would flatter the accuracy.
        documents = ([each for each in document if each.lower() in unseen] for document in held_out.values())
        note(f"no file is marked for evaluation, so {len(held_out):,} document(s) are held out")
    elif not evaluation:
        return
    with (folder / EVALUATION_TEXT).open("w", encoding="utf-8") as file:
        file.writelines(map(_as_lines, filter(None, documents)))
        if not file.tell():
            cause = "has no text" if evaluation else "repeats each held-out sentence, so add an eval.txt of other text"
            raise InputError(f"{listed(evaluation or train)} {cause}")


def _choose_held_out(files: list[Path]) -> dict[bytes, _Document]:
    """Choose by content, so that the order of the files plays no part, and all copies of a document are held out."""
    counter = count()
    keyed = ((_key(document), document) for document, _ in zip(_documents(files), counter, strict=False))
    candidates = dict(heapq.nsmallest(_MOST_HELD_OUT, keyed))
    return dict(list(candidates.items())[: math.ceil(_HELD_OUT_FRACTION * next(counter))])


def _key(document: _Document) -> bytes:
    return hashlib.sha256(" ".join(document).lower().encode()).digest()


def _write_parts(documents: Iterator[_Document], folder: Path) -> int:
    """Return the number of files."""
    paths: list[Path] = []
    for first in documents:
        paths.append(folder / f"part-{len(paths):05}")
        with paths[-1].open("w", encoding="utf-8") as file:
            size = 0
            for document in chain([first], documents):
                if (size := size + file.write(_as_lines(document))) >= _PART_CHARACTERS:
                    break
    for path in paths:
        path.rename(f"{path}-of-{len(paths):05}")
    return len(paths)


def _as_lines(document: _Document) -> str:
    return "\n".join(document) + "\n\n"
