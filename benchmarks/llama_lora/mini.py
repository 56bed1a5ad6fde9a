"""Functions of Python's standard library, each summarised by its docstring's first line, as parquet."""

import ast
import hashlib
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from mlperf_train.benchmarks.llama_lora.gov_report import PROMPT
from mlperf_train.benchmarks.llm.model import IGNORED_LABEL
from mlperf_train.errors import InputError, reading
from mlperf_train.weights.checkpoint import read_json

_LENGTH = 256
_LONGEST_DOCUMENT = 80
_EVALUATION_ROWS = 8
# Their short functions are the same from Python 3.10 to 3.13, so one target suits all of those.
_HELD_OUT_MODULES = ("calendar", "codecs", "difflib", "ftplib", "heapq", "queue", "smtplib", "socket", "tempfile")


def write_docstring_summaries(model_folder: Path, folder: Path) -> None:
    """Follow the reference's GovReport preparation: only evaluation masks the prompt, and documents span rows."""
    with reading(model_folder / "tokenizer.json"):
        tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    end = read_json(model_folder / "config.json").get("eos_token_id")
    if not isinstance(end, int):
        raise InputError(f"{model_folder / 'config.json'} needs one eos_token_id to build the mini data")
    for split, documents in split_functions(Path(sysconfig.get_path("stdlib"))).items():
        tokens: list[int] = []
        labels: list[int] = []
        for code, summary in documents:
            prompt = tokenizer.encode(PROMPT.format(text=code)).ids
            answer = tokenizer.encode(f" {summary}", add_special_tokens=False).ids
            if len(prompt) + len(answer) < _LONGEST_DOCUMENT:
                document, hidden = [*prompt, *answer, end], [IGNORED_LABEL] * len(prompt)
                tokens += document
                labels += document if split == "train" else [*hidden, *answer, IGNORED_LABEL]
        rows = len(tokens) // _LENGTH if split == "train" else _EVALUATION_ROWS
        if not 0 < rows <= len(tokens) // _LENGTH:
            raise InputError("this Python ships too little source of its standard library to build the mini data")
        input_rows, label_rows = np.array([tokens, labels], np.int32)[:, : rows * _LENGTH].reshape(2, rows, -1)
        table = {"input_ids": list(input_rows), "labels": list(label_rows)}
        pq.write_table(pa.table(table), folder / f"{split}-00000-of-00001.parquet")


def split_functions(library: Path) -> dict[str, list[tuple[str, str]]]:
    """Return (code, summary) pairs for each split, ordered by hash. Summaries are unique across both splits."""
    paths = sorted(library.glob("*.py"), key=lambda path: (path.stem in _HELD_OUT_MODULES, path.name))
    functions = {summary: (path.stem, code) for path in paths for code, summary in _functions(path)}
    splits: dict[str, list[tuple[str, str]]] = {"train": [], "validation": []}
    for summary in sorted(functions, key=lambda summary: hashlib.sha256(summary.encode()).digest()):
        module, code = functions[summary]
        splits["validation" if module in _HELD_OUT_MODULES else "train"].append((code, summary))
    return splits


def _functions(path: Path) -> Iterator[tuple[str, str]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
            summary = docstring.splitlines()[0].strip()
            if summary.endswith(".") and len(summary.split()) >= 4:
                del node.body[0]
                yield ast.unparse(node), summary
