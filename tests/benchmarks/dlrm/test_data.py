"""Both prepared forms, and users' own logs."""

import gzip
import json
import math
import os
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from mlperf_train.benchmarks.dlrm import log_files
from mlperf_train.benchmarks.dlrm.layout import CRITEO
from mlperf_train.commands.prepare import prepare
from mlperf_train.config.registry import sources_of
from mlperf_train.data.order import Request
from mlperf_train.data.thread_loader import ThreadLoader
from mlperf_train.errors import InputError
from tests.support.clicks import TINY_CLICKS, as_rows, click_arrays, write_day, write_hollow_criteo, write_tiny_clicks
from tests.support.helpers import make_benchmark, read_all, settings_of

NAMES = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def rows_of(split):
    return torch.cat([block["rows"] for block in read_all(split)]).numpy()


def prepared(folder, **settings):
    return prepare(settings_of("dlrm", {"DATADIR": folder, "TARGET": 0.9} | settings), 1, thorough=True).benchmark


def test_both_official_forms_give_the_same_rows_and_leave_the_test_set_out(tmp_path):
    days = [click_arrays(5 + number, number, CRITEO) for number in range(13)]
    for number, arrays in enumerate(days):
        write_day(tmp_path, number, *arrays)
    trained, held_out = np.vstack([as_rows(*arrays) for arrays in days[:-1]]), as_rows(*days[-1])[:9]
    (tmp_path / "rows").mkdir(), (tmp_path / "val").mkdir()
    trained.tofile(tmp_path / "rows/train_data.bin"), held_out.tofile(tmp_path / "val/val_data.bin")
    for benchmark in (prepared(tmp_path), prepared(tmp_path / "rows", EVALDIR=tmp_path / "val")):
        assert np.array_equal(rows_of(benchmark.inputs.train), trained)
        assert np.array_equal(rows_of(benchmark.inputs.evaluation), held_out)
        batch = benchmark.collate(read_all(benchmark.inputs.evaluation), None)
        assert np.array_equal(batch["dense"], days[-1][1][:9]) and np.array_equal(batch["labels"], days[-1][0][:9, 0])


def test_a_batch_at_the_end_of_the_official_file_is_one_read(tmp_path, monkeypatch):
    folder, last = write_hollow_criteo(tmp_path / "criteo"), as_rows(*click_arrays(100, 0, CRITEO))
    with (folder / "train_data.bin").open("r+b") as file:
        file.seek(-last.nbytes, 2)
        file.write(last.tobytes())
    benchmark, reads, read = make_benchmark("dlrm", {"DATADIR": folder}), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or read(*arguments))
    count = len(benchmark.inputs.train)
    with ThreadLoader(benchmark.inputs.train, benchmark.collate, 2, pin_memory=False) as loader:
        [[batch]] = loader.load([[Request(np.arange(count - 6912, count), 6912, None)]])
    shutil.rmtree(folder)
    assert np.array_equal(batch["rows"][-100:], last) and reads == [1]


def test_the_loaders_threads_keep_the_order_and_read_only_a_little_ahead(tiny):
    benchmark, asked = make_benchmark("dlrm", tiny["dlrm"]), []
    requests = (asked.append(row) or [Request(np.array([row]), 1, None)] for row in range(64))
    with ThreadLoader(benchmark.inputs.train, benchmark.collate, 3, pin_memory=False) as loader:
        steps = loader.load(requests)
        assert len(asked) == 6
        assert np.array_equal(torch.cat([batch["rows"] for [batch] in steps]), as_rows(*click_arrays(64, 0)))


