"""What a policy's plans would have done with recorded answers. The promise and `evaluate` both use this."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from proberoute.probes.answers.checks import EMPTY, Checks
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.router.plan import UsualEnd
from proberoute.router.plans.policy import CheckedDrafts, PlanPolicy, Stage, StepForecast, StepMenu
from proberoute.router.policies import is_drawn
from proberoute.router.prices import Price
from proberoute.router.promise import Evidence

TOKENS_A_SECOND = 100  # tables record no times, so waits are worked out at this speed
Role = Literal["draft", "second opinion", "capped", "after the cap", "plain"]


@dataclass(frozen=True)
class PlanEvidence:
    """Beside each prompt's forecast and mean scores, one answer from each backend."""

    evidence: Evidence
    score: Floats  # (prompts, backends): of that very answer, as is the next
    output_tokens: Floats
    usd_a_token: Floats  # (backends,): of output
    drafts: Mapping[int, CheckedDrafts]  # by backend, for those that may draft

    @classmethod
    def of(
        cls,
        evidence: Evidence,
        checks: Checks,
        heads: list[int],
        prices: Sequence[Price],
        drafters: Sequence[int],
    ) -> Self:
        """`checks` has the same prompts as `evidence`, and `heads` gives each backend's place in it."""
        score, tokens = checks.score[:, heads].astype(float), checks.output_tokens[:, heads].astype(float)
        places = {backend: checks.place(heads[backend]) for backend in drafters}
        drafts = {
            backend: CheckedDrafts(
                checks.p_right[:, at].astype(float),
                tokens[:, backend],
                {other: checks.agreement[:, at, theirs] for other, theirs in places.items()},
            )
            for backend, at in places.items()
        }
        return cls(evidence, score, tokens, np.array([price.output / 1e6 for price in prices]), drafts)

    def take(self, rows: Bools | Ints) -> "PlanEvidence":
        drafts = {
            backend: CheckedDrafts(
                p_right[rows], tokens[rows], {at: each[rows] for at, each in alike.items()}
            )
            for backend, (p_right, tokens, alike) in self.drafts.items()
        }
        evidence = self.evidence.take(rows)
        return PlanEvidence(evidence, self.score[rows], self.output_tokens[rows], self.usd_a_token, drafts)


class StepResults:
    """What each of a menu's steps would have given, as (prompts, steps)."""

    def __init__(self, menu: StepMenu, answers: PlanEvidence) -> None:
        evidence, backends = answers.evidence, menu.backends
        self.menu, self._forecast = menu, evidence.forecast
        tokens, whole_usd = answers.output_tokens[:, backends], evidence.cost_usd[:, backends]
        self.whole_usd = whole_usd  # with no cap
        caps = np.array([cap or np.inf for cap in menu.caps])
        self.hit_cap, self.output_tokens = tokens > caps, np.minimum(tokens, caps)
        # A recorded cost may be below the list price, and then so is that of the tokens that a cap saves.
        usd_a_token = np.minimum(answers.usd_a_token[backends], whole_usd / np.fmax(tokens, 1))
        self.cost_usd = whole_usd - np.fmax(tokens - caps, 0) * usd_a_token
        score = evidence.score[:, backends]
        score[:, : menu.capped_step] = answers.score[:, menu.drafters]
        self.reference_score = score[:, menu.reference_step]

        drafts, self._has_failed = [], []
        for step, backend in enumerate(menu.drafters):
            (p_right, _, agreement), is_cut = answers.drafts[backend], self.hit_cap[:, step]
            usable = np.where(is_cut, 0, np.fmax(p_right, 0))
            drafts.append(CheckedDrafts(usable, self.output_tokens[:, step], agreement))
            self._has_failed.append(~is_cut & ((p_right == EMPTY) | np.isnan(p_right)))
        features = menu.prompt_features(evidence.forecast)
        self.stages = [Stage(menu, features, drafts[:count]) for count in range(len(drafts) + 1)]

        # A score may be a mean over several answers, but a cap throws away one in particular.
        luck = np.nan_to_num(self.reference_score - answers.score[:, menu.reference])
        rows, is_cut = np.arange(len(score)), self.hit_cap[:, menu.capped_step]
        # By stage: the score, and the cost from then on, if the plan ends with each step.
        self.final_score, self.further_usd, self._after_cap = [], [], []
        for count, stage in enumerate(self.stages):
            then = stage.step_after_cap(menu.stand_in_step)
            final, further_usd = score.copy(), self.cost_usd * (np.arange(len(backends)) >= count)
            final[is_cut, menu.capped_step] = (score[rows, then] + luck)[is_cut]
            further_usd[:, menu.capped_step] += is_cut * further_usd[rows, then]
            self.final_score.append(final)
            self.further_usd.append(further_usd)
            self._after_cap.append(np.where(is_cut, then, menu.capped_step))

    def replay(self, policy: PlanPolicy, forecasts: Sequence[StepForecast] = ()) -> "Replayed":
        """On the evidence that the policy was fitted to, give `forecasts` that never saw their own prompt."""
        menu, asked = self.menu, np.zeros(self.cost_usd.shape, bool)
        delivered = np.full(len(asked), menu.reference_step)
        score, lose, win = self.reference_score.copy(), *np.zeros((2, len(asked)))
        is_open = self._forecast.familiar & is_drawn(self._forecast, policy.share)
        for count, stage in enumerate(self.stages):
            forecast = forecasts[count] if forecasts else policy.forecast(stage)
            chosen = policy.next_step(stage, forecast)
            drafts_on = is_open & (chosen == count) & (count < len(menu.drafters))
            rows = np.flatnonzero(is_open & ~drafts_on)
            ending = rows, chosen[rows]
            asked[ending], score[rows] = True, self.final_score[count][ending]
            lose[rows], win[rows] = forecast.lose[ending], forecast.win[ending]
            delivered[rows] = np.where(chosen == menu.capped_step, self._after_cap[count], chosen)[rows]
            if count < len(menu.drafters):
                asked[drafts_on, count] = True
                is_open = drafts_on & ~self._has_failed[count]  # the gateway then asks the reference
        asked[np.arange(len(asked)), delivered] = True
        cost_usd = np.einsum("ns,ns->n", asked, self.cost_usd)
        return Replayed(self, score, cost_usd, delivered, asked, lose - win, lose + win)


