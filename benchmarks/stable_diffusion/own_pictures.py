"""Turn a user's pictures and captions into the official layout: shards of moments, captions and statistics."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.pairs.data import SUFFIXES
from mlperf_train.benchmarks.pairs.splits import split_pairs
from mlperf_train.benchmarks.pairs.table_base import Columns
from mlperf_train.benchmarks.stable_diffusion.data import ADVICE, is_encoded
from mlperf_train.benchmarks.stable_diffusion.frozen import FrozenFiles, find_frozen
from mlperf_train.benchmarks.stable_diffusion.libraries import INCEPTION_FEATURES, LibraryJudges, require_extra
from mlperf_train.benchmarks.stable_diffusion.quality import AT_ONCE, FeatureSums
from mlperf_train.benchmarks.stable_diffusion.settings import StableDiffusionSettings
from mlperf_train.benchmarks.stable_diffusion.shape import LATENT_CHANNELS
from mlperf_train.benchmarks.stable_diffusion.shards import write_moments, write_prompts
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.data.images.pillow import has_image_suffix, open_image, to_rgb
from mlperf_train.data.listing import files_under, listed
from mlperf_train.data.overlap import keys_of, reject_shared_samples
from mlperf_train.data.split import Sample, Split, read_through
from mlperf_train.data.split_names import is_split_list
from mlperf_train.errors import InputError, note, reading
from mlperf_train.host.text import encoding_of
from mlperf_train.parallel.placement import Placement

_VERSION = 1
_CAPTION_SUFFIXES = (".txt", ".caption")
_SHARD_SAMPLES = 1000
_STATISTICS_BYTES = 8 * INCEPTION_FEATURES**2


def find_conversion(settings: StableDiffusionSettings, datadir: Path, unet_halvings: int) -> Conversion | None:
    """Captions in a file beside each picture first become a table."""
    files = list(files_under(datadir))
    if is_encoded(files):
        return None
    pictures = [path for path in files if has_image_suffix(path.name)]
    texts = {_key(path.with_suffix("")): path for path in files if path.suffix.lower() in _CAPTION_SUFFIXES}
    captions = {
        path: text for path in pictures if (text := texts.get(_key(path.with_suffix(""))) or texts.get(_key(path)))
    }
    has_table = any(path.suffix.lower() in SUFFIXES for path in files)
    if captions and (len(captions) == len(pictures) or not has_table):
        return _to_table(datadir, files, pictures, captions)
    if pictures and not has_table:
        raise InputError(
            f"the pictures in {datadir} need captions: a NAME.txt beside each, or a table such as metadata.csv"
        )
    return _to_moments(settings, datadir, pictures, unet_halvings) if has_table else None


def _key(path: Path) -> str:
    return str(path).lower()


def _to_table(datadir: Path, files: list[Path], pictures: list[Path], captions: dict[Path, Path]) -> Conversion:
    if bare := [path for path in pictures if path not in captions]:
        raise InputError(f"{len(bare):,} picture(s) have no caption in a .txt file of the same name: {listed(bare)}")
    used = {*captions.values()}
    if listing := next((path for path in files if is_split_list(path.name) and path not in used), None):
        raise InputError(f"{listing} seems to list splits, which is not supported: use the folders train and val")
    unused = [path for path in files if path.suffix.lower() in _CAPTION_SUFFIXES and path not in used]
    folder = conversion_folder("captions", datadir, [*captions, *captions.values()], f"{_VERSION} {datadir}")
    part = Part("captions.jsonl", partial(_write_table, captions, unused), 200 * len(captions))
    return Conversion("collect the captions and encode the pictures", folder, [part])


def _write_table(captions: dict[Path, Path], unused: list[Path], table: Path) -> None:
    if unused:
        note(f"left out {len(unused):,} text file(s) without a picture: {listed(unused)}")
    with table.open("w") as rows:
        for picture, path in captions.items():
            with reading(path):
                text = (content := path.read_bytes()).decode(encoding_of(content))
            if not text.strip():
                raise InputError(f"{path} is empty, and must hold the caption of {picture.name}")
            print(json.dumps({"image": str(picture), "text": " ".join(text.split())}), file=rows)


def _to_moments(
    settings: StableDiffusionSettings, datadir: Path, pictures: list[Path], unet_halvings: int
) -> Conversion:
    if settings.has_stand_ins:
        raise InputError("MODEL is not set, and the mini's own frozen networks cannot encode your pictures")
    frozen, columns = find_frozen(settings.model), Columns(settings.image_column, settings.text_column)
    shrinking = 2 ** (len(frozen.vae_widths) - 1)
    if settings.image_size % (factor := shrinking * 2**unet_halvings):
        settings.reject(f"{{}} must be a multiple of {factor}", "image_size")
    splits = split_pairs(datadir, columns, settings.held_out, ADVICE)
    files = [*dict.fromkeys(file for split in splits for shard in split.shards for file in shard.files())]
    recipe = f"{_VERSION} {settings.image_size} {columns} {settings.held_out}"
    folder = conversion_folder("moments", datadir, [*files, frozen.diffusion.path, frozen.inception.path], recipe)
    size = len(splits[0]) * 8 * LATENT_CHANNELS * (settings.image_size // shrinking) ** 2 + _STATISTICS_BYTES
    unused = sorted({*pictures} - {*files})
    # With several parts, each core would load the VAE onto the same device.
    part = Part("moments", partial(_encode, settings, frozen, *splits, unused), size)
    return Conversion("encode the pictures as latent moments", folder, [part])


@torch.no_grad()
def _encode(
    settings: StableDiffusionSettings,
    frozen: FrozenFiles,
    train: Split,
    held_out: Split,
    unused: list[Path],
    folder: Path,
) -> None:
    require_extra()
    if unused:
        note(f"left out {len(unused):,} picture(s) that no used row names: {listed(unused)}")
    if held_out.redraw:
        train, held_out = held_out.redraw()
    if len(held_out) < 2:
        raise InputError(f"{held_out.shards[0].origin(0)} is the only picture to evaluate on, and FID needs two")
    trained, evaluated = (
        [(each, keys_of(each, read_through([each]))) for each in part.shards] for part in (train, held_out)
    )
    reject_shared_samples(trained, evaluated, published=False)

    device = open_backend(replace(settings, device="auto", cuda_graphs=False, compile=False), Placement()).device
    judges, sums, captions = LibraryJudges(frozen, device), FeatureSums(INCEPTION_FEATURES), []
    folder.mkdir()
    for pictures, texts in _batches(held_out, settings.image_size):
        sums.add(judges.features(pictures.to(device)))
        captions += texts
    sums.save(folder / "statistics.npz")
    write_prompts(folder / "captions.tsv", captions)
    samples = (
        pair
        for pictures, texts in _batches(train, settings.image_size)
        for pair in zip(judges.encode(pictures.to(device)).cpu().numpy(), texts, strict=True)
    )
    for number, first in enumerate(range(0, len(train), _SHARD_SAMPLES)):
        note(f"encoded {first:,} of {len(train):,} pictures on {device.type}")
        write_moments(folder / f"{number:05}.tar", islice(samples, _SHARD_SAMPLES))


def _batches(split: Split, size: int) -> Iterator[tuple[Tensor, list[str]]]:
    samples = read_through(split.shards)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while batch := list(islice(samples, AT_ONCE)):
            pixels = np.stack(list(pool.map(partial(_centre, size), batch)))
            yield torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, [sample["text"] for sample in batch]


def _centre(size: int, sample: Sample) -> np.ndarray:
    with reading(sample["origin"]):
        picture = to_rgb(open_image(sample["image"]), as_displayed=True)
        return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC))