def test_verifying_takes_blocks_and_no_more_memory_for_more_rows(tmp_path, monkeypatch):
    peaks, reads, read = [], [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or read(*arguments))
    for count in (50_000, 400_000):
        folder = write_tiny_clicks(tmp_path / str(count), (count, count // 2))["DATADIR"]
        tracemalloc.start()
        prepared(folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 200_000 and len(reads) < 100


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        (0, 2, "the label 2"),
        (2, np.float32("inf").view(np.int32), "inf as dense value 2"),
        (5, 50, "index 50 for table 0, which takes 0 to 49"),
        (6, 3, "index 3 for table 1"),
        (16, -1, "index -1 for table 3"),
    ],
)
def test_a_bad_row_is_named(tiny, train, tmp_path, column, value, words):
    settings, rows = tiny["dlrm"] | write_tiny_clicks(tmp_path / "clicks"), as_rows(*click_arrays(64, 0))
    rows[37, column] = value
    rows.tofile(tmp_path / "clicks/train_data.bin")
    train("dlrm", settings, command="prepare").assert_refused("train_data.bin, row 38", words)
    result = train("dlrm", settings | {"NUM_WORKERS": 2})
    assert result.status == 2 and words in result.err and "Traceback" not in result.err


def test_a_run_checks_no_row_again_until_the_file_changes(tmp_path):
    settings = write_tiny_clicks(tmp_path / "clicks")
    assert not make_benchmark("dlrm", settings).inputs.is_verified
    prepared(settings["DATADIR"], **settings)
    assert make_benchmark("dlrm", settings).inputs.is_verified
    as_rows(*click_arrays(65, 3)).tofile(tmp_path / "clicks/train_data.bin")
    assert not make_benchmark("dlrm", settings).inputs.is_verified


def one_class(path):
    np.fromfile(path, np.int32).clip(max=0).tofile(path)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("train_data.bin", lambda path: os.truncate(path, 1000), "not whole rows"),
        ("val_data.bin", os.unlink, "No such file"),
        ("val_data.bin", one_class, "with a click and without"),
        ("val_data.bin", lambda path: shutil.copy(path.with_name("train_data.bin"), path), "identical"),
        ("layout.json", lambda path: path.write_text('{"dense": 3, "rows": [1], "lookups": []}'), "for each table"),
        ("layout.json", lambda path: path.write_text('{"dense": 3}'), "rows"),
    ],
)
def test_a_bad_file_is_named(train, tmp_path, name, damage, words):
    settings = write_tiny_clicks(tmp_path / "clicks")
    damage(tmp_path / "clicks" / name)
    train("dlrm", settings, command="prepare").assert_refused(name, words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder, day: (folder / "day_1_dense.npy").unlink(), "day_1_dense.npy is missing"),
        (lambda folder, day: os.truncate(folder / "day_1_dense.npy", 300), "day_1_dense.npy is cut short"),
        (lambda folder, day: os.truncate(folder / "day_1_sparse_multi_hot.npz", 900), "cannot read .*day_1_sparse"),
        (lambda folder, day: write_day(folder, 1, *day, save=np.savez_compressed), "is compressed"),
        (lambda folder, day: write_day(folder, 1, day[0].astype(int), *day[1:]), "day_1_labels.npy holds .* int64"),
        (lambda folder, day: write_day(folder, 1, day[0][1:], *day[1:]), "has 7 rows"),
        (lambda folder, day: write_day(folder, 1, day[0] + 2, *day[1:]), r"day_1_\*, row 1 has the label"),
    ],
)
def test_a_bad_day_is_named(tmp_path, damage, words):
    for number in range(3):
        write_day(tmp_path, number, *click_arrays(8, number, CRITEO))
    damage(tmp_path, click_arrays(8, 1, CRITEO))
    with pytest.raises(InputError, match=words):
        prepared(tmp_path)


def test_an_incomplete_official_download_is_refused(train, tmp_path):
    os.truncate((folder := write_hollow_criteo(tmp_path / "criteo")) / "train_data.bin", 912 * 10**6)
    train("dlrm", {"DATADIR": folder, "DEVICE": "cpu"}).assert_refused("not the official inputs")
    shutil.rmtree(folder)


def test_only_rows_of_criteos_tables_are_compared_with_the_published_checksums(tmp_path):
    def verdict(layout):
        write_tiny_clicks(folder := tmp_path / f"{layout.dense} {layout.hashed}", layout=layout)
        settings = settings_of("dlrm", {"DATADIR": folder, "TARGET": 0.9})
        return prepare(settings, 1, thorough=True).spec.verified.summary["data"]

    layouts = TINY_CLICKS, CRITEO, replace(CRITEO, hashed=True)
    assert list(map(verdict, layouts)) == ["unknown", "different", "different"]


def test_a_download_completes_the_form_that_is_there(tmp_path):
    def wanted():
        [source] = sources_of(settings_of("dlrm", {"DATADIR": tmp_path}))
        return source.hosted.name.rpartition("-")[2], len(set(source.checksums.values()))

    assert wanted() == ("logs", 2)
    (tmp_path / "day_3_dense.npy").touch()
    assert wanted() == ("reference", 72)


def raw_log(count, seed=0):
    """Return rows as Criteo has them, with None for an empty field. The first category decides most labels."""
    generator, rows = np.random.default_rng(seed), []
    for _ in range(count):
        values = generator.integers(20, size=26)
        counts = [None if each == 9 else int(each) for each in generator.integers(-3, 10, size=13)]
        hashes = [None if each == 0 else f"{each * 2654435761 % 2**32:08x}" for each in values.tolist()]
        rows.append([int((values[0] % 2 == 1) != (generator.random() < 0.05)), *counts, *hashes])
    return rows


def as_text(rows, separator="\t", end="\n"):
    return "".join(separator.join("" if cell is None else str(cell) for cell in row) + end for row in rows)


