"""`prepare` tokenizes raw C4 and a user's own text."""

import hashlib
import json
import pickle
import shutil
import tracemalloc
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlperf_train.benchmarks.llama31 import c4, conversion
from mlperf_train.benchmarks.llama31.benchmark import Llama31Benchmark
from mlperf_train.benchmarks.llm import tokenizer as tokenizer_module
from mlperf_train.benchmarks.llm.raw_text import lowest_keys
from mlperf_train.commands.prepare import prepare
from mlperf_train.data.formats import megatron
from mlperf_train.data.formats.megatron import read_token_blocks
from mlperf_train.errors import InputError
from tests.support.assets import stock_llama, write_documents
from tests.support.helpers import make_benchmark, settings_of
from tests.support.nemo import LLAMA31
from tests.support.text_assets import sentences, write_records, write_tokenizer

SHORT = {"VAL_SAMPLES": 8, "TARGET": 0.01, "DEVICE": "cpu"}
TEXTS = sentences(120, 1)


def prepared(datadir, **settings):
    """Return the documents of both splits."""
    inputs = prepare(settings_of("llama31/mini", SHORT | {"DATADIR": datadir} | settings), 1, True).benchmark.inputs
    indexes = (split.shards[0].index_path for split in (inputs.train, inputs.evaluation))
    return [[tokens.tolist() for block in read_token_blocks(index) for tokens in block] for index in indexes]


def prepared_texts(datadir, **settings):
    return [[bytes(tokens).decode().strip() for tokens in split] for split in prepared(datadir, **settings)]


def write_text(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(texts) + "\n", "utf-8")


@pytest.mark.slow
def test_a_folder_of_text_trains_the_mini_with_only_datadir_once_it_is_prepared(tmp_path, train):
    write_text(tmp_path / "text/medieval.txt", TEXTS[:60])
    write_text(tmp_path / "text/more/constraints.md", TEXTS[60:])
    settings = {"DATADIR": tmp_path / "text"}
    train("llama31/mini", settings).assert_refused("not prepared", "tokenize the text as bytes")
    assert train("llama31/mini", settings, command="prepare").status == 0
    result = train("llama31/mini", settings | {"NEXP": 1, "DEVICE": "cpu", "MAX_STEPS": 2, "NUM_WORKERS": 0})
    assert result.log().value("submission_benchmark") == "llama31_custom" and result.log().value("eval_accuracy") < 6
    assert sorted(path.name for path in (tmp_path / "text").rglob("*")) == ["constraints.md", "medieval.txt", "more"]
    assert sorted(chain(*prepared_texts(tmp_path / "text"))) == sorted(TEXTS)


def test_the_same_documents_are_held_out_in_any_form_and_order_and_no_copy_is_trained_on(tmp_path, monkeypatch):
    write_text(tmp_path / "a/all.txt", TEXTS)
    training, evaluation = prepared_texts(tmp_path / "a")
    assert sorted(training + evaluation) == sorted(TEXTS) and 8 * 64 < len("\n\n".join(evaluation)) < 12 * 64
    monkeypatch.setattr(conversion, "_PIECE_BYTES", 100)
    records = [{"text": f"{text}\n"} for text in [*TEXTS[::-1], *evaluation, ""]]
    write_records(tmp_path / "b/1.jsonl.gz", records[:50])
    pq.write_table(pa.Table.from_pylist(records[50:]), tmp_path / "b/2.parquet")
    for name in ("README.md", "LICENSE.txt", "list.md5", "dataset_info.json", ".mlperf-train/notes.txt"):
        write_text(tmp_path / "b" / name, ["not data"])
    assert [sorted(split) for split in prepared_texts(tmp_path / "b")] == [sorted(training), sorted(evaluation)]


@pytest.mark.parametrize("by_field", [False, True])
def test_marked_evaluation_text_is_used_and_test_text_is_not(tmp_path, by_field):
    splits = {"train": TEXTS[:80], "dev": TEXTS[80:100], "test": TEXTS[100:]}
    if by_field:
        write_records(tmp_path / "all.jsonl", [{"text": t, "Split": s} for s, texts in splits.items() for t in texts])
    for split, texts in splits.items():
        if not by_field:
            write_text(tmp_path / f"wiki.{split}.raw", texts)
    training, evaluation = prepared_texts(tmp_path)
    assert training == splits["train"] and evaluation and {*evaluation} <= {*splits["dev"]}


