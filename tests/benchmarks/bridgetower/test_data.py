"""Tables of images and texts, as people save them."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from mlperf_train.data.images.jpeg_batches import JpegBatch, Packer
from mlperf_train.host import page_cache
from tests.support.assets import cartoon_rows, write_cartoons
from tests.support.helpers import make_benchmark, read_all

TEXTS = ["a cat", '" , a "dog" , asleep', "café; two\nlines", "=1+1", "an eel", "a hen"]
IMAGES = [row["image"]["bytes"] for row in cartoon_rows(len(TEXTS), 0)]
NAMES = [f"my images/{number}.jpg" for number in range(len(TEXTS))]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/my images").mkdir(parents=True)
    for name, image in zip(NAMES, IMAGES, strict=True):
        (tmp_path / "data" / name).write_bytes(image)
    return tmp_path / "data"


@pytest.fixture
def settings(tiny, folder):
    return tiny["bridgetower"] | {"DATADIR": folder, "BATCHSIZE": 2}


def pairs(settings):
    inputs = make_benchmark("bridgetower", settings).inputs
    return [[(each["image"], each["text"]) for each in read_all(split)] for split in (inputs.train, inputs.evaluation)]


def write_csv(path, header=("image", "text"), above="", encoding="utf-8", names=NAMES, **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(above)
        csv.writer(file, **dialect).writerows([header, *zip(names, TEXTS, strict=True), ()])


def write_jsonl(path):
    rows = (json.dumps({"file_name": name, "caption": text}) for name, text in zip(NAMES, TEXTS, strict=True))
    path.write_text("\ufeff" + "\r\n\r\n".join(rows))


def write_parquet(path, images):
    write_cartoons(path, [{"image": image, "text": text} for image, text in zip(images, TEXTS, strict=True)])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("pairs.csv", write_csv),
        ("PAIRS.CSV", lambda path: write_csv(path, ("File Name", "Caption"), encoding="utf-8-sig", delimiter=";")),
        ("pairs.csv", lambda path: write_csv(path, above="My pairs\r\n\r\n", quoting=csv.QUOTE_ALL)),
        ("pairs.csv", lambda path: write_csv(path, names=[name.replace("/", "\\") for name in NAMES])),
        ("pairs.tsv", lambda path: write_csv(path, encoding="utf-16", delimiter="\t")),
        ("metadata.jsonl", write_jsonl),
        ("pairs.parquet", lambda path: write_parquet(path, IMAGES)),
        ("pairs.parquet", lambda path: write_parquet(path, NAMES)),
        ("pairs.parquet", lambda path: write_parquet(path, [{"bytes": None, "path": name} for name in NAMES])),
    ],
)
def test_every_format_yields_the_same_pairs_and_no_file_is_added(settings, folder, name, write):
    write(folder / name)
    before = sorted(folder.rglob("*"))
    train, held_out = pairs(settings)
    assert sorted(train + held_out) == sorted(zip(IMAGES, TEXTS, strict=True)) and len(held_out) == 2
    assert sorted(folder.rglob("*")) == before


def test_the_contests_layout_yields_its_descriptions_and_its_test_set_is_unused(settings, folder):
    splits = {"train-00000-of-00002": 7, "train-00001-of-00002": 6, "validation-00000-of-00001": 3, "test-0": 4}
    rows = [cartoon_rows(count, seed) for seed, count in enumerate(splits.values())]
    for name, split in zip(splits, rows, strict=True):
        write_cartoons(folder / f"matching/{name}.parquet", split)
    expected = [[(row["image"]["bytes"], row["image_description"]) for row in split] for split in rows]
    assert pairs(settings) == [expected[0] + expected[1], expected[2]]
    assert {text for _, text in pairs(settings | {"TEXT_COLUMN": "label"})[1]} == {"A"}


def test_captions_of_one_image_are_held_out_together(settings, folder):
    rows = (f"{name},caption {number}" for name in NAMES for number in range(5))
    (folder / "pairs.csv").write_text("\n".join(["image,text", *rows]))
    train, held_out = ({image for image, _ in split} for split in pairs(settings))
    assert (len(train), len(held_out), train & held_out) == (4, 2, set())


@pytest.mark.parametrize("name", [lambda row: NAMES[row % 6], lambda row: f"{row}.jpg", lambda _: None])
def test_copies_of_an_image_in_parquet_are_held_out_together(settings, folder, name):
    rows = [{"image": {"bytes": image, "path": name(row)}, "text": f"{row}"} for row, image in enumerate(IMAGES * 5)]
    write_cartoons(folder / "pairs.parquet", rows)
    train, held_out = ({image for image, _ in split} for split in pairs(settings))
    assert (len(train), len(held_out), train & held_out) == (4, 2, set())


@pytest.mark.parametrize("names", [("TrainData", "TestData"), ("trainset", "valset"), ("MY_TRAIN", "myDev2")])
def test_the_users_own_splits_are_kept(settings, folder, names):
    for name, (first, second) in zip(names, (NAMES[:2], NAMES[2:4]), strict=True):
        (folder / f"{name}.csv").write_text(f'image,text\n{first}, "{name}" \n{second},{name} too')
    assert [[text for _, text in split] for split in pairs(settings)] == [[name, f"{name} too"] for name in names]


def test_quotes_in_a_file_joined_by_tabs_are_text(settings, folder):
    texts = ['"Hi," said Bob', '"open', "plain", 'a nail of 2"', '"open to the end', "last"]
    (folder / "pairs.tsv").write_text("\n".join(map("\t".join, [("image", "text"), *zip(NAMES, texts, strict=True)])))
    assert sorted(text for split in pairs(settings) for _, text in split) == sorted(texts)


def test_a_bad_row_for_evaluation_is_rejected_before_training(settings, folder, train):
    write_csv(folder / "train.csv")
    (folder / "val.csv").write_text(f"image,text\n{NAMES[0]},a cat\n{NAMES[1]},")
    train("bridgetower", settings).assert_refused("val.csv, row 2")


def saved(image, kind, orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    image.save(file, kind, exif=exif)
    return file.getvalue()


def test_images_are_read_as_a_viewer_displays_them(tiny):
    benchmark, image = make_benchmark("bridgetower", tiny["bridgetower"]), Image.open(io.BytesIO(IMAGES[0]))
    files = [saved(image, kind, orientation) for kind in ("JPEG", "PNG", "TIFF") for orientation in range(2, 9)]
    shown = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
    ink = np.asarray(image.convert("L"))
    files.append(saved(Image.fromarray(np.dstack([0 * ink] * 3 + [ink])), "PNG"))
    shown.append(Image.fromarray(255 - ink))
    found, expected = (
        [{"image": file, "text": "a", "origin": "a file"} for file in each]
        for each in (files, [saved(each, "PNG") for each in shown])
    )
    assert benchmark.collate(found, None)["pixels"].equal(benchmark.collate(expected, None)["pixels"])
    found[1]["image"] = saved(image, "JPEG")
    assert JpegBatch(Packer(benchmark.collate, benchmark.images.training, 1)(found, None)).device_rows.tolist() == [1]


def test_clearing_the_caches_evicts_the_unpacked_copy(settings, folder, train, monkeypatch):
    write_parquet(folder / "pairs.parquet", IMAGES)
    evicted = []
    monkeypatch.setattr(page_cache, "DROP_CACHES", folder / "proc/drop_caches")
    monkeypatch.setattr(page_cache, "_evict", evicted.extend)
    train("bridgetower", settings | {"CLEAR_CACHES": 1, "NEXP": 2})
    assert any(IMAGES[0] in path.read_bytes() for path in evicted if not path.is_relative_to(folder))


@pytest.mark.parametrize(
    ("last_line", "words"),
    [
        ("lost.jpg,a text", ["lost.jpg"]),
        ("pairs.csv,a text", ["row 7", "not an image"]),
        (f"{NAMES[0]},", ["row 7", "needs a text"]),
        (f"{NAMES[0]},one, two", ["line 10", "put quotes"]),
        (f'{NAMES[0]},"open\n{NAMES[1]},a text', ["line 10", "quote is not closed"]),
        (f'{NAMES[0]},"Hi" he said', ["line 10", "text follows it"]),
    ],
)
def test_a_bad_row_is_named(settings, folder, train, last_line, words):
    write_csv(folder / "pairs.csv")
    with (folder / "pairs.csv").open("a") as file:
        file.write(last_line)
    train("bridgetower", settings, command="prepare").assert_refused(*words[:1])
    result = train("bridgetower", settings | {"NUM_WORKERS": 1})
    assert result.status == 2 and all(word in result.err for word in words) and "Traceback" not in result.err


def test_a_damaged_image_in_a_table_is_named_by_its_row(settings, folder, train):
    write_parquet(folder / "pairs.parquet", [*IMAGES[:5], IMAGES[5][:-40]])
    train("bridgetower", settings, command="prepare").assert_refused(f"{folder}/pairs.parquet, row 6", "truncated")


def test_a_table_that_does_not_fit_is_rejected(settings, folder, train):
    train("bridgetower", settings).assert_refused("no table", "newyorker_caption_contest")
    write_csv(folder / "pairs.csv", ("image", "words"))
    train("bridgetower", settings).assert_refused("TEXT_COLUMN", "image, words")
    write_csv(folder / "pairs.csv", encoding="cp1252")
    train("bridgetower", settings).assert_refused("pairs.csv", "UTF-8")
    (folder / "pairs.csv").rename(folder / "pairs.parquet")
    train("bridgetower", settings).assert_refused("pairs.parquet")
