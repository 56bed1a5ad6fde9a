"""`prepare` builds BERT's samples from the official text, as the reference does, and from a user's own."""

import gzip
import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from mlperf_train.benchmarks.bert import own_text, wikipedia
from mlperf_train.benchmarks.bert.benchmark import BertBenchmark
from mlperf_train.benchmarks.bert.data import find_samples
from mlperf_train.benchmarks.bert.flat import checksum_of
from mlperf_train.benchmarks.bert.wordpiece import ID_TYPE, Tokenizer
from mlperf_train.data.conversion import convert
from mlperf_train.data.split import Reader
from tests.support.assets import stock_bert, write_hdf5
from tests.support.helpers import make_benchmark, read_all

FIXTURE = Path(__file__).with_name("text")
PART = FIXTURE / "part-00000-of-00001"
VOCABULARY = (FIXTURE / "vocab.txt").read_text("utf-8").split()
# perf/bert_samples.py prints this for the samples that MLCommons' create_pretraining_data.py draws from PART.
REFERENCE_DIGEST = "cc061fc5ea96d2200db80331cb1d2e42180f9a607d64f2b983f736f5d2091c50"
FIELDS = ("tokens", "segments", "masked", "labels", "next_sentence")


def digests(samples):
    arrays = (np.hstack([sample[name] for name in FIELDS]).astype("<i4") for sample in samples)
    return [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]


def documents(first, count):
    return [
        [f"Boat {number} is in on day {day}." for day in range(1 + number % 4)]
        for number in range(first, first + count)
    ]


def as_text(some):
    return "\n\n".join(map("\n".join, some)) + "\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    stock_bert(vocab_size=len(VOCABULARY), max_position_embeddings=64).save_pretrained(folder)
    shutil.copy(FIXTURE / "vocab.txt", folder)
    return folder


@pytest.fixture
def settings(tiny, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    return tiny["bert"] | {"MODEL": model, "DATADIR": tmp_path / "data"}


@pytest.fixture
def prepared(train, settings):
    def run(**changes):
        result = train("bert", settings | changes, "--json", command="prepare")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def write_release(datadir, archived=False):
    """Write a small text in the layout of MLCommons' download."""
    (folder := datadir / "results4").mkdir()
    for number, name in enumerate(("eval.txt", "part-00000-of-00002", "part-00001-of-00002")):
        (folder / name).write_text(as_text(documents(100 * number, 4)))
    sums = (f"{hashlib.md5(path.read_bytes()).hexdigest()}  ./{path.name}\n" for path in folder.iterdir())
    (datadir / "bert_reference_results_text_md5.txt").write_text("".join(sums))
    (datadir / "License.txt").write_text("A licence.")
    (folder / "eval.md5").write_text("0" * 32)
    if archived:
        with tarfile.open(datadir / "results_text.tar.gz", "w:gz") as tar:
            tar.add(folder, "results4")
            tar.add(folder / "eval.md5", "../../outside")
        shutil.rmtree(folder)
    return folder


def texts_of(tmp_path):
    (folder,) = tmp_path.glob("cache/bert-text/*/results4")
    return "".join(map(Path.read_text, sorted(folder.glob("part-*")))), (folder / "eval.txt").read_text()


def test_awkward_text_gives_the_references_samples_and_its_pick_for_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(wikipedia, "EVALUATION_SAMPLES", 37)
    for name in (PART.name, "eval.txt"):
        shutil.copy(PART, tmp_path / name)
    convert(conversion := wikipedia.sampling([tmp_path / PART.name], VOCABULARY, 512, True))
    train, evaluation = find_samples(conversion.folder, None)
    found = digests(read_all(train))
    assert hashlib.sha256("".join(found).encode()).hexdigest() == REFERENCE_DIGEST
    assert digests(Reader(train).read(np.array([5, 6, 7, 2, len(train) - 1]))) == [*found[5:8], found[2], found[-1]]
    assert digests(read_all(evaluation)) == [found[int(number * (len(found) / 37))] for number in range(37)]
    assert evaluation.shards[0].checksum == checksum_of(sample["tokens"] for sample in read_all(evaluation))


def test_the_checksum_is_the_one_that_nvidias_script_prints():
    assert (
        checksum_of([np.array([101, 7, 102], np.uint16), np.array([101, 30521])]) == "ff2af1ab8269815a0b3eddd76f15372a"
    )


def test_a_cased_vocabulary_keeps_case_and_accents():
    vocabulary = ["[UNK]", "A", "a", "Caf\u00e9", "cafe", "!"]
    assert np.frombuffer(Tokenizer(vocabulary).encode("A Caf\u00e9!"), ID_TYPE).tolist() == [1, 3, 5]


def test_the_archive_and_both_folders_give_the_same_samples(prepared, settings, tmp_path):
    folder = write_release(settings["DATADIR"])
    (download := tmp_path / "download").mkdir()
    write_release(download, archived=True)
    before = sorted(download.rglob("*"))
    found = [prepared(DATADIR=datadir) for datadir in (folder.parent, folder, download)]
    assert len({each["data_fingerprint"] for each in found}) == 1 and found[0]["datadir"] == found[1]["datadir"]
    assert sorted(download.rglob("*")) == before and not list(tmp_path.rglob("outside"))
    assert any(reason.startswith("evaluation checksum") for reason in found[0]["departures"])


@pytest.mark.slow
def test_a_download_keeps_its_samples_and_rows_and_a_run_trains_on_them(prepared, settings, train, tmp_path):
    write_release(datadir := settings["DATADIR"], archived=True)
    (store := datadir / ".mlperf-train").mkdir()
    train("bert", settings).assert_refused("not prepared", "unpack results_text.tar.gz")
    samples = Path(prepared(PACKED_ROWS=1)["datadir"])
    assert samples.is_relative_to(store) and list(store.glob("packed/*/index.json"))
    assert {path.name for path in tmp_path.glob("cache/*")} <= {"verified"}
    first, second = sorted(samples.glob("part-*"))
    kept, content = first.stat().st_mtime_ns, second.read_bytes()
    second.unlink()
    train("bert", settings).assert_refused("not prepared", "build the masked samples")
    prepared()
    assert (first.stat().st_mtime_ns, second.read_bytes()) == (kept, content)
    assert train("bert", settings).log().first("data_fingerprint").metadata["verified"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("results4/part-00001-of-00002", b"Other text.", "part-00001-of-00002 is damaged or changed"),
        ("results4/part-00001-of-00002", None, "part-00001-of-00002 is missing"),
        ("results4/eval.txt", None, "has no eval.txt"),
        ("results_text.tar.gz", b"<html>", "cannot read"),
        ("results_text.tar.gz", slice(-4), "cannot read"),
        ("results_text.tar.gz", gzip.compress(bytes(10240)), "holds no text files"),
    ],
    ids=["changed", "missing", "no evaluation", "no archive", "cut archive", "empty archive"],
)
def test_a_faulty_download_is_refused(settings, train, name, content, words):
    write_release(settings["DATADIR"], archived=name.endswith(".gz"))
    path = settings["DATADIR"] / name
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    train("bert", settings, command="prepare").assert_refused(words)


