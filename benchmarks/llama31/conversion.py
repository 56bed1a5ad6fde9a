"""Turn raw C4 or a user's text into Megatron files: first pieces, on all cores, and then the joined files."""

from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.llama31 import c4
from mlperf_train.benchmarks.llama31.own_text import join_text, own_documents
from mlperf_train.benchmarks.llama31.pieces import BYTE_VOCABULARY, Documents, Encoder, write_piece
from mlperf_train.benchmarks.llama31.settings import SIZES, Llama31Settings
from mlperf_train.benchmarks.llama31.shape import ADVICE
from mlperf_train.benchmarks.llm.raw_text import Source, find_sources, find_tokenizer
from mlperf_train.benchmarks.llm.tokenizer import Tokenizer
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.data.formats.documents import TEXT_FIELDS, text_bytes
from mlperf_train.data.listing import files_under
from mlperf_train.errors import InputError

_VERSION = 1
_C4_PIECES, _TEXT_PIECES = "c4-pieces", "text-pieces"
_PIECE_BYTES = 1 << 28  # Small files share a piece.
_ROWS_PER_DOCUMENT = 16  # Plain text without blank lines is cut after this many characters for each token of a row.


def find_conversion(settings: Llama31Settings, datadir: Path) -> Conversion | None:
    if datadir.name in (_C4_PIECES, _TEXT_PIECES):
        return _joining(settings, datadir, sum(path.stat().st_size for path in files_under(datadir)))
    files = list(files_under(datadir))
    if any(
        path.suffix.lower() == ".idx" or (path.suffix.lower() == ".bin" and path.parent == datadir) for path in files
    ):
        return None
    pieces: list[tuple[list[Path], Documents]]
    if raw_c4 := c4.find_pieces(settings, files):
        name, pieces, recipe = _C4_PIECES, raw_c4, settings.model_size
    elif sources := find_sources(files, TEXT_FIELDS):
        longest = _ROWS_PER_DOCUMENT * settings.seq_length
        pieces = [([each.path for each in group], partial(own_documents, group, longest)) for group in _groups(sources)]
        name, recipe = _TEXT_PIECES, f"{longest} {[sorted(source.marks) for source in sources]}"
    else:
        return None
    tokenizer = _find_tokenizer(settings, datadir)
    encoder = Encoder(tokenizer, settings.sizes["vocabulary"], separates=not raw_c4)
    inputs = [path for paths, _ in pieces for path in paths] + (tokenizer.files() if tokenizer else [])
    folder = conversion_folder("tokens", datadir, inputs, f"{_VERSION} {name} {recipe}") / name
    if not (joining := _joining(settings, folder, 0)).missing():  # The pieces may have been deleted.
        return joining
    parts = [
        Part(f"{number:05}", partial(write_piece, documents, encoder, len(pieces)), encoder.bytes_for(paths))
        for number, (paths, documents) in enumerate(pieces)
    ]
    how = f"with {tokenizer.path}" if tokenizer else "as bytes"
    return Conversion(f"tokenize {'C4' if raw_c4 else 'the text'} {how}", folder, parts)


def _joining(settings: Llama31Settings, pieces: Path, size: int) -> Conversion:
    if pieces.name == _C4_PIECES:
        name, build = "c4", partial(c4.join, pieces, settings.model_size)
    else:
        samples, length = settings.evaluation_samples, settings.seq_length
        name, build = f"text-{samples}x{length}", partial(join_text, pieces, samples, length)
    return Conversion("join the tokenized pieces", pieces.with_name(name), [Part("tokens", build, size)])


def _groups(sources: list[Source]) -> list[list[Source]]:
    sizes = np.array([text_bytes(source.path) for source in sources])
    numbered = zip((sizes.cumsum() - sizes) // _PIECE_BYTES, sources, strict=True)
    return [[source for _, source in group] for _, group in groupby(numbered, lambda each: each[0])]


def _find_tokenizer(settings: Llama31Settings, datadir: Path) -> Tokenizer | None:
    """Return None for bytes. The rules' 405B does not use the tokenizer that comes with its weights."""
    is_405b = settings.sizes | {"layers": 0} == SIZES["405b"] | {"layers": 0}
    if path := find_tokenizer(settings.tokenizer_path, "" if is_405b else settings.model, ADVICE, datadir):
        return Tokenizer(path)
    if settings.sizes["vocabulary"] != BYTE_VOCABULARY:
        raise InputError(
            f"{datadir} holds text, but no tokenizer.json. Put one there, or set TOKENIZER_PATH. The rules use Llama "
            f"3.1's for 8B and Mixtral 8x22B's for 405B. With VOCAB_SIZE={BYTE_VOCABULARY}, each byte is a token."
        )
    return None
