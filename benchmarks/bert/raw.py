"""Recognise text in DATADIR, and name the next step from it towards samples."""

from pathlib import Path

from mlperf_train.benchmarks.bert import own_text, wikipedia
from mlperf_train.benchmarks.bert.layout import Files, is_data, split_of
from mlperf_train.benchmarks.bert.sampling import LONGEST_SAMPLE
from mlperf_train.benchmarks.bert.settings import BertSettings
from mlperf_train.benchmarks.bert.weights import find_weights
from mlperf_train.benchmarks.bert.wordpiece import find_vocabulary
from mlperf_train.data.conversion import Conversion
from mlperf_train.data.formats.documents import is_companion, is_json, is_text
from mlperf_train.data.listing import complete_series, files_under, listed
from mlperf_train.data.split_names import SplitName, evaluated_split
from mlperf_train.errors import InputError, note, reading, refuse_lfs_pointer

_HEADER_BYTES = 8  # A TFRecord has a zero among its first bytes, and HDF5 a 0x1a.


def next_conversion(settings: BertSettings, datadir: Path) -> Conversion | None:
    """Training samples are used if there are any, then the official text, then its archive, then any other text."""
    files = _files_unless_samples(datadir, settings.evaldir)
    if files is None:
        return None
    parts = [path for path in files if wikipedia.PART_NAME.fullmatch(path.name)]
    if len(folders := sorted({path.parent for path in parts})) > 1:
        raise InputError(f"both {folders[0]} and {folders[1]} hold parts of a text: set DATADIR to one of them")
    archives = [path for path in files if path.name == wikipedia.ARCHIVE]
    documents = list(filter(_has_documents, files))
    if not (parts or archives or documents):
        return None
    if (evaldir := settings.evaldir) and _is_only_text(evaldir):
        raise InputError(f"EVALDIR={evaldir} must hold samples, not text: put the text in DATADIR, under eval/")
    checkpoint, shape = find_weights(settings.model)  # A fault in MODEL shows before any long step.
    vocabulary = find_vocabulary(checkpoint, shape.vocabulary)
    if (parts or archives) and (own := [path for path in documents if path.name != wikipedia.EVALUATION_TEXT]):
        note(f"not used, since DATADIR also holds {(parts or archives)[0].name}: {listed(own)}")
    if parts:
        return wikipedia.sampling(parts, vocabulary, min(LONGEST_SAMPLE, shape.positions), not evaldir)
    if archives:
        return wikipedia.unpacking(archives[0])
    splits = {path: split_of(path, datadir) for path in complete_series(documents)}
    train = [path for path, split in splits.items() if split in (None, SplitName.TRAIN)]
    if not train:
        raise InputError(f"{datadir} holds no training text: the name of {documents[0]} marks it for evaluation")
    evaluated = None if evaldir else evaluated_split(splits.values())
    evaluation = [path for path, split in splits.items() if evaluated and split is evaluated]
    unused = sorted({*files} - {*train, *evaluation})
    return own_text.splitting(datadir, Files(train, evaluation, unused), holds_out=not (evaluation or evaldir))


def _files_unless_samples(datadir: Path, evaldir: Path | None) -> list[Path] | None:
    """Return the files outside EVALDIR, or None as soon as one holds training samples."""
    files = []
    for path in files_under(datadir):
        if evaldir and path.is_relative_to(evaldir) and not datadir.is_relative_to(evaldir):
            continue
        if not _is_text_part(path) and is_data(path) and split_of(path, datadir) in (None, SplitName.TRAIN):
            return None
        files.append(path)
    return files


def _is_text_part(path: Path) -> bool:
    """The reference gives its TFRecords the names of their text files, so only the first bytes tell them apart."""
    if not wikipedia.PART_NAME.fullmatch(path.name):
        return False
    refuse_lfs_pointer(path)
    with reading(path), path.open("rb", buffering=0) as file:
        return not {0, 0x1A} & {*file.read(_HEADER_BYTES)}


def _has_documents(path: Path) -> bool:
    return (is_text(path) or is_json(path)) and not is_companion(path)


def _is_only_text(place: Path) -> bool:
    files = list(files_under(place)) if place.is_dir() else [place]
    return any(map(_has_documents, files)) and not any(map(is_data, files))
