"""The router: a probe, some priced backends and a policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.conversation import Messages, estimate_tokens, scoring_text
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import ConfigError, ProberouteError
from proberoute.probes.prediction import Bools, Floats, Ints, Prediction
from proberoute.probes.probe import Probe
from proberoute.router.config import AUTO, RouterConfig, load_config
from proberoute.router.decision import Decision
from proberoute.router.moves import Seen
from proberoute.router.plan import Candidate, Draft, Plan, Step, direct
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
from proberoute.router.routes import load_route
from proberoute.router.samples import check_as_collected
from proberoute.router.summary import summarise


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
    ) -> None:
        self.probe, self.offers = probe, offers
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
        self.promise: Promise | None = None
        self._checking: Router | None = None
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
        router = cls(probe, offers, config.reference, config.policy)
        if config.verify is not False:
            from proberoute.router.verify import CheckingRouter

            try:
                router._checking = CheckingRouter(router, streams=False)
            except ConfigError:
                if config.verify:
                    raise
        return router

    @property
    def has_plans(self) -> bool:
        return self._checking is not None

    def plan(
        self,
        prediction: Prediction,
        input_tokens: int,
        *,
        eligible: Sequence[bool] | None = None,
        cached_tokens: Sequence[int] | None = None,
        max_output_tokens: int | None = None,
        loss_limit: float | None = None,
        streams: bool = False,
        one_call: bool = False,
    ) -> Plan:
        """The plan for a prediction of one prompt."""
        router = self if one_call else self._checking or self
        made = router.explain(
            prediction, input_tokens, eligible, cached_tokens, max_output_tokens, loss_limit
        )
        steps: tuple[Step, ...] = (Step(made.backend),)
        if made.accept_from is not None:
            steps = Step(made.backend, check="whole"), Step(self.names[self.reference])
        return Plan(steps, made.reason, candidates=made.candidates, accept_from=made.accept_from)

    def read(self, plan: Plan, drafts: Sequence[Draft]) -> Seen:
        """What the held steps so far have shown. It blocks, since it may run the encoder."""
        draft = drafts[-1]
        if draft.hit_cap or draft.cut_off:
            return Seen(None)
        head = self.probe.heads[self.heads[self.names.index(plan.steps[draft.step].backend)]]
        answer = Answer(draft.prompt, draft.text, draft.is_whole)
        return Seen(float(self.probe.check_answers([answer], [head])[0]))

    @property
    def summary(self) -> str:
        """The policy, and what to expect of it, in words."""
        is_estimate = self.probe.card.stands_for_any_pair
        return summarise(self.asked, self.promise, self.names[self.reference], is_estimate)

    def route(self, prompt: str | Messages) -> Plan:
        """Decide for one prompt, or one list of chat messages. No backend is called."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, Sequence) and all(isinstance(each, Mapping) for each in messages)):
            raise ProberouteError('give a prompt as a string, or as [{"role": "user", "content": "..."}]')
        if not (text := scoring_text(messages)).strip():
            return direct(self.names[self.reference], "no_text")
        return self.plan(self.probe.predict([text]), estimate_tokens(messages))

    def explain(
        self,
        prediction: Prediction,
        input_tokens: int,
        eligible: Sequence[bool] | None = None,
        cached_tokens: Sequence[int] | None = None,
        max_output_tokens: int | None = None,
        loss_limit: float | None = None,
    ) -> Decision:
        """The decision for a prediction of one prompt."""
        forecast = self.forecast(
            prediction, np.array([input_tokens]), eligible, cached_tokens, max_output_tokens
        )
        return self._decision(self.policy_under(loss_limit), forecast)

    def _decision(self, policy: Policy, forecast: Forecast) -> Decision:
        # The other policies put no price on accuracy.
        utility = (policy if isinstance(policy, UtilityPolicy) else UtilityPolicy(0)).utility(forecast)
        figures = np.stack([forecast.p_success, forecast.output_tokens, forecast.cost_usd, utility])[:, 0]
        return Decision(
            backend=self.names[decide(policy, forecast)[0]],
            reason="routed" if forecast.familiar[0] else "unfamiliar",
            candidates=tuple(map(Candidate, self.names, *figures.tolist())),
        )

    def policy_under(self, loss_limit: float | None) -> Policy:
        """The policy for another limit than the config's. Nothing is solved again, so any request may ask."""
        if loss_limit is None:
            return self.policy
        if self.promise is None or self.promise.under is None:
            raise ConfigError("only the policy max_quality_loss has a loss limit to change")
        return self.promise.under(loss_limit)

    def forecast(
        self,
        prediction: Prediction,
        input_tokens: Floats,
        eligible: Sequence[bool] | None = None,
        cached_tokens: Sequence[int] | None = None,
        max_output_tokens: int | None = None,
    ) -> Forecast:
        """Price a prediction. `cached_tokens` is how much of the input each backend has warm."""
        output_tokens = np.minimum(
            prediction.output_tokens[:, self.heads] * self._repeats,
            (max_output_tokens or np.inf) * self.calls,
        )
        return Forecast(
            p_success=prediction.p_success[:, self.heads],
            output_tokens=output_tokens,
            cost_usd=self.cost_usd(input_tokens[:, None] * self.calls, output_tokens, cached_tokens),
            eligible=np.broadcast_to(True if eligible is None else eligible, output_tokens.shape),
            familiar=prediction.familiar,
            reference=self.reference,
        )

    def decide(self, forecast: Forecast) -> Ints:
        return decide(self.policy, forecast)

    def cost_usd(
        self, input_tokens: Floats, output_tokens: Floats, cached_tokens: Sequence[int] | None = None
    ) -> Floats:
        """Each prompt's cost at each backend, as (prompts, backends), from the tokens of all its calls."""
        inputs = np.broadcast_to(input_tokens, output_tokens.shape)
        cached = np.minimum(inputs, 0 if cached_tokens is None else self.calls * cached_tokens)
        cost = np.empty(output_tokens.shape)
        for column, price in enumerate(self.prices):
            counts = inputs[:, column], output_tokens[:, column], cached[:, column]
            cost[:, column] = price.text_usd(*counts, calls=self.calls[column])
        return cost

    def billed_usd(
        self, forecast: Forecast, estimated_input: Floats, inputs: Floats, outputs: Floats
    ) -> Floats:
        """What recorded answers cost. A missing count is the gateway's estimate, or the forecast's."""
        return self.cost_usd(
            np.where(np.isnan(inputs), estimated_input[:, None] * self.calls, inputs * self._repeats),
            np.where(np.isnan(outputs), forecast.output_tokens, outputs * self._repeats),
        )

    def _settle(self, asked: PolicyConfig) -> Policy:
        if asked.cost_weight is not None:
            return UtilityPolicy(asked.cost_weight)
        if asked.threshold is not None:
            return CascadePolicy(asked.threshold)
        evidence = self._evidence()
        if asked.max_mean_cost_usd is not None:
            self.promise = keep_budget(evidence, asked.max_mean_cost_usd)
            return self.promise.policy
        # The promise was not tested on dearer requests than these, so they get no extra push to go cheap.
        # The starter probe knows nothing of the user's request sizes, so there size gives no push at all.
        solve, quantile = (aim_at_quality, 0) if self.probe.card.stands_for_any_pair else (keep_quality, 0.95)
        cap_usd = float(np.quantile(evidence.forecast.cost_usd[:, self.reference], quantile))
        self.promise = solve(evidence, asked.loss_limit, cap_usd or np.inf)
        return self.promise.policy

    def _evidence_rows(self) -> Bools:
        scored: Bools = np.isfinite(self.probe.held_out.score[:, self.heads].sum(axis=1))
        return scored

    def _evidence(self) -> Evidence:
        held_out, rows = self.probe.held_out, self._evidence_rows()
        if not rows.any():
            raise ConfigError(
                f"no prompt in the probe's training data has a score for all of {', '.join(self.names)}, so "
                "no promise can be checked; train on such prompts, or set `policy: {cost_weight: ...}`"
            )
        forecast = self.forecast(held_out.prediction.take(rows), held_out.input_tokens[rows])
        score, inputs, outputs = (
            array[rows][:, self.heads].astype(float)
            for array in (held_out.score, held_out.billed_input_tokens, held_out.billed_output_tokens)
        )
        return Evidence(
            forecast, score, self.billed_usd(forecast, held_out.input_tokens[rows], inputs, outputs)
        )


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
