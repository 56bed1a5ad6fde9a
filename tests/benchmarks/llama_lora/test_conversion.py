"""`prepare` tokenizes raw GovReport and a user's prompts and answers."""

import json
import shutil
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlperf_train.benchmarks.llama_lora import gov_report
from mlperf_train.commands.prepare import prepare
from mlperf_train.errors import InputError
from tests.support.helpers import read_all, settings_of
from tests.support.text_assets import sentences, write_records, write_tokenizer

PAIRS = list(zip(sentences(60, 1), sentences(60, 2, 2, 5), strict=True))
RECORDS = [{"prompt": prompt, "completion": f" {answer}"} for prompt, answer in PAIRS]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny["llama_lora"]["MODEL"], tmp_path_factory.mktemp("model") / "llama")
    return folder, write_tokenizer(folder)


@pytest.fixture
def prepared(model, tmp_path):
    def benchmark(**changes):
        settings = {"DATADIR": tmp_path, "MODEL": model[0]} | changes
        return prepare(settings_of("llama_lora/mini", settings), 1, thorough=True).benchmark

    return benchmark


def examples_in(split):
    """Return the tokens and the labelled tokens of each example, which starts with token 1 and ends with token 2."""
    examples = []
    for row in read_all(split):
        ends = np.flatnonzero(row["tokens"] == 2) + 1
        *own, padding = zip(np.split(row["tokens"], ends), np.split(row["labels"], ends), strict=True)
        assert (padding[1] == -100).all()
        for tokens, labels in own:
            assert [hidden for hidden, _ in groupby(labels == -100)] == [True, False]
            examples.append((tokens.tolist(), labels[labels != -100].tolist()))
    return examples


def expected_examples(tokenizer, pairs):
    answers = [[*tokenizer(answer, add_special_tokens=False).input_ids, 2] for _, answer in pairs]
    return [(tokenizer(prompt).input_ids + answer, answer) for (prompt, _), answer in zip(pairs, answers, strict=True)]


def test_only_answers_are_labelled_and_a_tenth_is_held_out_with_its_copies(model, prepared, tmp_path):
    write_records(tmp_path / "pairs.jsonl", RECORDS * 2)
    inputs = prepared().inputs
    training, evaluation = examples_in(inputs.train), examples_in(inputs.evaluation)
    assert sorted(training + evaluation) == sorted(expected_examples(model[1], PAIRS) * 2)
    assert inputs.length == 256 and 4 <= len(evaluation) <= 24 and not any(each in training for each in evaluation)


@pytest.mark.parametrize(
    ("record", "text", "answer"),
    [
        ({"Question": "it rose", "Answer": "costs"}, "it rose\ncosts", "costs"),
        ({"instruction": "said", "input": "", "output": " costs", "text": "of"}, "said costs", " costs"),
        ({"response": "it", "context": "of", "instruction": "said"}, "said\n\nof\nit", "it"),
        ({"text": "it rose ", "summary": 12}, "it rose 12", "12"),
        ({"text": "it rose", "id": 3}, "it rose", " it rose"),
    ],
)
def test_the_usual_fields_make_the_prompt_and_the_answer(model, prepared, tmp_path, record, text, answer):
    write_records(tmp_path / "train.jsonl", RECORDS)
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "valid.parquet")
    [(tokens, labelled)] = examples_in(prepared().inputs.evaluation)
    assert tokens == model[1](f"{text}</s>").input_ids
    assert "".join(model[1].convert_ids_to_tokens(labelled)).replace("▁", " ") == f"{answer}</s>"


def test_an_evaluated_example_is_not_trained_on_and_each_loss_is_reported(model, prepared, tmp_path, capsys):
    unusable = [{"prompt": "it " * 70, "completion": "of"}, {"prompt": "it", "completion": None}]
    (tmp_path / "train.json").write_text(json.dumps(RECORDS + unusable, indent=1))
    write_records(tmp_path / "test.jsonl", RECORDS[:5])
    inputs, expected = prepared(SEQ_LENGTH=70).inputs, expected_examples(model[1], PAIRS)
    assert (examples_in(inputs.evaluation), examples_in(inputs.train)) == (expected[:5], expected[5:])
    notes = capsys.readouterr().err
    assert all(words in notes for words in ("1 example(s) have over 70", "1 example(s) have an empty", "5 training"))