@dataclass(frozen=True)
class StepUse:
    """Shares and means are of all requests."""

    backend: str
    role: Role
    max_output_tokens: int | None
    asked_share: float
    delivered_share: float
    cost_usd: float


@dataclass(frozen=True)
class Replayed:
    """What happened to each prompt."""

    results: StepResults
    score: Floats
    cost_usd: Floats
    delivered: Ints  # the step whose answer the client got
    asked: Bools  # (prompts, steps)
    predicted_loss: Floats
    upsets: Floats  # the predicted chance of faring otherwise than the reference

    @property
    def loss(self) -> Floats:
        return self.results.reference_score - self.score

    @property
    def waits_s(self) -> tuple[Floats, Floats]:
        """The time spent on answers that are thrown away, and the delay to a stream's first word."""
        seconds = self.asked * np.nan_to_num(self.results.output_tokens) / TOKENS_A_SECOND
        own = seconds[np.arange(len(seconds)), self.delivered]
        return seconds.sum(axis=1) - own, seconds[:, : self.results.menu.stand_in_step].sum(axis=1)

    def usual_end(self, names: Sequence[str], first_step: int) -> UsualEnd:
        """Of the plans that began with that step, or of all if none did."""
        results, began = self.results, self.asked.argmax(axis=1) == first_step
        rows = began | ~began.any()
        paid, whole = (each[rows].sum(axis=0) for each in (self.asked * results.cost_usd, results.whole_usd))
        calls = defaultdict[str, float](float)
        for step in np.flatnonzero(paid):
            calls[names[results.menu.backends[step]]] += float(paid[step] / whole[step])
        return UsualEnd(tuple(calls.items()), float(self.predicted_loss[rows].mean()))

    def steps(self, names: Sequence[str], share: float = 1) -> list[StepUse]:
        """Those that ever run, if `share` of the requests went this way and the rest to the reference."""
        menu, steps = self.results.menu, np.arange(self.asked.shape[1])
        rest = (1 - share) * (steps == menu.reference_step)
        asked, delivered = share * self.asked + rest, share * (self.delivered[:, None] == steps) + rest
        means = np.mean([asked, delivered, asked * self.results.cost_usd], axis=1).T.tolist()
        roles: list[Role] = ["second opinion" if step else "draft" for step in range(len(menu.drafters))]
        roles += ["capped", "after the cap"]
        return [
            StepUse(names[backend], roles[step] if step < len(roles) else "plain", cap, *means[step])
            for step, (backend, cap) in enumerate(zip(menu.backends, menu.caps, strict=True))
            if means[step][0]
        ]


def replay(policy: PlanPolicy, answers: PlanEvidence) -> Replayed:
    return StepResults(policy.menu, answers).replay(policy)
