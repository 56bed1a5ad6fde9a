"""Compare the host decoder with Pillow's full decode, and test it inside the loader."""

import io
import json
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image

from mlperf_train.benchmarks.resnet.benchmark import ResNetBenchmark
from mlperf_train.data.images import host_decoder, jpeg_crop
from mlperf_train.data.images.views import CenterCrop, RandomCrop
from tests.support.image_files import KINDS, picture, truncated, without_its_tables, write_pictures
from tests.support.ranks import run_ranks

TRAINING = RandomCrop(32, "bilinear", 0.05, True)
VIEWS = [TRAINING, CenterCrop(32, "bilinear", 37), CenterCrop(32, "bicubic", 32)]


@pytest.fixture(params=["ours", "libjpeg"])
def each_decoder(request, monkeypatch):
    assert jpeg_crop.build() is None
    if request.param == "libjpeg":
        monkeypatch.setattr(jpeg_crop, "_library", None)


def decoded(file, view, seed):
    out = torch.empty(view.size, view.size, 3, dtype=torch.uint8)
    host_decoder.decode_view(file, view, (), seed, out)
    return out


def difference(file, view, seed):
    whole = torch.from_numpy(np.array(Image.open(io.BytesIO(file)).convert("RGB")))
    expected = host_decoder.reference_view(whole, view, view.cut(*whole.shape[:2], (), seed))
    return (decoded(file, view, seed).float() - expected).abs()


@pytest.mark.usefixtures("each_decoder")
@pytest.mark.parametrize("view", VIEWS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_partial_decoding_matches_a_crop_of_the_whole_image(kind, view):
    """The images are noise, so an undecoded row or a one-pixel shift would show."""
    for seed in range(25):
        file = picture(seed, 20 + 7 * seed, 180 - 6 * seed, kind, grain=1)
        assert difference(file, view, seed).max() <= host_decoder.TOLERANCE, seed


@pytest.fixture
def rows_decoded(monkeypatch):
    rows, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: rows.append(len(k["buffer"])) or decode(*a, **k))
    return rows


def test_decoding_stops_just_below_the_crop(rows_decoded, monkeypatch):
    monkeypatch.setattr(jpeg_crop, "_library", None)
    file = picture(0, 500, 375)
    for seed in range(40):
        decoded(file, TRAINING, seed)
    spare = [rows - TRAINING.cut(375, 500, (), seed).bottom for seed, rows in enumerate(rows_decoded)]
    assert len(spare) == 40 and 0 <= min(spare) <= max(spare) < 10 and min(rows_decoded) < 250


def test_once_built_our_decoder_takes_the_training_crops(rows_decoded):
    assert jpeg_crop.build() is None
    decoded(picture(0, 500, 375), TRAINING, 0)
    assert rows_decoded == []


@pytest.mark.parametrize(("width", "height", "shrink"), [(401, 203, 2), (403, 1001, 4), (1500, 1203, 8)])
def test_a_large_image_is_shrunk_while_it_is_decoded(rows_decoded, width, height, shrink):
    assert difference(picture(0, width, height, grain=40), VIEWS[2], None).mean() < 1
    assert rows_decoded == [-(-height // shrink)]


def overwritten(file):
    return file[:2000] + np.random.default_rng(0).bytes(2000) + file[4000:]


def with_a_blank_sector(file):
    return file[:-3000] + bytes(512) + file[-2488:]


@pytest.mark.usefixtures("each_decoder")
@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize("damage", [truncated, without_its_tables, overwritten, with_a_blank_sector, lambda _: b""])
def test_damage_is_an_error_for_any_crop(damage, seed):
    with pytest.raises((ValueError, OSError)):
        decoded(damage(picture(0, 500, 375)), TRAINING, seed)


def test_trailers_and_padding_from_cameras_are_not_damage():
    file = picture(0, 100, 80)
    for untidy in (file + b"a trailer", file[:-2] + bytes(300) + file[-2:], file[:20] + b"\xff\xff" + file[20:]):
        assert decoded(untidy, VIEWS[1], None).equal(decoded(file, VIEWS[1], None))


def test_an_image_past_the_limit_is_rejected_by_its_header():
    file = picture(0, 16, 16).replace(b"\x08\x00\x10\x00\x10", b"\x08\xf0\x00\xf0\x00")
    with pytest.raises(ValueError, match="61440 x 61440 pixels"):
        decoded(file, TRAINING, 0)


def test_a_corrupt_image_in_a_worker_is_named_and_stops_the_run(tiny, train, tmp_path):
    path = write_pictures(tmp_path / "pictures") / "train/a/00_420.JPEG"
    path.write_bytes(truncated(path.read_bytes()))
    result = train("resnet", tiny["resnet"] | {"DATADIR": tmp_path / "pictures", "NUM_WORKERS": 2})
    assert result.status == 2 and f"cannot read {path}: the JPEG is truncated" in result.err, result.err
    assert result.log().first("run_stop").metadata["status"] == "aborted" and "Traceback" not in result.err


def record_training_samples(notes):
    collate = ResNetBenchmark.collate

    def recording(self, samples, seeds):
        with notes.open("a") as file:
            file.writelines(f"{json.dumps([s['origin'], n % 2**64])}\n" for s, n in zip(samples, seeds or ()))  # noqa: B905
        return collate(self, samples, seeds)

    ResNetBenchmark.collate = recording
    torch.multiprocessing.set_start_method("fork", force=True)  # Forked workers inherit the patch.


@pytest.mark.slow
def test_each_image_is_decoded_once_an_epoch_across_ranks_and_workers(tiny, tmp_path):
    data, notes = shutil.copytree(tiny["resnet"]["DATADIR"], tmp_path / "data"), tmp_path / "notes"
    (data / "train/cat/000.png").unlink()
    settings = tiny["resnet"] | {"DATADIR": data, "BATCHSIZE": 4, "GRADIENT_STEPS": 2, "NUM_WORKERS": 2}
    result = run_ranks(2, "resnet", settings, tmp_path / "run", before=partial(record_training_samples, notes))
    seen = Counter((origin, position // 32) for origin, position in map(json.loads, notes.read_text().splitlines()))
    assert seen == {(str(path), epoch): 1 for path in data.glob("train/*/*") for epoch in (0, 1)}, result.err
