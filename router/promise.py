"""Turn what the user can afford, in quality or in dollars, into a policy that the evidence supports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np

from proberoute.probes.errors import ConfigError
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.probes.probe import Proof
from proberoute.router.policies import REFERENCE_ONLY, Forecast, Policy, UtilityPolicy, decide

Z_95 = 1.645  # one-sided
_WEIGHTS, _EASING_STEPS = 200, 20
_SHARES = np.geomspace(0.02, 1, 80, endpoint=False)
_MAX_UPSETS = 80  # with more, the labels can find the right weight better than the predictions can
_OTHER_LIMITS = (0.005, 0.01, 0.02, 0.05)
_DRAWS = 300
_HOPE = 0.5  # standard errors by which a plan's predicted loss is taken to be too low
_PLAIN = UtilityPolicy(0)
_WORTH_ASKING = 0.05  # more labels are suggested when they would save this much more of the bill

AnyPolicy = TypeVar("AnyPolicy")  # one that picks a single call, or one that picks a plan


@dataclass(frozen=True)
class Evidence:
    """Forecasts for prompts that the heads never saw, beside what every backend really did."""

    forecast: Forecast
    score: Floats  # (prompts, backends), as is the next
    cost_usd: Floats

    def under(self, policy: Policy) -> tuple[Floats, Floats]:
        """Each prompt's score and cost, when `policy` routes it."""
        picks = np.arange(len(self.score)), decide(policy, self.forecast)
        return self.score[picks], self.cost_usd[picks]

    def take(self, rows: Bools | Ints) -> "Evidence":
        return Evidence(self.forecast.take(rows), self.score[rows], self.cost_usd[rows])

    def among(self, backends: list[int]) -> "Evidence":
        """Of only these backends, of which the reference is one."""
        whole, at = self.forecast, np.s_[:, backends]
        arrays = whole.p_success[at], whole.output_tokens[at], whole.cost_usd[at], whole.eligible[at]
        forecast = Forecast(*arrays, whole.familiar, backends.index(whole.reference))
        return Evidence(forecast, self.score[at], self.cost_usd[at])


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """What the evidence proves, and what it might. Savings are shares of the reference's bill."""

    prompts: int
    saving: float = 0
    more_prompts: int = 0  # about how many more labelled prompts would allow...
    saving_with_more: float = 0  # ...this saving
    savings_by_limit: dict[float, float] = field(default_factory=dict)  # under each of _OTHER_LIMITS


