"""Bets on a stream of values from -1 to 1, which stay valid however often they are looked at.

A bet of size b multiplies its wealth by 1 + b * value. If the values' mean is at most zero, wealth is not
expected to grow, and so seldom ever grows large (Ville's inequality). Bets of many sizes run side by side.
"""

import numpy as np
from pydantic import BaseModel

from proberoute.probes.prediction import Floats

_MEAN_BETS = 0.7 * 0.5 ** np.arange(24)  # down to those that suit weights of many thousands
_CHANGE_BETS = (0.05, 0.1, 0.2, 0.4, 0.7)
_MOST_STAKED = 0.8
_RUINED = -1e300  # a log of wealth that JSON can hold


class RunningMean(BaseModel):
    """A weighted mean with a confidence sequence. The true mean may drift: the bounds are on its average."""

    weight: float = 0
    total: float = 0
    heaviest: float = 0
    log_wealth_up: list[float] = [0] * len(_MEAN_BETS)
    log_wealth_down: list[float] = [0] * len(_MEAN_BETS)

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0

    def add(self, value: float, weight: float, reach: float = 1) -> None:
        """The value is at most `reach` from zero. Neither that nor the weight may depend on it."""
        self.weight += weight
        self.total += weight * value
        if value or weight * reach > self.heaviest:  # otherwise no wealth changes
            self.heaviest = max(self.heaviest, weight * reach)
            self.log_wealth_up = _after_bets(self.log_wealth_up, value, weight, reach)
            self.log_wealth_down = _after_bets(self.log_wealth_down, -value, weight, reach)

    def bounds(self, risk: float) -> tuple[float, float]:
        """The chance that they ever miss the true mean is at most `risk`."""
        return self._lowest(self.log_wealth_up, risk / 2), -self._lowest(self.log_wealth_down, risk / 2)

    def _lowest(self, log_wealth: list[float], risk: float) -> float:
        # A true mean of m explains a growth of exp(bet * weight * m). Find the least m that explains enough.
        wealth, stakes = np.array(log_wealth), _MEAN_BETS * self.weight
        low, high = -1.0, 1.0
        for _ in range(24):
            middle = (low + high) / 2
            if np.logaddexp.reduce(wealth - stakes * middle) >= np.log(len(stakes) / risk):
                low = middle
            else:
                high = middle
        return low


class ChangeDetector(BaseModel):
    """Evidence that the mean has risen above zero at some time: a Shiryaev-Roberts e-detector.

    Every value starts new bets, so a long stretch below zero leaves no debt to repay. While the mean is at
    most zero, `evidence` reaches a level A within n values with a chance of at most n / A.
    """

    wealth: list[float] = [0] * len(_CHANGE_BETS)

    @property
    def evidence(self) -> float:
        return sum(self.wealth) / len(self.wealth)

    def add(self, value: float, weight: float = 1, less: float = 0) -> None:
        """Adds `weight * value - less`. A bet that could not pay so large a weight takes what it can."""
        self.wealth = [
            (had + 1) * growth(bet, value, weight, less)
            for had, bet in zip(self.wealth, _CHANGE_BETS, strict=True)
        ]


def growth(bet: float, value: float, weight: float, less: float) -> float:
    return 1 + bet * (min(weight, _MOST_STAKED / bet) * value - less) / (1 + abs(less))


def _after_bets(log_wealth: list[float], value: float, weight: float, reach: float) -> list[float]:
    stakes = _MEAN_BETS * weight
    can_pay = stakes * reach < 1  # a bet that could lose more than it has is out, even if it would have won
    after: Floats = np.where(can_pay, log_wealth + np.log1p(stakes * can_pay * value), _RUINED)
    return list(after.tolist())