def test_rows_grow_to_hold_the_longest_example(prepared, tmp_path):
    write_records(tmp_path / "pairs.jsonl", [*RECORDS, {"prompt": "it " * 300, "completion": "of"}])
    assert prepared().inputs.length == 512


def test_plain_text_is_cut_into_rows_and_every_token_is_learned_once(model, prepared, tmp_path):
    (tmp_path / "book.txt").write_text(text := " ".join(sentences(150, 3)) + "\n", "utf-8")
    inputs = prepared().inputs
    labels = np.concatenate([row["labels"] for split in (inputs.train, inputs.evaluation) for row in read_all(split)])
    assert inputs.length == 256 and sorted(labels[labels != -100]) == sorted(model[1](f"{text}</s>").input_ids[1:])


def test_a_run_trains_on_them_with_the_tokenizer_in_datadir_if_the_model_has_none(tiny, train, tmp_path):
    write_records(tmp_path / "data/pairs.jsonl", RECORDS)
    settings = tiny["llama_lora"] | {"DATADIR": tmp_path / "data", "SEQ_LENGTH": 64}
    train("llama_lora", settings, command="prepare").assert_refused("neither it nor MODEL has a tokenizer.json")
    write_tokenizer(tmp_path / "data")
    train("llama_lora", settings).assert_refused("not prepared")
    assert train("llama_lora", settings, command="prepare").status == 0
    first, last = (record.value for record in train("llama_lora", settings).log().all("eval_accuracy"))
    assert last < first


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"messages": []}], "line 1 needs the fields `prompt` and `completion`.* but has messages"),
        ([{"question": "it", "context": "of", "text": "it"}], "line 1 needs the fields"),
        ([RECORDS[0], {"prompt": "it"}], "line 2 has no field 'completion'"),
        ([RECORDS[0], {"completion": "it"}], "line 2 has no prompt"),
        ([{"prompt": [{"role": "user"}], "completion": "it"}], "line 1 needs text in its field 'prompt'"),
        (RECORDS[:1] * 9, "no example is left for the train rows"),
        ([], "no example is left"),
    ],
)
def test_unusable_records_are_refused(prepared, tmp_path, records, message):
    write_records(tmp_path / "pairs.jsonl", records)
    with pytest.raises(InputError, match=message):
        prepared()


def reference_rows(tokenizer, pairs, shares, batch, length, masks):
    documents = []
    for report, summary in pairs:
        prompt = f"### Summarize the following text:\n {report}\n ### Summary:\n"
        tokens = tokenizer(f"{prompt} {summary}{tokenizer.eos_token}").input_ids
        hidden = len(tokenizer(prompt).input_ids)
        documents += [(tokens, [-100] * hidden + tokens[hidden:-1] + [-100] if masks else tokens)] * (
            len(tokens) <= length
        )
    assert shares * batch < len(documents) < len(pairs)
    rows = []
    for share in np.array_split(np.arange(len(documents)), shares):
        for numbers in np.split(share, range(batch, len(share), batch)):
            joined = np.concatenate([documents[number] for number in numbers], 1)
            rows += [joined[:, end - length : end].tolist() for end in range(length, joined.shape[1] + 1, length)]
    return rows


def test_gov_report_is_packed_as_the_reference_does_but_is_not_official(model, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(gov_report, "_DOCUMENTS_AT_ONCE", 4)
    splits = {"train": PAIRS, "validation": list(zip(sentences(25, 4), sentences(25, 5, 2, 5), strict=True))}
    for split, pairs in (splits | {"test": [("it", None)]}).items():
        records = [{"id": "crs_1", "pid": "crs_1_0", "input": report, "output": summary} for report, summary in pairs]
        write_records(tmp_path / f"gov_report/{split}.jsonl", records)
    length = sorted(len(tokens) for tokens, _ in expected_examples(model[1], PAIRS))[40] + 48
    benchmark = prepared(SEQ_LENGTH=length)
    for split, pairs, shares in zip(
        (benchmark.inputs.train, benchmark.inputs.evaluation), splits.values(), (8, 2), strict=True
    ):
        found = [[row["tokens"].tolist(), row["labels"].tolist()] for row in read_all(split)]
        assert found == reference_rows(model[1], pairs, shares, 4, length, masks=shares == 2)
    assert benchmark.traits()["samples"] != benchmark.rules_traits()["samples"]