@dataclass(frozen=True, kw_only=True)
class Promise(Outlook, Generic[AnyPolicy]):
    policy: AnyPolicy
    loss: float  # on the evidence
    # The policy for another limit of loss, with nothing solved again. None: this is a budget.
    under: Callable[[float], AnyPolicy] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class PolicyPath(Generic[AnyPolicy]):
    """Means over the evidence for the reference alone, and then for ever bolder policies.

    They are tested in that order, stopping at the first that fails. To end on a bad policy the tests must
    pass the first bad one, which is a single test at 5%, however many policies there are.
    """

    policies: Sequence[AnyPolicy]
    prompts: int
    loss: Floats
    squared_loss: Floats
    predicted_loss: Floats
    upsets: Floats  # the predicted chance of faring otherwise than the reference
    cost_usd: Floats
    squared_cost: Floats
    share: Floats  # of the prompts that a policy routes. The losses above are as if it routed all
    z: float = Z_95  # the standard errors that a test must clear
    heaviest_weight: float = 1  # of one score: a verdict may stand for answers that went unjudged

    @classmethod
    def of(cls, policies: Sequence[AnyPolicy], means: Sequence[Floats], prompts: int) -> Self:
        """`means` has each policy's mean `moments`."""
        loss, squared_loss, predicted, upsets, cost_usd, squared_cost = np.array(means).T
        share = np.ones(len(policies))
        return cls(policies, prompts, loss, squared_loss, predicted, upsets, cost_usd, squared_cost, share)

    @property
    def savings(self) -> Floats:
        return 1 - self.cost_usd / self.cost_usd[0] if self.cost_usd[0] else np.zeros(len(self.cost_usd))

    def held_to(self, proof: Proof | None) -> Self:
        """With a learned probe's stricter test. Reasons for a higher z multiply the risk, so squares add."""
        if proof is None:
            return self
        return replace(
            self, z=(self.z**2 + proof.z**2 - Z_95**2) ** 0.5, heaviest_weight=proof.heaviest_weight
        )

    def likely_savings(self, max_loss: float, caution: float = 0) -> Floats:
        """What the largest share of each policy that the test is predicted to allow would save."""
        shares = np.append(_SHARES, 1)[:, None]
        loss = self.predicted_loss + caution * np.sqrt(self.upsets.clip(min=0) / self.prompts)
        allowed = self._passes(max_loss / shares, loss, self.upsets, self.prompts) * shares
        savings: Floats = allowed.max(axis=0) * self.savings
        return savings

    def expected_savings(self, max_loss: float) -> Floats:
        """What the tests would save on average if they began at each policy. It reads only predictions.

        Begun too boldly they allow only a share, and too timidly they may fail by chance on the way.
        """
        random, steps = np.random.default_rng(0), np.arange(len(self.upsets))
        variances = np.diff(np.maximum.accumulate(self.upsets.clip(min=0)), prepend=0) / self.prompts
        noise = (random.normal(size=(_DRAWS, len(steps))) * np.sqrt(variances)).cumsum(axis=1)
        loss = self.predicted_loss + _HOPE * np.sqrt(variances.cumsum()) + noise
        bound = loss + self.z * np.sqrt((self.upsets + max_loss).clip(min=0) / self.prompts)
        passes = self._passes(max_loss, loss, np.maximum(self.upsets, np.abs(loss)), self.prompts)
        first_failure = np.minimum.accumulate(np.where(passes, len(steps), steps)[:, ::-1], axis=1)[:, ::-1]
        shares = max_loss / np.maximum(bound, max_loss + 1e-9)
        savings = np.where(passes, self.savings[first_failure - 1], shares * self.savings)
        expected: Floats = savings.mean(axis=0)
        return expected

    def from_shares_of(self, first: int) -> Self:
        """Put growing shares of one policy in place of those before it.

        Few labels cannot show that a policy loses one point, but may show that it loses at most three. Then
        a third of it keeps the promise.
        """
        if not first:
            return self
        steps = np.r_[0, [first] * len(_SHARES), first : len(self.policies)]
        share, whole = np.r_[1, _SHARES, self.share[first:]], cast(Any, self.policies[first])
        shares = (replace(whole, share=each) for each in _SHARES.tolist())
        means: dict[str, Any] = {
            name: each[steps] for name, each in vars(self).items() if isinstance(each, np.ndarray)
        }
        means |= {"share": share, "cost_usd": share * means["cost_usd"] + (1 - share) * self.cost_usd[0]}
        return replace(self, policies=[self.policies[0], *shares, *self.policies[first:]], **means)

    def keep_quality(self, max_loss: float) -> Promise[AnyPolicy]:
        """The cheapest policy whose loss against the reference is within `max_loss`, at 95% confidence."""
        step, prompts = self._proven(max_loss, self.loss, self.prompts), self.prompts
        by_limit = {
            each: float(self.savings[self._proven(each, self.loss, prompts)]) for each in _OTHER_LIMITS
        }
        promise = replace(self._promise(step), under=self._proven_policy, savings_by_limit=by_limit)
        likely_loss = (self.loss + self.predicted_loss) / 2  # the one is noisy, the other hopeful
        for enough in (2 * prompts, 4 * prompts, 10 * prompts, max(20 * prompts, 2000)):
            saving = float(self.savings[self._proven(max_loss, likely_loss, enough)])
            if saving >= promise.saving + _WORTH_ASKING:
                return replace(promise, more_prompts=enough - prompts, saving_with_more=saving)
        return promise

    def aim_at_quality(self, max_loss: float) -> Promise[AnyPolicy]:
        """The same on the mean loss alone."""
        return replace(self._promise(self._cheapest_of(self.loss < max_loss)), under=self._likely_policy)

    def keep_budget(self, max_mean_cost_usd: float) -> Promise[AnyPolicy]:
        """The most careful policy whose mean cost a request is within the budget, at 95% confidence."""
        variance = np.maximum(self.squared_cost - self.cost_usd**2, 0)
        upper = self.cost_usd + self.z * np.sqrt(variance / self.prompts)
        # The same tests as for quality, from the other end.
        passed = int(np.cumprod(upper[:0:-1] <= max_mean_cost_usd).sum())
        if not passed:
            raise ConfigError(
                f"max_mean_cost_usd cannot be kept: the cheapest routing may cost ${upper[-1]:.3g} a request"
            )
        return self._promise(len(upper) - passed)

    def _passes(self, max_loss: float | Floats, loss: Floats, squared_loss: Floats, prompts: int) -> Bools:
        return is_within(max_loss, loss, squared_loss, prompts, self.z, self.heaviest_weight)

    def _proven(self, max_loss: float, loss: Floats, prompts: int) -> int:
        return self._cheapest_of(self._passes(max_loss / self.share, loss, self.squared_loss, prompts))

    def _proven_policy(self, max_loss: float) -> AnyPolicy:
        return self.policies[self._proven(max_loss, self.loss, self.prompts)]

    def _likely_policy(self, max_loss: float) -> AnyPolicy:
        return self.policies[self._cheapest_of(self.loss < max_loss)]

    def _cheapest_of(self, passes: Bools) -> int:
        """The cheapest step before the first that fails. The reference needs no test."""
        return int(self.cost_usd[: np.cumprod(passes[1:]).sum() + 1].argmin())

    def _promise(self, step: int) -> Promise[AnyPolicy]:
        loss, saving = float(self.share[step] * self.loss[step]), float(self.savings[step])
        return Promise(policy=self.policies[step], prompts=self.prompts, loss=loss, saving=saving)


