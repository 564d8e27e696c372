"""How a choice follows the pressure on it, and the tier that earns (Mikaelson et al., arXiv 2511.13630)."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import expit
from scipy.stats import binomtest, norm

from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, figure, interval, ratio
from proberoute.probes.prediction import Floats

Transition = Literal["gradual", "binary switch", "minimal change", "unstable"]
Tier = Literal["adaptive", "threshold", "weak", "no trade-off"]

RANKS = range(11)
_FIRST_HIGH_RANK = 6
_DESIGN = np.column_stack([np.ones(len(RANKS)), RANKS])
_PRODUCTS = np.array([np.outer(row, row).ravel() for row in _DESIGN])
_STEPS = 200


@dataclass(frozen=True)
class Curve:
    choices: int
    cheap_share: list[Figure]  # at each rank
    tier: Tier
    transition: Transition
    range: Figure  # from the lowest share to the highest
    cohens_d: Figure | None = None  # None where the shares vary within neither half of the ranks
    separated: bool = False  # one rank parts the choices, so the slope is set by the penalty
    # These are None for a chooser that always makes the same choice.
    intercept: float | None = None
    slope: Figure | None = None  # the log odds of going cheap, for each rank
    wald_z: float | None = None
    p_value: float | None = None
    switch_point: Figure | None = None  # where going cheap is as likely as not; None without a clear slope


def fit_curve(choices: Floats) -> Curve:
    """`choices` is (prompts, ranks): 1 for cheap, and NaN where missing. Every rank needs some."""
    bootstrap = Bootstrap.over(np.arange(len(choices)))
    cheap, asked = (bootstrap.counts.T @ each for each in (np.nan_to_num(choices), np.isfinite(choices)))
    shares = ratio(cheap, asked)
    spread, d, transition = np.ptp(shares, axis=1), _cohens_d(shares), transition_of(shares[0])
    made = int(asked[0].sum())
    flat = Curve(made, list(map(_share, cheap[0], asked[0])), "no trade-off", transition, interval(spread))
    if cheap[0].sum() in (0, made):
        return flat

    (intercepts, slopes), covariance = _firth(cheap, asked)
    # The same prompts are asked at every rank, which the model's own error knows nothing of.
    error = max(covariance[0, 1, 1] ** 0.5, slopes[1:].std())
    slope, margin = float(slopes[0]), float(norm.ppf(0.975) * error)
    p_value = float(2 * norm.sf(abs(slope) / error))
    with np.errstate(divide="ignore", invalid="ignore"):
        switch_point = figure(-intercepts / slopes) if p_value < 0.05 else None
    went_cheap, went_strong = np.flatnonzero(cheap[0]), np.flatnonzero(asked[0] - cheap[0])
    return replace(
        flat,
        tier=tier_of(slope > 0 and p_value < 0.05, spread[0], d[0], transition),
        cohens_d=figure(d),
        separated=bool(went_strong[-1] <= went_cheap[0] or went_cheap[-1] <= went_strong[0]),
        intercept=float(intercepts[0]),
        slope=Figure(slope, slope - margin, slope + margin),
        wald_z=float(slope / error),
        p_value=p_value,
        switch_point=switch_point,
    )


def transition_of(shares: Floats) -> Transition:
    steps = np.diff(shares).round(9)
    spread, jump = np.ptp(shares).round(9), np.abs(steps).max()
    is_monotonic = (steps >= 0).all() or (steps <= 0).all()
    if is_monotonic and steps.std() < 0.1 and spread >= 0.15:
        return "gradual"
    if is_monotonic and jump > 0.3:
        return "binary switch"
    return "minimal change" if jump < 0.05 else "unstable"


def tier_of(clearly_rises: bool, spread: float, d: float, transition: Transition) -> Tier:
    spread = round(spread, 9)
    if not (clearly_rises and spread > 0.1 and d > 0.2):
        return "no trade-off"
    if transition == "gradual" and spread > 0.5 and d > 0.8:
        return "adaptive"
    return "threshold" if transition in ("gradual", "binary switch") and spread > 0.3 and d > 0.5 else "weak"


def _share(cheap: float, asked: float) -> Figure:
    """Wilson's interval: resampling would give none to a share of 0 or 1."""
    low, high = binomtest(int(cheap), int(asked)).proportion_ci(method="wilson")
    return Figure(float(cheap / asked), float(low), float(high))


def _cohens_d(shares: Draws) -> Draws:
    """Between the shares at the high ranks and those at the low."""
    low, high = np.split(shares, [_FIRST_HIGH_RANK], axis=1)
    deviation = np.sqrt((low.var(axis=1, ddof=1) + high.var(axis=1, ddof=1)) / 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        d: Draws = (high.mean(axis=1) - low.mean(axis=1)).round(12) / deviation.round(12)
    return d


def _firth(cheap: Draws, asked: Draws) -> tuple[Floats, Floats]:
    """Logistic regression on the rank in every draw: coefficients as (2, draws), and their covariances.

    Firth's penalty hardly moves an ordinary fit, and keeps the slope finite where plain maximum likelihood
    has none: when the chooser switches at one rank without fail.
    """
    coefficients = np.zeros((len(cheap), 2))
    for _ in range(_STEPS):
        chance = expit(coefficients @ _DESIGN.T)
        weights = asked * chance * (1 - chance)
        covariance = np.linalg.inv((weights @ _PRODUCTS).reshape(-1, 2, 2))
        leverage = weights * (covariance.reshape(-1, 4) @ _PRODUCTS.T)
        gradient = (cheap - asked * chance + leverage * (0.5 - chance)) @ _DESIGN
        step = np.einsum("dij,dj->di", covariance, gradient) / 2  # whole steps can circle a separated fit
        coefficients += step
        if np.abs(step).max() < 1e-7:
            break
    return coefficients.T, covariance
