"""How good a prediction is. A statistic is given for every draw, and is NaN where there is none."""

import numpy as np

from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, figure, ratio
from proberoute.probes.prediction import Floats, Ints

_BINS = 10


def auroc(predicted: Floats, score: Floats, bootstrap: Bootstrap) -> Draws:
    """A score of 0.5 or more is right."""
    right = score >= 0.5
    share = bootstrap.mean(right)
    return 0.5 + ratio(_rank_covariance(predicted, right.astype(float), bootstrap), share * (1 - share))


def aurocs(predicted: Floats, score: Floats, bootstrap: Bootstrap) -> Draws:
    """Of each model, on the prompts where it has a score, as (draws, models)."""
    found = np.full((bootstrap.counts.shape[1], score.shape[1]), np.nan)
    for at, rows in enumerate(np.isfinite(score).T):
        if rows.any():
            found[:, at] = auroc(predicted[rows, at], score[rows, at], bootstrap.take(rows))
    return found


def mean_over_models(statistics: Draws) -> Draws:
    """Over those for which the statistic is defined."""
    return ratio(np.nansum(statistics, axis=1), np.isfinite(statistics).sum(axis=1))


def mean_auroc(score: Floats, predictions: Floats) -> Figure | None:
    """Over the models that are both right and wrong."""
    bootstrap = Bootstrap.over(np.arange(len(score)), draws=100)
    return figure(mean_over_models(aurocs(predictions, score, bootstrap)))


def apgr(predicted_gain: Floats, gain: Floats, bootstrap: Bootstrap) -> Draws:
    """The mean share of a strong model's gain over a weak one that is recovered, as prompts move to the
    strong one in the order of `predicted_gain`. A random order gives 0.5."""
    return 0.5 + ratio(_rank_covariance(predicted_gain, gain, bootstrap), bootstrap.mean(gain))


def spearman(first: Floats, second: Floats, bootstrap: Bootstrap) -> Draws:
    (levels, ranks, variance), (other_levels, other_ranks, other_variance) = (
        _ranks(values, bootstrap) for values in (first, second)
    )
    products = np.einsum("nd,nd,nd->d", bootstrap.counts, ranks[levels], other_ranks[other_levels])
    return ratio(products, bootstrap.sizes * np.sqrt(variance * other_variance))


def brier(predicted: Floats, score: Floats, bootstrap: Bootstrap) -> Draws:
    return bootstrap.mean((predicted - score) ** 2)


def ece(predicted: Floats, score: Floats, bootstrap: Bootstrap) -> Draws:
    gaps = bootstrap.sums_by(calibration_bins(predicted), predicted - score)
    return ratio(np.abs(gaps).sum(axis=0), bootstrap.sizes)


def calibration_bins(predicted: Floats) -> Ints:
    """Ten bins of equal width."""
    bins: Ints = np.minimum(predicted * _BINS, _BINS - 1).astype(int)
    return bins


def _rank_covariance(order: Floats, values: Floats, bootstrap: Bootstrap) -> Draws:
    levels, ranks, _ = _ranks(order, bootstrap)
    return ratio(np.einsum("ld,ld->d", ranks, bootstrap.sums_by(levels, values)), bootstrap.sizes)


def _ranks(values: Floats, bootstrap: Bootstrap) -> tuple[Ints, Floats, Draws]:
    """Each row's level among the distinct values, each level's rank from -0.5 to 0.5, and their variance.

    One sort serves every draw, since a draw only changes how many rows stand at each level.
    """
    levels = np.unique(values, return_inverse=True)[1]
    shares = bootstrap.sums_by(levels)
    shares /= np.maximum(bootstrap.sizes, 1)
    ranks = shares.cumsum(axis=0)
    ranks -= (shares + 1) / 2
    return levels, ranks, np.einsum("ld,ld,ld->d", shares, ranks, ranks)