def test_words_in_the_titles_of_texts_do_not_make_splits(tmp_path):
    for number, title in enumerate(["medieval", "constraints", "The Night Train"]):
        write_text(tmp_path / f"{title}.txt", TEXTS[number::3])
    training, evaluation = prepared_texts(tmp_path)
    assert sorted(training + evaluation) == sorted(TEXTS)


def test_one_line_for_each_document_is_enough(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS), "utf-8")
    assert sorted("\n".join(chain(*prepared_texts(tmp_path))).splitlines()) == sorted(TEXTS)


@pytest.mark.parametrize("place", ["TOKENIZER_PATH", "MODEL", "DATADIR"])
def test_a_tokenizer_gives_the_tokens_of_transformers_and_an_end_token(tmp_path, place):
    write_records(tmp_path / "text/all.jsonl", [{"text": text} for text in TEXTS])
    settings = {"VOCAB_SIZE": 99, "SEQ_LENGTH": 16}
    tokenizer = write_tokenizer(tmp_path / "text", 50)
    if place != "DATADIR":
        tokenizer, settings[place] = write_tokenizer(tmp_path / "model"), tmp_path / "model"
        sizes = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 128}
        stock_llama(**sizes | LLAMA31).save_pretrained(tmp_path / "model")
    expected = [[*tokens, tokenizer.eos_token_id] for tokens in tokenizer(TEXTS, add_special_tokens=False).input_ids]
    assert sorted(chain(*prepared(tmp_path / "text", **settings))) == sorted(expected)


def test_a_changed_file_is_tokenized_again(tmp_path):
    for texts in (TEXTS[:100], TEXTS):
        write_text(tmp_path / "all.txt", texts)
        assert sorted(chain(*prepared_texts(tmp_path))) == sorted(texts)


@pytest.mark.parametrize(
    ("name", "records", "settings", "message"),
    [
        ("a.jsonl", [{"text": "short"}], {}, "has 6 distinct tokens, but VAL_SAMPLES=8"),
        ("a.jsonl", [{"text": " ".join(TEXTS)}], {}, "would leave 0 tokens to train on"),
        ("a.jsonl", [], {}, "has 0 distinct tokens"),
        ("test.jsonl", [{"text": "a"}], {}, "no text to train on.*test.jsonl"),
        ("train_val.jsonl", [{"text": "a"}], {}, "named both for training and for evaluation"),
        ("a.jsonl", [{"text": "a", "split": "two"}], {}, "line 1 must have train, val or test"),
        ("a.jsonl", [{"text": "a", "is_test": flag} for flag in (0, 1)], {}, "assign splits in its field 'is_test'"),
        ("a.jsonl", [{"text": "a"}], {"VOCAB_SIZE": 300}, "no tokenizer.json.*TOKENIZER_PATH"),
        ("a.jsonl", [{"text": "a"}], {"TOKENIZER_PATH": "/absent"}, "TOKENIZER_PATH=/absent is neither"),
    ],
)
def test_unusable_text_is_refused(tmp_path, name, records, settings, message):
    write_records(tmp_path / name, records)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, **settings)


def test_a_tokenizer_that_is_larger_than_the_model_is_refused(tmp_path):
    write_text(tmp_path / "all.txt", TEXTS)
    with pytest.raises(InputError, match=f"Set VOCAB_SIZE={len(write_tokenizer(tmp_path))},"):
        prepared(tmp_path, VOCAB_SIZE=50)


