"""Unpack MLCommons' Wikipedia text, and build the samples of any text in its layout."""

import gzip
import re
import shutil
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from mlperf_train.benchmarks.bert.flat import write_flat
from mlperf_train.benchmarks.bert.sampling import EVALUATION_SAMPLES, draw_samples
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.data.listing import complete_series
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.checksums import new_md5
from mlperf_train.host.text import encoding_of

ARCHIVE, FOLDER, EVALUATION_TEXT = "results_text.tar.gz", "results4", "eval.txt"
PART_NAME = re.compile(r"part-\d+-of-\d+")
EVALUATION_CHECKSUM = "611d8bae26646145e1c33338a27ba124"  # From eval_varlength.chk of NVIDIA's submissions.

_MD5_LIST = "bert_reference_results_text_md5.txt"
_VERSION = 1  # Increase this when the same text would produce different files.
_UNPACKED_RATIO = 3
_SAMPLE_BYTES_PER_TEXT_BYTE = 8.5
_LARGEST_SAMPLE_BYTES = 1400


def unpacking(archive: Path) -> Conversion:
    sources = [archive, *filter(Path.is_file, [archive.with_name(_MD5_LIST)])]
    folder = conversion_folder("bert-text", archive.parent, sources, str(_VERSION))
    part = Part(FOLDER, partial(_unpack, archive, sources[1:]), _UNPACKED_RATIO * archive.stat().st_size)
    return Conversion(f"unpack {archive.name}", folder, [part])


def sampling(texts: list[Path], vocabulary: list[str], length: int, needs_evaluation: bool) -> Conversion:
    """`texts` are the training parts of one folder. Each file is built alone, as in the reference."""
    source = complete_series(texts)[0].parent
    evaluation = source / EVALUATION_TEXT
    if needs_evaluation and not evaluation.is_file():
        raise InputError(f"{source} has no {EVALUATION_TEXT}, the text of the evaluation set, and EVALDIR is not set")
    texts = [evaluation] * evaluation.is_file() + texts
    lists = list(filter(Path.is_file, (source / _MD5_LIST, source.parent / _MD5_LIST)))[:1]
    md5s = {name: md5 for path in lists for name, md5 in _read_md5s(path).items()}
    # The list does not change the samples, and a container that mounts only the texts' folder cannot see it.
    folder = conversion_folder("bert-samples", source, texts, "\n".join([f"{_VERSION} {length}", *vocabulary]))
    parts = []
    for text in texts:
        picked = EVALUATION_SAMPLES if text == evaluation else None
        size = int(_SAMPLE_BYTES_PER_TEXT_BYTE * text.stat().st_size)
        build = partial(_write_samples, text, md5s.get(text.name), vocabulary, length, picked)
        if picked:
            parts.append(Part("eval.hdf5", build, min(size, picked * _LARGEST_SAMPLE_BYTES)))
        else:
            parts.append(Part(f"{text.name}.hdf5", build, size))
    return Conversion("build the masked samples from the text", folder, parts)


def _unpack(archive: Path, lists: list[Path], folder: Path) -> None:
    folder.mkdir()
    for path in lists:
        shutil.copyfile(path, folder / path.name)
    for name, content in _texts_in(archive):
        (folder / name).write_bytes(content)
    if not any(PART_NAME.fullmatch(path.name) for path in folder.iterdir()):
        raise InputError(f"{archive} holds no text files named like part-00000-of-00500")


def _texts_in(archive: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each text under its last name alone, so that no path in the archive can lead out of a folder."""
    with reading(archive), gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            name = PurePosixPath(member.name).name
            if (name == EVALUATION_TEXT or PART_NAME.fullmatch(name)) and (file := tar.extractfile(member)):
                yield name, file.read()
        stream.read()  # gzip checks its CRC at the very end.


def _read_md5s(path: Path) -> dict[str, str]:
    with reading(path):
        lines = re.findall(r"^([0-9a-fA-F]{32}) +\*?(.+)", _decoded(path.read_bytes()), re.MULTILINE)
    if not lines:
        raise InputError(f"{path} lists no MD5 sums: download it again")
    return {PurePosixPath(name.strip()).name: md5.lower() for md5, name in lines}


def _write_samples(text: Path, md5: str | None, vocab: list[str], length: int, picked: int | None, path: Path) -> None:
    samples = draw_samples(_read_lines(text, md5), vocab, length, picked)
    if not len(samples.lengths):
        raise InputError(f"{text} holds no words")
    write_flat(path, samples, length, with_checksum=bool(picked))


def _read_lines(text: Path, md5: str | None) -> list[str]:
    """Read as TensorFlow does for the reference: only a line feed ends a line, and carriage returns are dropped."""
    refuse_lfs_pointer(text)
    with reading(text):
        content = text.read_bytes()
        if md5 and md5 != (found := new_md5(content).hexdigest()):
            raise InputError(f"{text} is damaged or changed: its MD5 is {found}, and {_MD5_LIST} has {md5}")
        return _decoded(content).replace("\r", "").split("\n")


def _decoded(content: bytes) -> str:
    return content.decode(encoding_of(content))
