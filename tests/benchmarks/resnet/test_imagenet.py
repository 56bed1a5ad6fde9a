"""Every form of ImageNet gives the samples of its class folders, and one that could give a wrong label is rejected."""

import hashlib
import io
import json
import os
import tarfile
from pathlib import Path

import pytest
import torch
import torchvision

from mlperf_train.benchmarks.resnet import labels, recordio
from mlperf_train.benchmarks.resnet.data import find_images
from mlperf_train.data import pool
from mlperf_train.data.formats.recordio import image_of, list_records
from mlperf_train.data.images.jpeg_batches import Packer
from mlperf_train.errors import InputError
from tests.benchmarks.resnet.imagenet_forms import (
    CLASSES,
    DEVKIT,
    FOLDERS,
    GROUND_TRUTH,
    META,
    MXNET,
    TRAIN_TAR,
    VAL_TAR,
    VALIDATION,
    WNIDS,
    class_tars,
    contents,
    devkit_files,
    forms,
    lines,
    solution,
    tar,
    write,
)
from tests.support.helpers import make_benchmark, read_all
from tests.support.image_files import LFS_POINTER

FORMS = forms()
TARS, RECORDIO, FLAT = FORMS["tars"], FORMS["RecordIO"], FORMS["flat with synset labels"]
SYNSETS, KAGGLES = "imagenet_2012_validation_synset_labels.txt", "LOC_val_solution.csv"
MAGIC = bytes.fromhex("0a23d7ce")


def ours(root):
    *splits, classes = find_images(root)
    return [[(sample["image"], sample["label"]) for sample in read_all(split)] for split in splits], classes


def torchvisions(sets):
    return [[(Path(path).read_bytes(), label) for path, label in each.samples] for each in sets]


EXPECTED = torchvisions(torchvision.datasets.ImageFolder(FOLDERS / split) for split in ("train", "val")), CLASSES


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_samples_of_the_class_folders_in_their_order(tmp_path, form):
    root = write(tmp_path / "data", FORMS[form])
    assert ours(root) == ours(root) == EXPECTED  # The second call reads the cached indexes.
    assert {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} == FORMS[form].keys()


@pytest.mark.parametrize("inner", ["ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"])
def test_datadir_may_be_inside_kaggles_tree(tmp_path, inner):
    assert ours(write(tmp_path / "data", FORMS["Kaggle"]) / inner) == EXPECTED


def test_the_tars_and_the_devkit_are_read_as_torchvision_unpacks_them(tmp_path, monkeypatch):
    for split, name in {"train": TRAIN_TAR, "val": VAL_TAR, "devkit": DEVKIT}.items():
        monkeypatch.setitem(torchvision.datasets.imagenet.ARCHIVE_META, split, (name, None))
    unpacked = write(tmp_path / "unpacked", TARS)
    sets = [torchvision.datasets.ImageNet(unpacked, split) for split in ("train", "val")]
    assert ours(write(tmp_path / "data", TARS)) == (torchvisions(sets), sets[0].wnids) == ours(unpacked)