def is_within(
    max_loss: float | Floats,
    loss: Floats,
    squared_loss: Floats,
    prompts: int,
    z: float = Z_95,
    heaviest_weight: float = 1,
) -> Bools:
    """A score test that the true mean loss is under `max_loss`, from the means of a loss and its square.

    The variance is taken where the promise just breaks, as if the loss not yet seen came from outright
    failures. So a few prompts with no loss prove nothing, as they would with the sample's own variance.
    Some of it may instead come from wins that were luck: as in Tango's test of paired proportions, their
    likeliest rate there gives the variance.
    """
    slack = max_loss - loss
    seen_wins, tilt = np.maximum(squared_loss - loss, 0) / 2, (2 - loss) * max_loss - squared_loss
    wins = (np.sqrt(tilt**2 + 8 * seen_wins * max_loss * np.maximum(1 - max_loss, 0)) - tilt) / 4
    variance = np.maximum(np.minimum(squared_loss + slack, 2 * wins + max_loss) - max_loss**2, 0)
    within: Bools = prompts * slack - 0.5 > z * np.sqrt(prompts * variance)  # 0.5: losses are counts
    if heaviest_weight > 1:
        # A loss may also hide among the answers that went unjudged. This is the likelihood ratio against it.
        bet = np.clip(slack / (variance + 1e-12), 0, 1 / heaviest_weight)
        within &= prompts * bet * (2 * slack - bet * variance) > z**2
    return within


def risk_weight_for(prompts: int) -> float:
    """A switch whose outcome is uncertain adds noise to the test, which leaves less room for others."""
    return float(4 / prompts**0.5)


def keep_quality(
    evidence: Evidence, max_loss: float, cost_cap_usd: float, proof: Proof | None = None
) -> Promise[Policy]:
    """For single calls, as are the next two."""
    start = UtilityPolicy(0, cost_cap_usd, risk_weight_for(len(evidence.score)))
    # Even a cost weight of zero can lose too much, so the first policies charge more for risk.
    risks = np.geomspace(max(1, start.risk_weight), start.risk_weight, _EASING_STEPS, endpoint=False)
    lead_in = [replace(start, risk_weight=risk) for risk in risks.tolist()]
    path = _path(evidence, start, lead_in).held_to(proof)
    savings = np.where(path.upsets * path.prompts <= _MAX_UPSETS, path.likely_savings(max_loss), 0)
    return path.from_shares_of(int(savings.argmax())).keep_quality(max_loss)