def test_the_licence_and_checksums_of_a_download_are_not_text_to_train_on(settings, train):
    shutil.rmtree(write_release(settings["DATADIR"]))
    train("bert", settings, command="prepare").assert_refused("holds no training shards", "--download")


def test_samples_are_found_where_the_list_above_their_text_is_not_mounted(prepared, settings):
    folder = write_release(settings["DATADIR"])
    built = prepared(DATADIR=folder)["datadir"]
    (folder.parent / "bert_reference_results_text_md5.txt").unlink()
    assert make_benchmark("bert", settings | {"DATADIR": folder}).inputs.train.shards[0].path.is_relative_to(built)


def test_a_runs_logs_among_the_text_are_not_text(prepared, settings):
    (logs := settings["DATADIR"] / "logs").mkdir(parents=True)
    (settings["DATADIR"] / "job_postings.json").write_text(
        json.dumps([{"text": as_text([each])} for each in documents(0, 12)])
    )
    before = prepared()["datadir"]
    for name in ("result_0.txt", "job_17-2.json", "NOTICE.txt"):
        (logs / name).write_text('{"text": "A log."}')
    assert prepared()["datadir"] == before


def test_own_text_beside_the_official_text_is_named_as_unused(settings, train):
    write_release(settings["DATADIR"], archived=True)
    (settings["DATADIR"] / "mine.txt").write_text("My text.")
    assert "mine.txt" in train("bert", settings, command="prepare").err


def test_samples_are_preferred_to_the_text_beside_them(prepared, settings, tiny):
    shutil.copytree(tiny["bert"]["DATADIR"], settings["DATADIR"], dirs_exist_ok=True)
    shutil.move(write_release(settings["DATADIR"]), settings["DATADIR"] / "download")
    assert prepared()["datadir"] == str(settings["DATADIR"])


