"""Images of every format and colour mode are read as a viewer displays them, but ImageNet's are read as stored."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from mlperf_train.data.images import host_decoder
from mlperf_train.data.images.jpeg_batches import JpegBatch, Packer
from tests.support.assets import write_images
from tests.support.helpers import make_benchmark
from tests.support.image_files import picture

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
PHOTO = Image.open(io.BytesIO(picture(0, 48, 32)))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def shown(file):
    return host_decoder.decode(file, as_displayed=True).numpy().astype(int)


def rotated(orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[274] = orientation
    return saved(PHOTO, kind, exif=exif)


@pytest.mark.parametrize("kind", ["AVIF", "JPEG2000", "TGA", "PCX", "QOI", "SGI", "DDS", "ICO", "MPO", "DIB"])
def test_every_format_decodes_to_pillows_pixels(kind):
    file = saved(PHOTO, kind)
    assert (shown(file) == np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))).all()


def drawing(level, mode):
    """Return an image of one colour, whose drawing is only in the alpha channel."""
    if mode == "P":
        image = Image.fromarray(RAMP).convert("P")
        image.putpalette([level] * 768)
        return saved(image, "PNG", transparency=bytes(range(256)))
    image = Image.new("P" if mode == "PA" else mode, RAMP.shape, (level,) * (3 if mode != "LA" else 2))
    image.putalpha(Image.fromarray(RAMP))
    return saved(image, "TIFF" if mode == "PA" else "PNG")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "PA", "P"])
@pytest.mark.parametrize(("level", "expected"), [(0, 255 - RAMP), (255, RAMP)])
def test_a_drawing_on_a_transparent_background_stays_visible(mode, level, expected):
    assert (shown(drawing(level, mode)) == expected[..., None]).all()


def test_only_a_drawing_that_white_would_hide_is_put_on_black():
    outlined, pink = (Image.new("RGBA", (9, 9)) for _ in range(2))
    outlined.paste("white", (1, 1, 8, 8))
    outlined.putpixel((1, 1), (0, 0, 0, 255))
    pink.paste((255, 200, 200, 255), (1, 1, 8, 8))
    for image in (outlined, pink, Image.new("RGBA", (9, 9))):
        assert shown(saved(image, "PNG"))[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize(("kind", "scale"), [("u1", 1), ("u2", 257)])
def test_a_transparent_level_of_grey_is_white(kind, scale):
    file = saved(Image.fromarray(RAMP.astype(kind) * scale), "PNG", transparency=7 * scale)
    assert (shown(file)[..., 0] == np.where(RAMP == 7, 255, RAMP)).all()


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        *((kind, 0, white) for kind in ("<u2", ">u2", "i4", "f4") for white in (255, 4095, 65535)),
        ("i4", 0, 2**31 - 1),
        ("i4", -1000, 3000),
        ("f4", 0, 1),
        ("f4", -1, 1),
        ("f4", 0, 4),
        ("f4", 0, 1e-4),
    ],
)
def test_16_and_32_bit_grey_keeps_its_levels(kind, black, white):
    file = saved(Image.fromarray((black + RAMP / 255 * (white - black)).astype(kind)), "TIFF")
    assert (shown(file) == RAMP[..., None]).all()


def test_unsigned_32_bits_do_not_wrap_around():
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, sample_format) for sample_format in (2, 1))
    file = saved(Image.fromarray((RAMP.astype("u4") * 0x01010101).view("i4")), "TIFF")
    assert (shown(file.replace(signed, unsigned)) == RAMP[..., None]).all()


def test_a_dim_float_image_stays_dim_and_odd_values_do_no_harm():
    values = np.array([[0.2, 0.4, np.nan, np.inf, -0.01]], "f4")
    assert shown(saved(Image.fromarray(values), "TIFF"))[0, :, 0].tolist() == [51, 102, 0, 255, 0]


@pytest.mark.parametrize(("classes", "is_imagenet"), [(("cat", "dog"), False), (("n01440764", "n02105855"), True)])
def test_resnet_reads_custom_images_as_displayed_and_imagenet_as_stored(tiny, tmp_path, classes, is_imagenet):
    settings = tiny["resnet"] | {"DATADIR": write_images(tmp_path, {"train": 1, "val": 1}, classes)}
    benchmark = make_benchmark("resnet", settings)
    files = [rotated(1), rotated(6), rotated(3, "PNG"), saved(PHOTO.convert("CMYK"), "JPEG"), drawing(0, "RGBA")]
    expected = [Image.open(io.BytesIO(file)) for file in files]
    if not is_imagenet:
        expected = [*map(ImageOps.exif_transpose, expected[:-1]), Image.fromarray(255 - RAMP)]
    found, plain = (
        [{"image": file, "label": 0, "origin": "a file"} for file in each]
        for each in (files, [saved(image.convert("RGB"), "PNG") for image in expected])
    )
    for seeds in (None, range(5)):
        assert benchmark.collate(found, seeds)["pixels"].equal(benchmark.collate(plain, seeds)["pixels"])
    packed = JpegBatch(Packer(benchmark.collate, benchmark.images.training, 1)(found, range(5)))
    assert packed.device_rows.tolist() == ([0, 1] if is_imagenet else [0])
    assert packed.host_pixels.equal(benchmark.collate(plain, range(5))["pixels"][packed.host_rows])
