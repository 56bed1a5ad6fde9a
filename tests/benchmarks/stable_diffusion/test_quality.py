"""FID and the CLIP score, against pytorch-fid's and torchmetrics' formulas."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torchmetrics.image.fid import _compute_fid

from mlperf_train.benchmarks.stable_diffusion import mini
from mlperf_train.benchmarks.stable_diffusion.quality import FeatureSums, PictureQuality, frechet_distance
from mlperf_train.parallel.world import World


def statistics(features):
    return features.mean(0), np.cov(features, rowvar=False)


def by_a_matrix_root(first, second):
    root = scipy.linalg.sqrtm(first[1] @ second[1]).real
    return np.square(first[0] - second[0]).sum() + np.trace(first[1] + second[1] - 2 * root)


@pytest.mark.parametrize("count", [500, 20], ids=["full rank", "singular"])
def test_the_distance_is_that_of_two_other_formulas(count):
    generator = np.random.default_rng(0)
    made, real = (generator.normal(size=(rows, 48)) @ generator.normal(size=(48, 48)) + 9 for rows in (count, 300))
    sums = FeatureSums(48)
    for part in torch.from_numpy(made).split(7):
        sums.add(part)
    found, both = frechet_distance(sums.statistics(), statistics(real)), (statistics(made), statistics(real))
    assert found == pytest.approx(by_a_matrix_root(*both), rel=1e-6)
    assert found == pytest.approx(_compute_fid(*map(torch.from_numpy, (*both[0], *both[1]))).item(), rel=1e-6)


def test_the_metrics_cover_the_whole_set_and_no_padding(tiny):
    path, judges = tiny["stable_diffusion"]["DATADIR"] / "evaluation/statistics.npz", mini.StandInJudges("cpu")
    latents, tokens, real = torch.randn(60, 4, 4, 4), mini.tokenize(mini.CAPTIONS[:60], 7), torch.arange(60) < 51
    metric = PictureQuality(judges, path)
    for rows in torch.arange(60).split(20):
        metric.update((latents[rows], tokens[rows]), real[rows])
    pictures, stored = judges.decode(latents[real]), np.load(path)
    distance = by_a_matrix_root(statistics(judges.features(pictures).double().numpy()), (stored["mu"], stored["sigma"]))
    cosine = torch.cosine_similarity(*judges.embed(pictures, tokens[real])).mean().item()
    assert metric.compute(World()) == pytest.approx({"FID": distance, "CLIP": cosine}, rel=1e-4, abs=1e-6)
