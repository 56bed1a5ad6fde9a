"""FID and the CLIP score of generated pictures. Sums are kept on the host in fp64, whatever the number of pictures."""

import io
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from mlperf_train.data.formats import npy
from mlperf_train.errors import InputError, reading
from mlperf_train.interface.metric import Metric
from mlperf_train.parallel.world import World

AT_ONCE = 8  # The VAE's decoder takes about 1 GB for each picture.
_SHOWN = 8


class Judges(ABC):
    """The frozen networks of evaluation. Pictures are [count, 3, size, size], from 0 to 1."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def features(self, pictures: Tensor) -> Tensor:
        """Return a row for each picture, for FID."""

    @abstractmethod
    def embed(self, pictures: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return a row for each picture and one for its caption, for the CLIP score."""


class FeatureSums:
    def __init__(self, width: int) -> None:
        self.products = np.zeros((width + 1, width + 1))  # With a feature of ones, they include the count and the sums.

    def add(self, features: Tensor) -> None:
        rows = np.c_[np.ones(len(features)), features.cpu().numpy()]
        self.products += rows.T @ rows

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        count, sums = self.products[0, 0], self.products[0, 1:]
        return sums / count, (self.products[1:, 1:] - np.outer(sums, sums) / count) / (count - 1)

    def save(self, path: Path) -> None:
        """Write pytorch-fid's format."""
        mean, covariance = self.statistics()
        np.savez(path, mu=mean, sigma=covariance)


def check_statistics(path: Path, width: int) -> None:
    """Read only the arrays' headers."""
    with reading(path), zipfile.ZipFile(path) as archive:
        for name, wanted in ("mu", (width,)), ("sigma", (width, width)):
            if f"{name}.npy" not in archive.namelist():
                raise InputError(f"{path} has no array {name}; FID needs mu and sigma")
            with archive.open(f"{name}.npy") as array:
                if (shape := npy.read_header(array)[0]) != wanted:
                    raise InputError(f"{path}: {name} has shape {list(shape)}, and FID needs {list(wanted)}")


def read_statistics(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with reading(path), np.load(path) as arrays:
        mean, covariance = arrays["mu"].astype(float), arrays["sigma"].astype(float)
    if not np.isfinite(mean.sum() + covariance.sum()):
        raise InputError(f"{path} holds NaN or infinity")
    return mean, covariance


def frechet_distance(first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]) -> float:
    """With one covariance as L L', the product of both has the eigenvalues of the symmetric L' S L."""
    (mean, covariance), (other_mean, other_covariance) = first, second
    if not np.isfinite(covariance).all():
        return float("nan")
    factor, pivots, rank, _ = dpstrf(covariance, lower=True)
    lower = np.tril(factor)[np.argsort(pivots), :rank]
    roots = np.sqrt(np.linalg.eigvalsh(lower.T @ other_covariance @ lower).clip(0))
    return float(np.square(mean - other_mean).sum() + covariance.trace() + other_covariance.trace() - 2 * roots.sum())


def as_pillow(pictures: Tensor) -> list[Image.Image]:
    """Round down to 8 bits, as the reference does."""
    return list(map(Image.fromarray, (pictures * 255).permute(0, 2, 3, 1).cpu().to(torch.uint8).numpy()))


class PictureQuality(Metric):
    """It takes latents and their captions' tokens."""

    def __init__(self, judges: Judges, statistics: Path) -> None:
        self._judges, self._real = judges, read_statistics(statistics)
        self._sums, self._cosines, self._shown = FeatureSums(len(self._real[0])), np.zeros(1), list[Image.Image]()

    def update(self, outputs: Sequence[Tensor], real: Tensor) -> None:
        for latents, tokens, counts in zip(*(each.split(AT_ONCE) for each in (*outputs, real.cpu())), strict=True):
            pictures = self._judges.decode(latents)
            self._sums.add(self._judges.features(pictures).cpu()[counts])
            self._cosines += F.cosine_similarity(*self._judges.embed(pictures, tokens)).cpu()[counts].sum().item()
            if len(self._shown) < _SHOWN:
                self._shown = (self._shown + as_pillow(pictures.cpu()[counts]))[:_SHOWN]

    def compute(self, world: World) -> dict[str, float]:
        for sums in (self._sums.products, self._cosines):
            world.all_reduce_on_host(torch.from_numpy(sums))
        distance = frechet_distance(self._sums.statistics(), self._real)
        return {"FID": distance, "CLIP": float(self._cosines[0] / self._sums.products[0, 0])}

    def examples(self) -> dict[str, bytes]:
        Image.fromarray(np.hstack(list(map(np.asarray, self._shown)))).save(encoded := io.BytesIO(), "PNG")
        return {".png": encoded.getvalue()}
