"""Turn raw GovReport, or a user's prompts and answers, into parquet rows."""

from functools import partial
from pathlib import Path

from mlperf_train.benchmarks.llama_lora.gov_report import is_gov_report, write_gov_report
from mlperf_train.benchmarks.llama_lora.own_text import FIELDS, RowSizes, write_own_text
from mlperf_train.benchmarks.llama_lora.settings import LlamaLoraSettings
from mlperf_train.benchmarks.llm.raw_text import (
    PARQUET_SUFFIXES,
    Source,
    find_sources,
    find_tokenizer,
    has_text_column,
    mark_unproven,
)
from mlperf_train.benchmarks.llm.tokenizer import Tokenizer
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.data.formats.documents import text_bytes
from mlperf_train.data.listing import files_under
from mlperf_train.errors import InputError

_VERSION = 1
_ROW_LENGTH, _EVALUATION_ROWS = 8192, 173
_MINI_ROW_LENGTH, _MINI_EVALUATION_ROWS = 256, 8


def find_conversion(settings: LlamaLoraSettings, datadir: Path, advice: str) -> Conversion | None:
    """`advice` says where to get the model."""
    files = list(files_under(datadir))
    tables = (path for path in files if path.suffix.lower() in (*PARQUET_SUFFIXES, ".npy"))
    if not all(has_text_column(path, FIELDS) for path in tables) or not (sources := find_sources(files, FIELDS)):
        return None
    if not (path := find_tokenizer(settings.tokenizer_path, settings.model, advice, datadir)):
        raise InputError(
            f"{datadir} holds text, but neither it nor MODEL has a tokenizer.json. "
            "Put the model's in either, or set TOKENIZER_PATH."
        )
    tokenizer, paths = Tokenizer(path), [source.path for source in sources]
    recipe = f"{_VERSION} {settings.seq_length} {settings.mini} {[sorted(source.marks) for source in sources]}"
    folder = conversion_folder("rows", datadir, paths + tokenizer.files(), recipe)
    build = partial(_write_rows, sources, tokenizer, settings.seq_length, settings.mini)
    return Conversion(f"tokenize the text with {path}", folder, [Part("rows", build, 2 * sum(map(text_bytes, paths)))])


def _write_rows(sources: list[Source], tokenizer: Tokenizer, length: int | None, mini: bool, folder: Path) -> None:
    if tokenizer.end is None:
        raise InputError(f"{tokenizer.path} needs a tokenizer_config.json beside it that names its eos_token")
    folder.mkdir()
    if is_gov_report(sources):
        write_gov_report(sources, tokenizer, length or _ROW_LENGTH, folder)
    else:
        usual, evaluated = (_MINI_ROW_LENGTH, _MINI_EVALUATION_ROWS) if mini else (_ROW_LENGTH, _EVALUATION_ROWS)
        sizes = RowSizes(length or 1, length or _ROW_LENGTH, length or usual, evaluated)
        write_own_text(sources, tokenizer, sizes, folder)
    mark_unproven(folder, "tokenized by `prepare`, and no checksum can prove them official")