@pytest.mark.parametrize("form", ["tars", "Kaggle", "RecordIO"])
def test_both_decoders_get_the_batches_of_the_class_folders(tmp_path, tiny, form):
    def batches(root):
        benchmark = make_benchmark("resnet", tiny["resnet"] | {"DATADIR": root})
        for split, seeds, view in (("train", range(9), "training"), ("evaluation", None, "evaluation")):
            samples = read_all(getattr(benchmark.inputs, split))
            yield benchmark.collate(samples, seeds)
            for_the_device = Packer(benchmark.collate, getattr(benchmark.images, view), 1)(samples, seeds)
            assert len(for_the_device.pop("origins")) and len(for_the_device["files"])
            yield for_the_device

    found = list(batches(write(tmp_path / "data", FORMS[form])))
    torch.testing.assert_close(found, list(batches(FOLDERS)), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_from_the_tars_or_recordio_ends_with_the_same_weights(tmp_path, tiny, train):
    weights = set()
    for number, root in enumerate([FOLDERS, write(tmp_path / "tars", TARS), write(tmp_path / "rec", RECORDIO)]):
        changes = {"DATADIR": root, "BATCHSIZE": 4, "SEED": 1, "SAVE_DIR": tmp_path / str(number)}
        train("resnet", tiny["resnet"] | changes | {"NUM_WORKERS": min(number, 1)})
        weights.add((tmp_path / f"{number}/model.safetensors").read_bytes())
    assert len(weights) == 1


@pytest.mark.parametrize(("form", "name"), [("tars", TRAIN_TAR), ("RecordIO", "train.rec")])
def test_prepare_verifies_every_shard_and_lists_each_file_once(tmp_path, tiny, train, monkeypatch, form, name):
    def prepare(files):
        settings = tiny["resnet"] | {"DATADIR": write(tmp_path / "data", files), "BATCHSIZE": 4}
        return train("resnet", settings, "--json", command="prepare")

    monkeypatch.setattr(recordio, "_RECORDS_IN_A_SHARD", 2)
    assert json.loads(prepare(FORMS[form]).out)["train_samples"] == 9
    shards = find_images(tmp_path / "data")[0].shards
    assert len(shards) > 2 and [file.name for shard in shards for file in shard.files()] == [name]
    last = EXPECTED[0][0][-1][0]
    result = prepare(FORMS[form] | {name: FORMS[form][name].replace(last, bytes(len(last)))})
    assert result.status == 2 and ("n02119789_9.JPEG in" in result.err or "train.rec, record 8" in result.err)


def test_the_fingerprint_covers_the_labels(tmp_path, tiny, train):
    digests = set()
    for wnids in (WNIDS, WNIDS[::-1]):
        root = write(tmp_path / "data", TARS | {DEVKIT: None, SYNSETS: lines(wnids)})
        result = train("resnet", tiny["resnet"] | {"DATADIR": root, "BATCHSIZE": 4}, "--json", command="prepare")
        digests.add(json.loads(result.out)["data_fingerprint"])
    assert len(digests) == 2


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes with Linux's /proc")
@pytest.mark.parametrize("form", ["tars", "RecordIO"])
def test_finding_the_images_reads_only_headers(tmp_path, form):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def record(label):
        payload = bytes(4) + torch.tensor(float(label)).numpy().tobytes() + bytes(16) + large
        return MAGIC + len(payload).to_bytes(4, "little") + payload

    large = b"x" * (1 << 20)
    files = dict.fromkeys(["train.rec", "val.rec"], record(0) + record(1))
    if form == "tars":
        files = {TRAIN_TAR: tar((f"{wnid}.tar", tar([("1.JPEG", large)])) for wnid in CLASSES), SYNSETS: lines(WNIDS)}
        files[VAL_TAR] = tar((path.name, large) for path in VALIDATION)
    find_images(write(tmp_path / "imports", FORMS[form]))
    root, before = write(tmp_path / "data", files), bytes_read()
    find_images(root)
    assert bytes_read() - before < len(large) / 8


@pytest.mark.slow
def test_the_class_tars_are_indexed_in_other_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_MIN_POOL_BYTES", 0)
    assert ours(write(tmp_path / "data", TARS)) == EXPECTED


# Labels


@pytest.mark.parametrize(
    "files",
    [
        {SYNSETS: lines(WNIDS).decode().replace("\n", "\r\n\r\n").encode("utf-16")},
        {SYNSETS: b"\xef\xbb\xbf" + lines(f"{path.name} {path.parent.name}" for path in VALIDATION[::-1])},
        {SYNSETS: None, KAGGLES.lower(): b"My labels\n\n" + solution().replace(b",", b";")},
        {"ILSVRC2012_validation_ground_truth.txt": devkit_files()[GROUND_TRUTH], f"._{SYNSETS}": b"\0\5"},
    ],
)
def test_label_files_as_users_save_them(tmp_path, files):
    assert ours(write(tmp_path / "data", FLAT | files)) == EXPECTED


def devkit(changes):
    files = {name: content for name, content in (devkit_files() | changes).items() if content}
    return {SYNSETS: None, DEVKIT: tar(files.items(), "w:gz")}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({SYNSETS: None}, "have no labels"),
        ({SYNSETS: lines(WNIDS[1:])}, "6 labels, which do not match the 7 images.*none for ILSVRC2012_val_00000007"),
        ({SYNSETS: lines([*WNIDS, WNIDS[0]])}, "missing: ILSVRC2012_val_00000008"),
        ({SYNSETS: b""}, "0 labels"),
        ({SYNSETS: lines(map(CLASSES.index, WNIDS))}, "line 1 must be a WordNet id"),
        ({SYNSETS: lines([*WNIDS[1:], "n09999999"])}, "training set lacks 1 class.*n09999999"),
        ({SYNSETS: lines([WNIDS[0]] * 7)}, "cannot measure"),
        ({SYNSETS: LFS_POINTER.encode()}, "Git LFS pointer"),
        ({SYNSETS: lines(WNIDS[::-1]), KAGGLES: solution()}, "give different classes"),
        ({KAGGLES: solution().replace(b"00000003", b"00000009")}, "none for ILSVRC2012_val_00000003"),
        ({KAGGLES: solution() + lines([f"{VALIDATION[0].stem},{WNIDS[1]}"])}, "line 9 gives .* a second class"),
        ({KAGGLES: solution() + lines([f"{VALIDATION[0].stem},65"])}, "line 9 must give .* a WordNet id"),
        ({SYNSETS: None, GROUND_TRUTH: devkit_files()[GROUND_TRUTH]}, "needs the devkit's meta.mat"),
        (devkit({GROUND_TRUTH: lines([0, 1, 2, 0, 1, 2, 4])}), "no class in the devkit's meta.mat: 0; 4"),
        (devkit({META: None}), "lacks meta.mat"),
        (devkit({META: devkit_files()[META][:300]}), "cannot read the meta.mat"),
        ({DEVKIT: TARS[DEVKIT][:300]}, "damaged or truncated"),
        ({DEVKIT: b"<html>Please log in</html>"}, "damaged or truncated"),
    ],
)
@pytest.mark.parametrize("images", [FLAT, TARS | {DEVKIT: None, SYNSETS: lines(WNIDS)}], ids=["flat", "tar"])
def test_labels_that_do_not_match_the_images_are_rejected(tmp_path, images, changes, words):
    with pytest.raises(InputError, match=words):
        find_images(write(tmp_path / "data", images | changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"val/ILSVRC2012_val_00000002.JPEG": None}, "missing: ILSVRC2012_val_00000002"),
        ({"val/ILSVRC2012_val_00000002.JPEG": None, "val/cat.JPEG": b"x"}, "not among ImageNet's.*cat.JPEG"),
        ({"val/ILSVRC2012_val_00000002.png": b"x"}, "more than once"),
        ({"validation/ILSVRC2012_val_00000002.JPEG": b"x"}, "may each be the split"),
    ],
)
def test_images_that_do_not_match_the_labels_are_rejected(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        find_images(write(tmp_path / "data", FLAT | changes))


def test_as_many_labels_as_imagenets_must_be_imagenets(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "_OFFICIAL_COUNT", len(WNIDS))
    monkeypatch.setattr(labels, "_OFFICIAL_DIGEST", hashlib.sha256(lines(WNIDS)).hexdigest())
    assert ours(write(tmp_path / "data", FORMS["flat with all three"])) == EXPECTED
    with pytest.raises(InputError, match="in their order"):
        find_images(write(tmp_path / "data", FLAT | {SYNSETS: lines(sorted(WNIDS))}))


# Archives


def overwritten(content, start, by):
    return content[:start] + by + content[start + len(by) :]


def with_a_link():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("ILSVRC2012_val_00000001.JPEG")
        member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
        archive.addfile(member)
    return buffer.getvalue()


def with_class(content, name=f"{CLASSES[1]}.tar"):
    return {TRAIN_TAR: tar((class_tars() | {name: content}).items())}


SECOND_HEADER = TARS[TRAIN_TAR].index(f"{CLASSES[1]}.tar".encode())
IMAGES = list(contents(VALIDATION).items())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({TRAIN_TAR: None}, f"only half of ImageNet: it needs {TRAIN_TAR}"),
        ({VAL_TAR: None}, f"only half of ImageNet: it needs {VAL_TAR}"),
        ({TRAIN_TAR: b""}, "not an uncompressed tar"),
        ({TRAIN_TAR: b"<html>Please log in</html>" * 50}, "not an uncompressed tar"),
        ({TRAIN_TAR: tar(class_tars().items(), "w:gz")}, "not an uncompressed tar"),
        ({TRAIN_TAR: LFS_POINTER.encode()}, "Git LFS pointer"),
        ({TRAIN_TAR: TARS[TRAIN_TAR][:SECOND_HEADER]}, "truncated"),
        ({TRAIN_TAR: TARS[TRAIN_TAR][: SECOND_HEADER + 100]}, "truncated"),
        ({TRAIN_TAR: TARS[TRAIN_TAR][: SECOND_HEADER + 2000]}, "truncated"),
        ({TRAIN_TAR: overwritten(TARS[TRAIN_TAR], SECOND_HEADER, b"x")}, f"damaged .* byte {SECOND_HEADER:,}"),
        ({TRAIN_TAR: overwritten(TARS[TRAIN_TAR], SECOND_HEADER, bytes(2048))}, "damaged or incomplete"),
        ({TRAIN_TAR: TARS[TRAIN_TAR][:SECOND_HEADER] + bytes(5 << 20)}, "damaged or incomplete"),
        (with_class(tar(IMAGES)[:1024]), f"{CLASSES[1]}.tar in .* is truncated"),
        (with_class(b"x" * 1024), f"{CLASSES[1]}.tar in .* is damaged"),
        (with_class(bytes(10240)), f"{CLASSES[1]}.tar in .* holds no files"),
        (with_class(tar([("1.JPEG", b"")])), "empty images"),
        (with_class(tar(IMAGES), f"copy/{CLASSES[1]}.tar"), "one archive .* for each class"),
        ({TRAIN_TAR: TARS[VAL_TAR]}, "one archive .* for each class"),
        ({VAL_TAR: TARS[TRAIN_TAR]}, "not among ImageNet's validation images"),
        ({VAL_TAR: tar(IMAGES + IMAGES[:1])}, "more than once"),
        ({VAL_TAR: with_a_link()}, "is a link"),
    ],
)
def test_a_damaged_or_incomplete_archive_is_rejected(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        find_images(write(tmp_path / "data", TARS | changes))


def test_other_files_in_an_archive_are_reported(tmp_path, capsys):
    others = [("README", b"text"), (f"._{IMAGES[0][0]}", b"\0\5"), ("._a.tar", b"\0\5")]
    assert ours(write(tmp_path / "data", TARS | {VAL_TAR: tar(IMAGES + others)})) == EXPECTED
    assert "skipped 3 file(s)" in capsys.readouterr().err


def test_an_archive_that_shrinks_during_a_run_is_reported(tmp_path):
    train = find_images(write(tmp_path / "data", TARS))[0]
    os.truncate(tmp_path / "data" / TRAIN_TAR, SECOND_HEADER)
    with pytest.raises(InputError, match="the file has changed"):
        read_all(train)


# RecordIO


def test_records_that_mxnet_cut_into_pieces_are_joined():
    assert RECORDIO["train.rec"].count(MAGIC + (2 << 29).to_bytes(4, "little"))  # An empty middle piece.
    records, content = list_records(MXNET / "unusual.rec"), (MXNET / "unusual.rec").read_bytes()
    found = [(image_of(content[offset : offset + size]), number, label) for offset, size, number, label in records]
    assert found == [(b"label follows", 0, 5), (b"cut header", 0xCED7230A, 6), (b"last" + MAGIC, 2, 7)]


def test_recordio_needs_neither_its_indexes_nor_its_lists(tmp_path):
    root = write(tmp_path / "data", {name: RECORDIO[name] for name in ("train.rec", "val.rec")})
    assert ours(root) == (EXPECTED[0], ["0", "1", "2"])


def test_class_folders_are_preferred_to_recordio(tmp_path):
    files = FORMS["folders beside their tars"] | {"train.rec": b"not read"}
    assert ours(write(tmp_path / "data", files)) == EXPECTED


def relabelled(name, old, new):
    content = RECORDIO[name]
    for offset, _, _, label in list_records(MXNET / "recordio" / name):
        if label == old:
            content = overwritten(content, offset + 12, torch.tensor(float(new)).numpy().tobytes())
    return {name: content}


SECOND_RECORD = int(RECORDIO["train.idx"].split()[3])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (lambda: {"val.rec": None}, "exactly one RecordIO file such as val.rec"),
        (lambda: {"train_256.rec": b""}, "such as train.rec, but has train.rec; train_256.rec"),
        (lambda: {"train.rec": b""}, "truncated"),
        (lambda: {"train.rec": RECORDIO["train.rec"][:-4]}, "truncated: it ends inside a record"),
        (lambda: {"train.rec": RECORDIO["train.rec"][:SECOND_RECORD]}, "9 records .* are not the 1 in train.rec"),
        (lambda: {"train.rec": overwritten(RECORDIO["train.rec"], SECOND_RECORD, b"x")}, "frame is damaged"),
        (lambda: {"train.rec": LFS_POINTER.encode()}, "Git LFS pointer"),
        (lambda: {"train.rec": (MXNET / "boxes.rec").read_bytes()}, "2 labels instead of one"),
        (lambda: {"train.idx": RECORDIO["val.idx"]}, "belongs to other data"),
        (lambda: relabelled("train.rec", 0, 3), "must count two or more classes from 0"),
        (lambda: relabelled("train.rec", 1, 1.5), "must count two or more classes from 0"),
        (lambda: relabelled("val.rec", 2, 1), "may mean different classes"),
        (lambda: {"val.lst": RECORDIO["val.lst"].replace(b"n01443537", b"n01500000")}, "different class folders"),
    ],
)
def test_damaged_or_mismatched_recordio_is_rejected(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        find_images(write(tmp_path / "data", RECORDIO | changes()))