def test_only_the_published_evaluation_set_passes_as_official(prepared, settings, train, monkeypatch, tmp_path):
    write_release(settings["DATADIR"]).with_name("bert_reference_results_text_md5.txt").unlink()
    found = prepared()
    samples = read_all(make_benchmark("bert", settings).inputs.evaluation)
    columns = ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids", "next_sentence_labels")
    rows = [{column: np.array(each[name]) for column, name in zip(columns, FIELDS, strict=True)} for each in samples]
    for name, count in (("training samples", "train_samples"), ("evaluation samples", "eval_samples")):
        monkeypatch.setitem(BertBenchmark.official_traits, name, found[count])
    forms = [{"TARGET": ""}, {"TARGET": "", "EVALDIR": write_hdf5(tmp_path / "eval.hdf5", rows)}]
    for changes in forms:
        train("bert", settings | changes, command="prepare").assert_refused("not the official evaluation set", "611d8b")
        train("bert", settings | changes).assert_refused("evaluation checksum", "611d8b", "set TARGET")
        assert any("evaluation checksum" in reason for reason in prepared(**changes | {"TARGET": 0.72})["departures"])
    checksum = checksum_of(sample["tokens"] for sample in samples)
    monkeypatch.setitem(BertBenchmark.official_traits, "evaluation checksum", checksum)
    for changes in forms:
        assert not any("checksum" in reason for reason in prepared(**changes)["departures"])


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ('It sank. "Why?" Dr. J. Roe asked, e.g. of Mr. Poe.', 'It sank.|"Why?"|Dr. J. Roe asked, e.g. of Mr. Poe.'),
        ("A title\nThe boat cost\n  about 4.50 in all. It\nsank.", "A title|The boat cost about 4.50 in all.|It sank."),
        ("no full stops\nin these lines", "no full stops|in these lines"),
        ("all is small.\nand on its own line.", "all is small.|and on its own line."),
        ("\u6e2f\u3002\u53e3\uff01\u706f", "\u6e2f\u3002|\u53e3\uff01|\u706f"),
        ("word " * 150, " ".join(["word"] * 100) + "|" + " ".join(["word"] * 50)),
    ],
)
def test_paragraphs_become_sentences(text, sentences):
    assert list(own_text.sentences_of(text)) == sentences.split("|")


def test_each_form_of_a_users_text_gives_the_same_samples(prepared, tmp_path):
    some, found = documents(0, 12), set()
    paragraphs = list(map(" ".join, some))
    forms = {
        "lines.txt": as_text(some).encode(),
        "Windows.TXT": "\r\n\r\n".join(paragraphs).replace(" is ", "\r\nis ").encode("utf-16"),
        "records.jsonl.gz": gzip.compress(
            "\n".join(json.dumps({"id": 1, "Text": each}) for each in paragraphs).encode()
        ),
    }
    for name, content in forms.items():
        (folder := tmp_path / name[:4]).mkdir()
        (folder / name).write_bytes(content)
        (folder / "README.md").write_text("This is not data.")
        found.add(prepared(DATADIR=folder)["data_fingerprint"])
    assert len(found) == 1


def test_held_out_text_shares_no_sentence_with_the_rest(prepared, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(own_text, "_PART_CHARACTERS", 1000)
    some = [[*document, "The same footer stands under each page of this text."] for document in documents(0, 15) * 2]
    (settings["DATADIR"] / "pages.txt").write_text(as_text(some))
    assert len(list(Path(prepared()["datadir"]).glob("part-*"))) > 1
    trained, held_out = ({*text.splitlines()} - {""} for text in texts_of(tmp_path))
    assert len({line.split()[1] for line in held_out}) == 2 and not trained & held_out
    assert trained | held_out == {sentence for document in some for sentence in document}


def test_marked_files_are_evaluated_and_never_trained_on(train, settings, tmp_path):
    for number, name in enumerate(("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt")):
        (settings["DATADIR"] / name).write_text(as_text(documents(10 * number, 4)))
    (settings["DATADIR"] / "more.csv").touch()
    (unused,) = (line for line in train("bert", settings, command="prepare").err.splitlines() if "not used" in line)
    assert unused.startswith("2 file(s)") and "more.csv" in unused and "wiki.test.txt" in unused
    assert texts_of(tmp_path) == (as_text(documents(0, 4)) + "\n", as_text(documents(10, 4)) + "\n")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.txt": "One document."}, "too little text to hold some out"),
        ({"a.txt": " \n"}, "has no text"),
        ({"a.txt": "Some text.", "eval.txt": ""}, "eval.txt has no text"),
        ({"val.txt": "Some text."}, "no training text"),
        ({"a.jsonl": '{"text": "Some text."}\n{"text": '}, "a.jsonl, line 2"),
    ],
)
def test_unusable_text_is_refused(settings, train, files, words):
    for name, text in files.items():
        (settings["DATADIR"] / name).write_text(text)
    train("bert", settings, command="prepare").assert_refused(words)


def test_text_needs_the_models_vocabulary_and_evaldir_needs_samples(settings, train, tiny):
    folder = write_release(settings["DATADIR"])
    train("bert", settings | {"MODEL": tiny["bert"]["MODEL"]}, command="prepare").assert_refused("has no vocab.txt")
    train("bert", settings | {"EVALDIR": folder / "eval.txt"}, command="prepare").assert_refused("must hold samples")
