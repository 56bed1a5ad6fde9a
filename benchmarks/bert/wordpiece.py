"""Turn text into token ids exactly as the reference does.

The normalizer of `tokenizers` drops other characters than the reference's, so only its WordPiece model is used.
"""

import re
import string
import unicodedata
from array import array
from functools import cache

from tokenizers.models import WordPiece

from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.weights.checkpoint import Checkpoint, read_json

START, SEPARATOR, MASK, UNKNOWN = "[CLS]", "[SEP]", "[MASK]", "[UNK]"
ID_TYPE = "I"  # `array` and NumPy read this code alike.

_LONGEST_WORD = 200
_ASCII_WORD = re.compile("[0-9A-Za-z]+|.")
_IDEOGRAPH = re.compile(
    "([\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f])"
)


def find_vocabulary(checkpoint: Checkpoint, size: int) -> list[str]:
    """Return the model's tokens in the order of their ids. MLCommons' download keeps them one folder up."""
    folder = checkpoint.folder
    places = [folder / "vocab.txt", folder / "tokenizer.json", folder.parent / "vocab.txt"]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no vocab.txt, which is needed to tokenize the text: copy the model's there")
    refuse_lfs_pointer(path)
    with reading(path):
        if path.suffix == ".json":
            ids = read_json(path)["model"]["vocab"]
            tokens = sorted(ids, key=ids.get)
        else:
            tokens = [line.strip() for line in path.read_text("utf-8-sig").rstrip().split("\n")]
    for token in (START, SEPARATOR, MASK, UNKNOWN):
        if token not in tokens:
            raise InputError(f"{path} is not a BERT vocabulary: it has no {token}")
    if len(tokens) > size:
        raise InputError(f"{path} has {len(tokens):,} tokens, and the model only {size:,}")
    return tokens


class Tokenizer(dict[str, bytes]):
    """Remembers the ids of each piece of text between two spaces, since most pieces come again."""

    def __init__(self, vocabulary: list[str]) -> None:
        ids = {token: number for number, token in enumerate(vocabulary)}
        self._known_words = {token: array(ID_TYPE, [number]).tobytes() for token, number in ids.items()}
        self._model = WordPiece(ids, unk_token=UNKNOWN, max_input_chars_per_word=_LONGEST_WORD)
        self._uncased = not any(letter in ids for letter in string.ascii_uppercase)

    def encode(self, line: str) -> bytes:
        """Return the line's ids, as an array of ID_TYPE. A `[SEP]` in it is ordinary text."""
        return b"".join(map(self.__getitem__, line.split(" ")))

    def __missing__(self, piece: str) -> bytes:
        return self.setdefault(piece, b"".join(map(self._encode_word, self._words(piece))))

    def _encode_word(self, word: str) -> bytes:
        if word not in self._known_words:
            self._known_words[word] = array(ID_TYPE, [token.id for token in self._model.tokenize(word)]).tobytes()
        return self._known_words[word]

    def _words(self, piece: str) -> list[str]:
        if piece.isascii() and piece.isprintable():
            return _ASCII_WORD.findall(piece.lower() if self._uncased else piece)
        piece = _IDEOGRAPH.sub(r" \1 ", "".join(filter(_is_kept, piece)))
        if self._uncased:
            piece = " ".join(map(_without_case_or_accents, piece.split()))
        return "".join(map(_spaced_if_punctuation, piece)).split()


def _is_kept(char: str) -> bool:
    return char in "\t\n\r" or (char != "\ufffd" and unicodedata.category(char) not in ("Cc", "Cf"))


def _without_case_or_accents(word: str) -> str:
    return "".join(char for char in unicodedata.normalize("NFD", word.lower()) if unicodedata.category(char) != "Mn")


@cache
def _spaced_if_punctuation(char: str) -> str:
    return f" {char} " if char in string.punctuation or unicodedata.category(char).startswith("P") else char