def aim_at_quality(evidence: Evidence, max_loss: float, cost_cap_usd: float) -> Promise[Policy]:
    """For evidence from other models, which can only give an estimate."""
    # Where two public models fail alike, another pair may not. Only a likely success carries over.
    return _path(evidence, UtilityPolicy(0, cost_cap_usd, risk_weight=0.3)).aim_at_quality(max_loss)


def keep_budget(evidence: Evidence, max_mean_cost_usd: float) -> Promise[Policy]:
    return _path(evidence, _PLAIN).keep_budget(max_mean_cost_usd)


def cost_weights(forecast: Forecast, start: UtilityPolicy = _PLAIN) -> Floats:
    """Rising weights from zero, spread evenly over those at which some prompt's choice would change."""
    return _spread_over(_switches(forecast, start)[1])


def _path(evidence: Evidence, start: UtilityPolicy, lead_in: Sequence[Policy] = ()) -> PolicyPath[Policy]:
    """A prompt changes backend at only a few weights, so the means are running sums of those changes."""
    forecast, rows = evidence.forecast, np.arange(len(evidence.score))
    p_reference = forecast.p_success[:, forecast.reference]

    def moments_of(chosen: Ints) -> Floats:
        p_success = forecast.p_success[rows, chosen]
        upsets = (chosen != forecast.reference) * (p_success + p_reference * (1 - 2 * p_success))
        loss = evidence.score[:, forecast.reference] - evidence.score[rows, chosen]
        return moments(loss, p_reference - p_success, upsets, evidence.cost_usd[rows, chosen])

    first: list[Policy] = [REFERENCE_ONLY, *lead_in]
    means = [moments_of(decide(policy, forecast)).mean(axis=1) for policy in first]
    choices, break_even = _switches(forecast, start)
    weights = _spread_over(break_even)
    visited = np.array(
        [moments_of(np.where(forecast.familiar, each, forecast.reference)) for each in choices]
    )
    begins = np.searchsorted(weights, break_even.ravel(), side="right")
    changes = np.diff(visited, axis=0).swapaxes(0, 1).reshape(visited.shape[1], -1)
    sums = np.array([np.bincount(begins, each, len(weights) + 1)[:-1] for each in changes]).cumsum(axis=1)
    means += list(visited[0].mean(axis=1) + sums.T / len(rows))
    policies = first + [replace(start, cost_weight=each) for each in weights.tolist()]
    return PolicyPath.of(policies, means, len(rows))


def moments(loss: Floats, predicted_loss: Floats, upsets: Floats, cost_usd: Floats) -> Floats:
    """For each prompt, the figures whose means make up a `PolicyPath`."""
    return np.array([loss, loss**2, predicted_loss, upsets, cost_usd, cost_usd**2])


def _switches(forecast: Forecast, start: UtilityPolicy) -> tuple[list[Ints], Floats]:
    """Each prompt's backends as the cost weight rises from zero, and the weights at which it changes."""
    merit, cost_usd = start.utility(forecast), start.weighed_cost_usd(forecast)
    rows, choices = np.arange(len(cost_usd)), [merit.argmax(axis=1)]
    changes: list[Floats] = []
    while True:
        saved = cost_usd[rows, choices[-1], None] - cost_usd
        given_up = merit[rows, choices[-1], None] - merit
        break_even = np.divide(given_up, saved, out=np.full_like(saved, np.inf), where=saved > 0)
        if np.isinf(soonest := break_even.min(axis=1)).all():  # every prompt is at its cheapest
            return choices, np.reshape(changes, (-1, len(rows)))
        changes.append(soonest)
        choices.append(np.where(np.isfinite(soonest), break_even.argmin(axis=1), choices[-1]))


def _spread_over(break_even: Floats) -> Floats:
    if not len(finite := break_even[np.isfinite(break_even)]):
        return np.zeros(1)
    # Small losses lie at the start of the path, so the steps are finest there.
    return np.unique([0, *np.quantile(finite, np.linspace(0, 1, _WEIGHTS) ** 2) * 1.000001 + 1e-9])
