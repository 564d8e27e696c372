"""The router: a probe, some priced backends and a policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import numpy as np

from proberoute.probes.answers.checks import Checks
from proberoute.probes.conversation import Messages, estimate_tokens, instructions_of, scoring_text
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import ConfigError, ProberouteError
from proberoute.probes.prediction import Bools, Floats, Ints, Prediction
from proberoute.probes.probe import Probe
from proberoute.router.config import AUTO, RouterConfig, load_config
from proberoute.router.moves import Seen
from proberoute.router.plan import Candidate, Draft, Plan, direct
from proberoute.router.plans import Plans
from proberoute.router.policies import (
    CascadePolicy,
    Forecast,
    Policy,
    PolicyConfig,
    UtilityPolicy,
    decide,
)
from proberoute.router.prices import Price
from proberoute.router.promise import Evidence, Promise, aim_at_quality, keep_budget, keep_quality
from proberoute.router.recorded import Recorded
from proberoute.router.routes import load_route
from proberoute.router.samples import check_as_collected
from proberoute.router.shortlist import Shortlist
from proberoute.router.summary import summarise

DEFAULT_WAIT_S: float = RouterConfig.model_fields["max_wait_s"].default


@dataclass(frozen=True)
class Offer:
    """A backend as the router sees it."""

    name: str
    price: Price
    head: str | None = None  # None: the head with this name
    samples: Sampling | None = None  # None: as its head was collected


class Router:
    def __init__(
        self,
        probe: Probe,
        offers: Sequence[Offer],
        reference: str | None = None,
        policy: PolicyConfig | None = None,
        *,
        verify: bool | None = None,
        max_wait_s: float = DEFAULT_WAIT_S,
    ) -> None:
        self.probe, self.offers, self.verify, self.max_wait_s = probe, offers, verify, max_wait_s
        self.names = tuple(offer.name for offer in offers)
        self.prices = tuple(offer.price for offer in offers)
        if reference not in (None, *self.names):
            raise ConfigError(f"the reference {reference!r} is not one of {', '.join(self.names)}")
        rates = [price.input + price.output for price in self.prices]
        strong = reference or self.names[int(np.argmax(rates))]
        self.heads = [_find_head(probe, offer, offer.name == strong) for offer in offers]
        collected = [probe.card.heads[head].samples for head in self.heads]
        self.calls = np.array(
            [_calls(offer.samples or each) for offer, each in zip(offers, collected, strict=True)]
        )
        # A head that was collected from several samples already predicts the sum of their lengths.
        self._repeats = self.calls // [_calls(each) for each in collected]
        self.accuracy = np.array([probe.card.heads[head].accuracy for head in self.heads])
        self.mean_output_tokens = self._repeats * np.array(
            [probe.card.heads[head].mean_output_tokens for head in self.heads]
        )
        most_accurate = max(range(len(offers)), key=lambda at: (self.accuracy[at], rates[at]))
        self.reference = self.names.index(reference) if reference else most_accurate
        sizes = probe.held_out.prediction.text_tokens
        self._longest_text = float(sizes.max())
        self._usual_extra_tokens = max(float((probe.held_out.input_tokens - sizes).mean()), 0)
        self.promise: Promise[Policy] | None = None  # for single calls, as is `policy`
        self.asked = policy or PolicyConfig()
        self.policy = self._settle(self.asked)

    @classmethod
    def from_config(cls, config: RouterConfig | Path | str, route: str = AUTO) -> Self:
        """Load a route's probe and settle its policy. The encoder loads with the first decision."""
        if not isinstance(config, RouterConfig):
            config = load_config(Path(config))
        return cls.of(*load_route(config, route))

    @classmethod
    def of(cls, config: RouterConfig, probe: Probe) -> Self:
        """`config` is one route's own."""
        offers = [Offer(one.name, one.resolved_price(), one.head, one.samples) for one in config.backends]
        for offer in offers:
            check_as_collected(probe, offer.name, offer.head or offer.name, offer.samples)
        router = cls(
            probe, offers, config.reference, config.policy, verify=config.verify, max_wait_s=config.max_wait_s
        )
        router.plans  # noqa: B018  (settled now, so that a request never waits for it)
        return router

    @cached_property
    def checks(self) -> Checks | None:
        """A probe of format 1 has only answer heads. It checks drafts when told to, as it always did."""
        heads = self.probe.answer_heads
        return self.probe.checks or (Checks.of_answer_heads(heads) if heads and self.verify else None)

    @cached_property
    def plans(self) -> Plans | None:
        """None: every request is one call."""
        by_threshold = self.asked.threshold is not None
        if self.verify and self.checks and by_threshold:
            raise ConfigError(
                "`verify` weighs a draft against its cost, which the policy `threshold` does not"
            )
        is_wanted = self.verify is not False and not by_threshold
        plans = self._settle_plans(self.checks) if is_wanted and self.checks else None
        if self.verify and not plans:
            raise ConfigError(
                f"`verify` needs the answers of a backend cheaper than {self.names[self.reference]}; "
                "train the probe with --answers, on a table that has a `response` column"
            )
        return plans

    @property
    def has_plans(self) -> bool:
        return self.plans is not None

    @property
    def summary(self) -> str:
        """The policy, and what to expect of it, in words."""
        is_estimate = self.probe.card.stands_for_any_pair
        return summarise(
            self.asked, self.promise, self.names[self.reference], is_estimate, self.plans, self.names
        )

    def route(self, prompt: str | Messages, tools: list[dict[str, Any]] | None = None) -> Plan:
        """Plan for one prompt, or one list of chat messages. No backend is called."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, Sequence) and all(isinstance(each, Mapping) for each in messages)):
            raise ProberouteError('give a prompt as a string, or as [{"role": "user", "content": "..."}]')
        if not (text := scoring_text(messages)).strip():
            return direct(self.names[self.reference], "no_text")
        prediction = self.probe.predict([text], [instructions_of(messages, tools)])
        return self.plan(prediction, estimate_tokens(messages))

    def plan(
        self,
        prediction: Prediction,
        input_tokens: int,
        *,
        eligible: Sequence[bool] | None = None,
        cached_tokens: Sequence[int] | None = None,
        max_output_tokens: int | None = None,
        loss_limit: float | None = None,
        one_call: bool = False,
        has_tools: bool = False,
    ) -> Plan:
        """The plan for a prediction of one prompt. `cached_tokens` is how much each backend has warm.

        The request's own tokens set the candidates' costs. They can move it up, but never down.
        """
        forecast, policy = self.forecast(prediction, eligible), self.policy_under(loss_limit)
        plans = None if one_call else self.plans
        if plans and self._was_tested(plans, forecast, has_tools):
            plan = plans.plan(forecast, self.names, loss_limit, max_output_tokens)
        else:
            reason = "routed" if forecast.familiar[0] else "unfamiliar"
            plan = direct(self.names[decide(policy, forecast)[0]], reason)
        candidates = self._candidates(policy, forecast, input_tokens, cached_tokens, max_output_tokens)
        if cached_tokens and any(cached_tokens):
            warm = np.flatnonzero(forecast.eligible[0] & np.array(cached_tokens, bool)).tolist()
            plan = self._kept_by_cache(plan, policy, candidates, warm) or plan
        return replace(plan, candidates=candidates)

    def read(self, plan: Plan, drafts: Sequence[Draft]) -> Seen:
        """What the held steps so far have shown. It blocks, since it may run the encoder."""
        assert self.plans and self.checks
        return self.plans.read(plan, drafts, self.probe, self.checks, self.heads)

    def policy_under(self, loss_limit: float | None) -> Policy:
        """The policy for another limit than the config's. Nothing is solved again, so any request may ask."""
        if loss_limit is None:
            return self.policy
        if self.promise is None or self.promise.under is None:
            raise ConfigError("only the policy max_quality_loss has a loss limit to change")
        return self.promise.under(loss_limit)

    def forecast(self, prediction: Prediction, eligible: Sequence[bool] | None = None) -> Forecast:
        """Price a prediction as the evidence was priced, so that what is served is what was tested.

        The input is the scored text, up to the longest in the evidence, and the evidence's usual extra.
        So a long system prompt, tools, a history, a cache or a token limit give no push to go cheap.
        """
        output_tokens = prediction.output_tokens[:, self.heads] * self._repeats
        input_tokens = np.minimum(prediction.text_tokens, self._longest_text) + self._usual_extra_tokens
        return Forecast(
            p_success=prediction.p_success[:, self.heads],
            output_tokens=output_tokens,
            cost_usd=self.cost_usd(input_tokens[:, None] * self.calls, output_tokens),
            eligible=np.broadcast_to(True if eligible is None else eligible, output_tokens.shape),
            familiar=prediction.familiar,
            reference=self.reference,
        )

    def decide(self, forecast: Forecast) -> Ints:
        return decide(self.policy, forecast)

    def cost_usd(self, input_tokens: Floats, output_tokens: Floats) -> Floats:
        """Each prompt's cost at each backend, as (prompts, backends), from the tokens of all its calls."""
        inputs, cost = np.broadcast_to(input_tokens, output_tokens.shape), np.empty(output_tokens.shape)
        for at, price in enumerate(self.prices):
            cost[:, at] = price.text_usd(inputs[:, at], output_tokens[:, at], calls=self.calls[at])
        return cost

    def billed_usd(
        self, forecast: Forecast, estimated_input: Floats, inputs: Floats, outputs: Floats
    ) -> Floats:
        """What recorded answers cost. A missing count is the gateway's estimate, or the forecast's."""
        return self.cost_usd(
            np.where(np.isnan(inputs), estimated_input[:, None] * self.calls, inputs * self._repeats),
            np.where(np.isnan(outputs), forecast.output_tokens, outputs * self._repeats),
        )

    def evidence(self, rows: Bools | Ints, output_tokens: Floats | None = None) -> Evidence:
        """Of the probe's held-out prompts. `output_tokens` replaces the recorded lengths where it has any."""
        held_out = self.probe.held_out
        forecast = self.forecast(held_out.prediction.take(rows))
        score, inputs, outputs = (
            array[rows][:, self.heads].astype(float)
            for array in (held_out.score, held_out.billed_input_tokens, held_out.billed_output_tokens)
        )
        if output_tokens is not None:
            outputs = np.where(np.isnan(output_tokens), outputs, output_tokens)
        return Evidence(
            forecast, score, self.billed_usd(forecast, held_out.input_tokens[rows], inputs, outputs)
        )

    @property
    def _scored_rows(self) -> Bools:
        """The held-out prompts that have a score for every backend."""
        scored: Bools = np.isfinite(self.probe.held_out.score[:, sorted(set(self.heads))].sum(axis=1))
        return scored

    def _settle(self, asked: PolicyConfig) -> Policy:
        if asked.cost_weight is not None:
            return UtilityPolicy(asked.cost_weight)
        if asked.threshold is not None:
            return CascadePolicy(asked.threshold)
        if not (rows := self._scored_rows).any():
            raise ConfigError(
                f"no prompt in the probe's training data has a score for all of {', '.join(self.names)}, so "
                "no promise can be checked; train on such prompts, or set `policy: {cost_weight: ...}`"
            )
        evidence = self._without_dearer_twins(self.evidence(rows))
        if asked.max_mean_cost_usd is not None:
            self.promise = keep_budget(evidence, asked.max_mean_cost_usd)
            return self.promise.policy
        # The promise was not tested on dearer requests than these, so they get no extra push to go cheap.
        # The starter probe knows nothing of the user's request sizes, so there size gives no push at all.
        keep = partial(keep_quality, proof=self.probe.card.proof)
        solve, quantile = (aim_at_quality, 0) if self.probe.card.stands_for_any_pair else (keep, 0.95)
        forecast = evidence.forecast
        cap_usd = float(np.quantile(forecast.cost_usd[:, forecast.reference], quantile))
        self.promise = solve(evidence, asked.loss_limit, cap_usd or np.inf)
        return self.promise.policy

    def _settle_plans(self, checks: Checks) -> Plans | None:
        if not len(rows := np.flatnonzero(self._scored_rows)):
            return None
        checks, is_one_call = checks.take(rows), self.calls == 1
        evidence = self.evidence(rows, np.where(is_one_call, checks.output_tokens[:, self.heads], np.nan))
        cost_usd = evidence.cost_usd.mean(axis=0)
        if not (
            shortlist := Shortlist.of(
                checks, self.heads, self.reference, self.accuracy, cost_usd, is_one_call
            )
        ):
            return None
        recorded = Recorded.of(evidence, checks, self.heads, self.prices, shortlist.drafters).take(
            shortlist.rows
        )
        return Plans.settle(
            recorded, shortlist, self.asked, self.max_wait_s, bool(self.verify), self.probe.card.proof
        )

    def _without_dearer_twins(self, evidence: Evidence) -> Evidence:
        """Of backends that share a head only the cheapest is ever chosen, so the others need no testing."""
        forecast, kept = evidence.forecast, {self.reference}
        for head in set(self.heads):
            twins = np.flatnonzero(np.equal(self.heads, head))
            kept |= set(twins[np.unique(forecast.cost_usd[:, twins].argmin(axis=1))].tolist())
        columns = sorted(kept)
        arrays = (
            forecast.p_success,
            forecast.output_tokens,
            forecast.cost_usd,
            evidence.score,
            evidence.cost_usd,
        )
        p_success, output_tokens, expected_usd, score, cost_usd = (each[:, columns] for each in arrays)
        eligible, reference = forecast.eligible[:, columns], columns.index(self.reference)
        narrow = Forecast(p_success, output_tokens, expected_usd, eligible, forecast.familiar, reference)
        return Evidence(narrow, score, cost_usd)

    def _was_tested(self, plans: Plans, forecast: Forecast, has_tools: bool) -> bool:
        """Whether the plans' promise covers this request. If not, it is a single call."""
        assert self.checks
        drafters = (self.heads[backend] for backend in plans.recipe.drafters)
        if has_tools and not all(map(self.checks.knows_tool_calls, drafters)):
            return False
        return bool(forecast.familiar[0] and forecast.eligible[0, plans.recipe.backends].all())

    def _candidates(
        self,
        policy: Policy,
        forecast: Forecast,
        input_tokens: int,
        cached_tokens: Sequence[int] | None,
        max_output_tokens: int | None,
    ) -> tuple[Candidate, ...]:
        # The other policies put no price on accuracy.
        utility = (
            (policy if isinstance(policy, UtilityPolicy) else UtilityPolicy(0)).utility(forecast)[0].tolist()
        )
        lengths = np.minimum(forecast.output_tokens[0], (max_output_tokens or np.inf) * self.calls).tolist()
        costs = [
            price.text_usd(input_tokens * calls, length, min(cached, input_tokens) * calls, calls=calls)
            for price, calls, length, cached in zip(
                self.prices, self.calls.tolist(), lengths, cached_tokens or repeat(0), strict=False
            )
        ]
        return tuple(map(Candidate, self.names, forecast.p_success[0].tolist(), lengths, costs, utility))

    def _kept_by_cache(
        self, plan: Plan, policy: Policy, candidates: Sequence[Candidate], warm: Sequence[int]
    ) -> Plan | None:
        """Stay on a stronger backend whose cache is warm, if leaving it would save too little."""
        first = self.names.index(plan.backend)
        if first == self.reference:
            return None
        drafts = [candidates[self.names.index(step.backend)] for step in plan.steps if step.check]
        cost_usd = sum(each.cost_usd for each in drafts or [candidates[first]])
        for at in sorted(warm, key=lambda at: candidates[at].cost_usd):
            gain, saved_usd = (
                candidates[at].p_success - candidates[first].p_success,
                candidates[at].cost_usd - cost_usd,
            )
            if at == self.reference or (not drafts and gain >= 0 and at != first):
                is_worth_it = (
                    not drafts and isinstance(policy, UtilityPolicy) and gain > policy.cost_weight * saved_usd
                )
                if saved_usd <= 0 or is_worth_it:
                    return direct(self.names[at], plan.reason)
        return None


def _calls(samples: Sampling | None) -> int:
    return samples.count if samples else 1


def _find_head(probe: Probe, offer: Offer, is_strong: bool) -> int:
    head = offer.head or offer.name
    if probe.card.stands_for_any_pair and offer.head is None and head not in probe.heads:
        head = "strong" if is_strong else "cheap"
    if head not in probe.heads:
        raise ConfigError(
            f"backend {offer.name!r}: the probe has no head named {head!r}; "
            f"set `head:` to one of {', '.join(probe.heads)}"
        )
    return probe.heads.index(head)
