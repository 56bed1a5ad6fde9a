"""Our decoder of crops gives libjpeg's pixels, and hides no damage that libjpeg would report."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

from mlperf_train.data.images import host_decoder, jpeg, jpeg_crop, stages
from mlperf_train.data.images.stages import HostDecoding
from mlperf_train.data.images.views import Cut, RandomCrop
from tests.support.image_files import picture


@pytest.fixture(autouse=True)
def built():
    assert jpeg_crop.build() is None


def saved_again(file, **options):
    again = io.BytesIO()
    Image.open(io.BytesIO(file)).save(again, "JPEG", subsampling="keep", **options)
    return again.getvalue()


@pytest.mark.parametrize("kind", ["420", "422", "444", "grey"])
@pytest.mark.parametrize(
    ("quality", "optimize", "grain"), [(100, False, 1), (95, True, 1), (5, False, 2), (30, True, 40)]
)
def test_a_crop_has_exactly_pillows_pixels(kind, quality, optimize, grain):
    """Noise gives long codes and full blocks, and a smooth image's own tables have very short codes."""
    rng = Random(0)
    for seed in range(24):
        file = saved_again(picture(seed, 5 + 5 * seed, 70 - 3 * seed, kind, grain), quality=quality, optimize=optimize)
        header, whole = jpeg.read_header(file), np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))
        assert np.array_equal(jpeg_crop.decode(file, header, Cut(0, 0, header.height, header.width)), whole), seed
        for _ in range(10):
            (top, bottom), (left, right) = (sorted(rng.sample(range(side + 1), 2)) for side in header[:2])
            pixels = jpeg_crop.decode(file, header, cut := Cut(top, left, bottom, right))
            assert np.array_equal(pixels, whole[top:bottom, left:right]), (seed, cut)


def whole_crop(file):
    header = jpeg.read_header(file)
    return jpeg_crop.decode(file, header, Cut(0, 0, header.height, header.width))


def has_pillows_pixels(file):
    return np.array_equal(whole_crop(file), np.asarray(Image.open(io.BytesIO(file)).convert("RGB")))


def test_every_pair_of_chroma_values_gives_pillows_colour():
    """Each block is flat, so that it keeps its values exactly."""
    blue, red = np.indices((256, 256), np.uint8)
    blocks = np.stack([np.full_like(blue, 128), blue, red], 2).repeat(8, 0).repeat(8, 1)
    Image.frombytes("YCbCr", (2048, 2048), blocks.tobytes()).save(
        file := io.BytesIO(), "JPEG", quality=100, subsampling=0
    )
    assert has_pillows_pixels(file.getvalue())


def test_the_tables_of_one_file_never_decode_another():
    """The files alternate between the standard's codes and their own, with several qualities, in several threads."""
    files = [
        saved_again(picture(seed, 90, 70, kind), quality=30 + 5 * seed, optimize=seed % 3 == 0)
        for kind in ("444", "grey", "420")
        for seed in range(12)
    ]
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(has_pillows_pixels, files * 3))


def test_invalid_tables_leave_nothing_behind():
    """The standard's AC table has two codes of two bits. With one of them shortened, its longer codes run out."""
    file = picture(0, 90, 70, "grey", grain=1)
    invalid = file.replace(b"\xff\xc4\x00\xb5\x10\x00\x02", b"\xff\xc4\x00\xb5\x10\x01\x01")
    assert has_pillows_pixels(file)
    assert whole_crop(invalid) is None
    assert has_pillows_pixels(file)


@pytest.mark.parametrize("kind", ["restarts", "progressive", "cmyk", "rgb"])
def test_other_kinds_are_left_to_libjpeg(kind):
    file = picture(0, 100, 80, kind)
    assert jpeg_crop.decode(file, jpeg.read_header(file), Cut(20, 20, 40, 40)) is None


def is_refused(file, seed):
    out = torch.empty(16, 16, 3, dtype=torch.uint8)
    try:
        host_decoder.decode_view(file, RandomCrop(16, "bilinear", 0.05, True), (), seed, out)
    except (ValueError, OSError, Image.DecompressionBombError):
        return True
    return False


@pytest.mark.parametrize("kind", ["420", "444", "grey"])
def test_the_same_damage_is_refused(kind, monkeypatch):
    rng, file, files = Random(0), picture(0, 90, 70, kind, grain=3), []
    first = jpeg.read_header(file).tables_at[0]
    for _ in range(300):
        at, length = rng.randrange(first, len(file)), rng.choice([1, 2, 40])
        files.append(file[:at] + rng.randbytes(rng.choice([0, length])) + file[at + length :])
    after = [is_refused(file, seed) for seed, file in enumerate(files)]
    monkeypatch.setattr(jpeg_crop, "_library", None)
    before = [is_refused(file, seed) for seed, file in enumerate(files)]
    assert sum(before) > 20
    assert [seed for seed in range(300) if before[seed] != after[seed]] == []


def test_a_worker_that_is_not_forked_builds_before_its_first_batch(monkeypatch):
    collate = pickle.dumps(HostDecoding(False, decodes_crops=True).wrap_collate(max))
    monkeypatch.setattr(jpeg_crop, "_library", None)
    assert pickle.loads(collate)(1, 2) == 2 and jpeg_crop._library


@pytest.mark.parametrize("asked", [True, False])
def test_a_failing_compiler_is_tried_and_reported_once(monkeypatch, capsys, tmp_path, asked):
    monkeypatch.setattr(jpeg_crop, "_library", None)
    monkeypatch.setattr(jpeg_crop, "_build_error", None)
    stages._warn_once.cache_clear()
    (attempts := tmp_path / "attempts").touch()
    monkeypatch.setenv("CC", f"sh -c 'echo >> {attempts}; exit 1'")
    for _ in range(3):
        assert HostDecoding(False, decodes_crops=asked).wrap_collate(max) is max
    assert capsys.readouterr().err.count("Install a C compiler") == len(attempts.read_text()) == asked


def test_a_missing_compiler_is_reported(monkeypatch):
    monkeypatch.setattr(jpeg_crop, "_library", None)
    monkeypatch.setattr(jpeg_crop, "_build_error", None)
    monkeypatch.setenv("CC", "/no/such/cc")
    assert "/no/such/cc" in jpeg_crop.build()