def fnv(text):
    value = 0x811C9DC5
    for byte in text.encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return value


def expected_rows(rows):
    assert fnv("foobar") == 0xBF9CF968  # The hash's published test value.
    dense = [[math.log((x or 0) + 3) if x != -3 else -math.log(2) for x in row[1:14]] for row in rows]
    hashes = np.array([[fnv(cell or "") % 2**31 for cell in row[14:]] for row in rows], np.int32)
    return as_rows(np.array([row[:1] for row in rows], np.int32), np.array(dense, np.float32), [hashes])


def parquet(path, rows, names=NAMES, change=lambda table: table):
    size = max(1, len(rows) // 4)
    pq.write_table(change(pa.table(dict(zip(names, zip(*rows, strict=True), strict=True)))), path, row_group_size=size)


def as_pandas_saves_it(table):
    for place in range(14):
        table = table.set_column(place, NAMES[place], table[place].cast(pa.float64()).fill_null(math.nan))
    table = table.set_column(14, "C1", table[14].dictionary_encode())
    return table.select(sorted(NAMES)).append_column("__index_level_0__", pa.array(range(len(table))))


HUB_NAMES = ["label", *(f"integer_feature_{n}" for n in range(1, 14))]
HUB_NAMES += [f"categorical_feature_{n}" for n in range(1, 27)]
FORMS = {
    "day_0": lambda path, rows: path.write_text(as_text(rows)),
    "day_0.gz": lambda path, rows: path.write_bytes(gzip.compress(as_text(rows).encode())),
    "train.csv": lambda path, rows: path.write_text(as_text([["Id", *NAMES], *([7, *row] for row in rows)], ",")),
    "Excel.CSV": lambda path, rows: path.write_text(
        as_text([["Clicks", *[None] * 39], [], NAMES, *rows[:9], [None] * 40, *rows[9:], []], ";", "\r\n").upper(),
        "utf-8-sig",
    ),
    "unicode.txt": lambda path, rows: path.write_text(as_text(rows), "utf-16"),
    "savetxt.dat": lambda path, rows: path.write_text(as_text([f"{row[0]:e}", *row[1:], None] for row in rows)),
    "numbered.csv": lambda path, rows: path.write_text(as_text([range(40), *rows], ",")),
    "hub.parquet": lambda path, rows: parquet(path, rows, HUB_NAMES),
    "part-0.snappy.parquet": lambda path, rows: parquet(path, rows, [f"_c{n}" for n in range(40)]),
    "pandas.parquet": lambda path, rows: parquet(path, rows, change=as_pandas_saves_it),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_log_gives_the_same_rows_in_every_form_and_its_last_tenth_is_held_out(tmp_path, monkeypatch, name):
    monkeypatch.setattr(log_files, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(log_files, "_BLOCK_ROWS", 30)
    rows = raw_log(100)
    FORMS[name](tmp_path / name, rows)
    inputs, expected = prepared(tmp_path).inputs, expected_rows(rows)
    assert np.array_equal(rows_of(inputs.train), expected[:90])
    assert np.array_equal(rows_of(inputs.evaluation), expected[90:])
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_files_are_read_in_the_order_of_their_numbers_and_no_held_out_row_is_trained_on(tmp_path, capsys):
    logs = {name: raw_log(20, seed) for seed, name in enumerate(["train/day_2", "train/day_10", "val.tsv", "test.tsv"])}
    (tmp_path / "train").mkdir()
    for name, rows in logs.items():
        (tmp_path / name).write_text(as_text(rows))
    inputs = prepared(tmp_path).inputs
    assert np.array_equal(rows_of(inputs.train), expected_rows(logs["train/day_2"] + logs["train/day_10"]))
    assert np.array_equal(rows_of(inputs.evaluation), expected_rows(logs["val.tsv"]))
    assert "not used: test.tsv" in capsys.readouterr().err
    other = prepared(tmp_path / "train", EVALDIR=tmp_path / "test.tsv").inputs
    assert np.array_equal(rows_of(other.evaluation), expected_rows(logs["test.tsv"])) and len(other.train) == 40


def test_both_unicode_forms_of_a_category_are_one(tmp_path):
    (tmp_path / "log.csv").write_text("y,i1,c1\n" + "0,1,Caf\u00e9\n1,1,cafe\u0301\n" * 10, "utf-8")
    assert {*rows_of(prepared(tmp_path).inputs.train)[:, 2]} == {fnv("cafe\u0301") % 2**31}


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_na_is_a_missing_count_and_a_category_of_its_own(tmp_path, name):
    cells = ["", "NA", "null", "NaN", r"\N"]
    rows, names = [(str(n % 2), cell, cell) for n, cell in enumerate(cells * 4)], ["y", "I1", "C1"]
    if name == "log.csv":
        (tmp_path / name).write_text(as_text([names, *rows], ","))
    else:
        parquet(tmp_path / name, rows, names)
    found = rows_of(prepared(tmp_path).inputs.train)[:5]
    assert found[:, 1].view(np.float32) == pytest.approx(math.log(3))
    assert found[:, 2].tolist() == [fnv(cell.lower()) % 2**31 for cell in cells]


def test_a_numbered_category_is_the_same_with_and_without_pandas_point(tmp_path):
    (tmp_path / "train.csv").write_text("y,i1,c1\n0,1,70.0\n1,1,\n1,1,v1.0\n")
    (tmp_path / "val.csv").write_text("y,i1,c1\n0,1,70\n1,1,7\n")
    inputs = prepared(tmp_path).inputs
    found = [*rows_of(inputs.train)[:, 2], *rows_of(inputs.evaluation)[:, 2]]
    assert found == [fnv(text) % 2**31 for text in ("70", "", "v1.0", "70", "7")]


def test_a_table_gets_twice_the_rows_of_its_values_and_a_small_one_far_more(tmp_path):
    parquet(tmp_path / "log.parquet", [(n % 2, 1, n, n % 300) for n in range(50_000)], ["Click", "I1", "C1", "C2"])
    assert prepared(tmp_path).shape.rows == pytest.approx((2 * 50_000 + 2**15, 102 * 300), rel=0.05)


def test_held_out_rows_never_replace_evaldir(tmp_path):
    (tmp_path / "log.txt").write_text(as_text(raw_log(30)))
    (tmp_path / "test.txt").write_text(as_text(row[1:] for row in raw_log(20, 1)))
    assert len(prepared(tmp_path).inputs.evaluation) == 3
    with pytest.raises(InputError, match=r"test\.txt has no label"):
        prepared(tmp_path, EVALDIR=tmp_path / "test.txt")


def test_kaggles_download_trains_as_a_custom_run(train, tmp_path):
    (folder := tmp_path / "dac").mkdir()
    (folder / "train.txt").write_text(as_text(raw_log(3000)))
    (folder / "test.txt").write_text(as_text(row[1:] for row in raw_log(20, 1)))
    (folder / "readme.txt").write_text("Display Advertising Challenge\n")
    settings = {"DATADIR": folder, "TARGET": 0.9, "BATCHSIZE": 64, "SEED": 0, "NEXP": 1, "DEVICE": "cpu"}
    train("dlrm/mini", settings).assert_refused("mlperf-train prepare")
    summary = json.loads(train("dlrm/mini", settings, "--json", command="prepare").out)
    assert (summary["train_samples"], summary["eval_samples"]) == (2700, 300)
    assert summary["verified_files"]["data"] == "unknown"  # The converted rows are no damaged download.
    result = train("dlrm/mini", settings)
    assert (result.status, result.log().value("submission_benchmark")) == (0, "dlrm_custom"), result.err
    timed = train("dlrm/mini", settings, "--part", "input", "--steps", 2, "--no-model", "--json", command="bench")
    assert json.loads(timed.out)["samples_per_second"] > 0, timed.err


def changed(row, column, value):
    rows = raw_log(30)
    rows[row][column : column + 1] = value
    return as_text(rows)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (changed(0, 0, [2]), "row 1 has '2' in column label"),
        (changed(11, 0, [None]), "row 12 has '' in column label"),
        (changed(11, 3, ["1,5"]), "row 12 has '1,5' in column I3"),
        (changed(11, 3, ["12.773"]), "row 12 has 12.773 in column I3, where the point may"),
        (changed(11, 20, ["x" * 5000]), "row 12 .* at most 4,096 bytes"),
        (changed(11, 3, []), "Row #12: Expected 40 columns, got 39"),
        (changed(0, 3, [1, 2]), "line 1 has 41 field"),
        (as_text(row[1:] for row in raw_log(30)), "has no label"),
        (as_text([[*NAMES, "split"], *([*row, "test"] for row in raw_log(30))]), "the column 'split'"),
        (as_text(raw_log(5)), "too few rows"),
        ("", "has no rows"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_bad_log_is_named(tmp_path, text, words):
    (tmp_path / "log.tsv").write_text(text)
    with pytest.raises(InputError, match=f"log.tsv.*{words}"):
        prepared(tmp_path)


def test_a_copy_of_the_training_log_cannot_evaluate(tmp_path):
    for name in ("train.txt", "val.txt"):
        (tmp_path / name).write_text(as_text(raw_log(30)))
    with pytest.raises(InputError, match="identical"):
        prepared(tmp_path)
