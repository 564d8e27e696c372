"""The rules that pick one backend from a forecast. Each is pure and vectorised."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.router.settings import Settings

DEFAULT_QUALITY_LOSS = 0.01


class PolicyConfig(Settings):
    """The `policy` section of router.yaml."""

    max_quality_loss: float | None = Field(default=None, ge=0, le=1)
    max_mean_cost_usd: float | None = Field(default=None, ge=0)
    cost_weight: float | None = Field(default=None, ge=0)
    threshold: float | None = Field(default=None, ge=0, le=1)

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if len(given := self.model_dump(exclude_none=True)) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        return self

    @property
    def has_loss_limit(self) -> bool:
        return (self.max_mean_cost_usd, self.cost_weight, self.threshold) == (None, None, None)

    @property
    def loss_limit(self) -> float:
        return DEFAULT_QUALITY_LOSS if self.max_quality_loss is None else self.max_quality_loss


@dataclass(frozen=True)
class Forecast:
    """What each backend would do with each prompt."""

    p_success: Floats  # (prompts, backends), as are the next three
    output_tokens: Floats
    cost_usd: Floats  # as the policy weighs it: see Router.forecast
    eligible: Bools
    familiar: Bools  # (prompts,)
    reference: int

    def take(self, rows: Bools | Ints) -> "Forecast":
        p_success, tokens, cost_usd = self.p_success[rows], self.output_tokens[rows], self.cost_usd[rows]
        return Forecast(p_success, tokens, cost_usd, self.eligible[rows], self.familiar[rows], self.reference)

    def safest(self) -> Ints:
        """When in doubt, pay: the reference or, if it cannot serve the request, the likeliest to succeed."""
        return np.where(
            self.eligible[:, self.reference], self.reference, _best(self.p_success, self.eligible)
        )


@dataclass(frozen=True)
class UtilityPolicy:
    """Pick the backend whose chance of success best repays its cost."""

    cost_weight: float  # accuracy given up to save one dollar
    # A request that would cost more than this at the reference is weighed as if it cost this. Without a
    # cap, any long enough request goes cheap however hard it is.
    cost_cap_usd: float = np.inf
    risk_weight: float = 0  # utility lost for each chance of faring otherwise than the reference would
    share: float = 1  # of the prompts, drawn at random, that are routed at all. The rest go to the reference

    def weighed_cost_usd(self, forecast: Forecast) -> Floats:
        excess = forecast.cost_usd[:, forecast.reference, None] / self.cost_cap_usd
        weighed: Floats = forecast.cost_usd / np.maximum(excess, 1)
        return weighed

    def utility(self, forecast: Forecast) -> Floats:
        p_success, p_reference = forecast.p_success, forecast.p_success[:, forecast.reference, None]
        risk = p_success * (1 - p_reference) + p_reference * (1 - p_success)
        risk[:, forecast.reference] = 0
        return p_success - self.cost_weight * self.weighed_cost_usd(forecast) - self.risk_weight * risk

    def choose(self, forecast: Forecast, utility: Floats) -> Ints:
        best = _best(utility, forecast.eligible)
        return best if self.share == 1 else np.where(is_drawn(forecast, self.share), best, forecast.safest())


@dataclass(frozen=True)
class CascadePolicy:
    """Pick the cheapest backend whose chance of success clears the threshold."""

    threshold: float

    def utility(self, forecast: Forecast) -> Floats:
        return forecast.p_success  # it puts no price on accuracy

    def choose(self, forecast: Forecast, utility: Floats) -> Ints:
        clears = forecast.eligible & (utility >= self.threshold)
        return np.where(clears.any(axis=1), _best(-forecast.cost_usd, clears), forecast.safest())


Policy = UtilityPolicy | CascadePolicy
REFERENCE_ONLY = UtilityPolicy(0, share=0)


def decide(policy: Policy, forecast: Forecast, utility: Floats | None = None) -> Ints:
    """Each prompt's backend. Serving, evaluation and the promise all decide here."""
    chosen = policy.choose(forecast, policy.utility(forecast) if utility is None else utility)
    return chosen if forecast.familiar.all() else np.where(forecast.familiar, chosen, forecast.safest())


def is_drawn(forecast: Forecast, share: float) -> Bools:
    """A random share of the prompts. The draw is hashed from the forecast, so it never changes.

    Chances alone would not do: heads that saw no model fail give every prompt the same ones.
    """
    varied = np.hstack([forecast.p_success, forecast.cost_usd]).astype(np.float32)
    bits = varied.view(np.uint32).sum(axis=1, dtype=np.uint32)
    drawn: Bools = bits * np.uint32(2654435761) / 2**32 < share
    return drawn


def _best(merit: Floats, allowed: Bools) -> Ints:
    # A backend that cannot serve the request must lose even to a hopeless one.
    best: Ints = np.where(allowed, merit, -np.inf).argmax(axis=1)
    return best