def test_the_lowest_keys_are_those_of_a_full_sort():
    rng = np.random.default_rng(0)
    for wanted in (1, 50, 400, 10_000):
        sized = [(key, key % 7 + 1) for key in rng.integers(0, 300, 500).tolist()]
        distinct = sorted({*sized})
        needed = distinct[: np.searchsorted(np.cumsum([size for _, size in distinct]), wanted) + 1]
        assert lowest_keys(sized, wanted) == ({key for key, _ in needed}, sum(size for _, size in needed))


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_BATCH_TEXTS", 64)
    peaks = []
    for count in (1000, 4000):
        write_text(tmp_path / f"{count}/all.txt", [f"{number} {'word ' * 100}" for number in range(count)])
        settings = settings_of("llama31/mini", SHORT | {"DATADIR": (folder := tmp_path / str(count))})
        tracemalloc.start()
        while step := Llama31Benchmark.find_conversion(settings, folder):
            (folder := step.folder).mkdir(parents=True)
            pickle.loads(pickle.dumps(step.parts[0])).build(folder / step.parts[0].name)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.fixture
def raw_c4(tmp_path, monkeypatch):
    """Write C4 with two files in each group, and return what the reference makes of it for 405B."""
    monkeypatch.setattr(c4, "_FILES_PER_GROUP", 2)
    monkeypatch.setattr(c4, "_VALIDATION_DOCUMENTS", 45)
    monkeypatch.setattr(megatron, "_AT_ONCE", 16)
    tokenizer, texts = write_tokenizer(tmp_path / "c4/tokenizer"), {}
    names = [f"train.{n:05}-of-01024" for n in range(11, 17)] + [f"validation.{n:05}-of-00008" for n in range(4)]
    for seed, name in enumerate(names):
        texts[name] = [*sentences(19, seed), ""]
        write_records(tmp_path / f"c4/en/c4-{name}.json.gz", [{"text": text, "url": "u"} for text in texts[name]])
    joined = {"train.en_6": [text for name in names[1:3] for text in texts[name]]}
    joined["train.en_7"] = [text for name in names[3:5] for text in texts[name]]
    joined["validation-91205-samples.en"] = [text for name in names[6:] for text in texts[name]][:45]
    checksums = {}
    for name, own in joined.items():
        documents = [tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)) for text in own if text]
        index = write_documents(tmp_path / f"reference/c4-{name}_text_document.idx", documents)
        checksums |= {p.name: hashlib.md5(p.read_bytes()).hexdigest() for p in (index.with_suffix(".bin"), index)}
    return SHORT | {"DATADIR": tmp_path / "c4", "MODEL_SIZE": "405b", "SEQ_LENGTH": 16}, checksums


@pytest.mark.parametrize("published", [True, False])
def test_raw_c4_gives_the_references_files_and_only_their_checksums_make_it_official(
    raw_c4, train, monkeypatch, tmp_path, published
):
    settings, checksums = raw_c4
    if published:
        monkeypatch.setitem(c4.C4, "405b", replace(c4.C4["405b"], checksums=checksums))
    folder = Path(json.loads(train("llama31/mini", settings, "--json", command="prepare").out)["datadir"])
    for path in (tmp_path / "reference").iterdir():
        assert (folder / "tokens" / path.name).read_bytes() == path.read_bytes()
    shutil.rmtree(folder.with_name("c4-pieces"))
    benchmark = make_benchmark("llama31/mini", settings)
    assert (benchmark.traits()["samples"] == benchmark.rules_traits()["samples"]) == published


def test_an_incomplete_or_ambiguous_c4_is_refused_before_anything_is_tokenized(raw_c4, train):
    datadir = raw_c4[0]["DATADIR"]
    shutil.copytree(datadir / "en", datadir / "en.noblocklist")
    train("llama31", {"DATADIR": datadir}, command="prepare").assert_refused("several folders")
    (datadir / "en/c4-train.00013-of-01024.json.gz").unlink()
    train("llama31", {"DATADIR": datadir / "en"}, command="prepare").assert_refused("c4-train.00013-of-01024", "TARGET")


def test_a_few_files_of_c4_are_a_users_text(tmp_path):
    write_records(tmp_path / "c4-train.00000-of-01024.json.gz", [{"text": text} for text in TEXTS])
    assert sorted(chain(*prepared_texts(tmp_path))) == sorted(TEXTS)


def test_a_cache_inside_the_data_is_not_data(tmp_path, monkeypatch):
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "cache"))
    write_records(tmp_path / "text.jsonl", [{"text": text} for text in TEXTS])
    assert prepared_texts(tmp_path) == prepared_texts(tmp_path)
