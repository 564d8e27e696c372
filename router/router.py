"""The router: a probe, some priced backends and a policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from proberoute.probes.answers.checks import Checks
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.answers.signs import Gist
from proberoute.probes.conversation import Messages, estimate_tokens, instructions_of, scoring_text
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import ConfigError, ProberouteError
from proberoute.probes.prediction import Floats, Ints, Prediction
from proberoute.probes.probe import Probe
from proberoute.router.config import AUTO, BackendConfig, RouterConfig, load_config
from proberoute.router.plan import Candidate, Draft, Move, Plan, direct
from proberoute.router.plans.planner import Plans
from proberoute.router.plans.replay import PlanEvidence
from proberoute.router.plans.search import MenuSearch, find_usable
from proberoute.router.policies import CascadePolicy, Forecast, Policy, PolicyConfig, UtilityPolicy, decide
from proberoute.router.prices import Price
from proberoute.router.promise import Evidence, Promise, aim_at_quality, keep_budget, keep_quality
from proberoute.router.routes import LoadedRoute, load_route
from proberoute.router.summary import summarise

DEFAULT_WAIT_S: float = RouterConfig.model_fields["max_wait_s"].default
_SHAPE_THE_SEARCH = {"probe", "backends", "reference", "verify", "max_wait_s"}  # of a route's settings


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
        return cls.of_routes({AUTO: LoadedRoute(config, probe)})[AUTO]

    @classmethod
    def of_routes(cls, routes: Mapping[str, LoadedRoute]) -> dict[str, Self]:
        """Plans are settled now, so that no request waits for them. Routes share what work they can."""
        routers, shared, searches = {}, dict[tuple[str, PolicyConfig], Self](), dict[str, MenuSearch | None]()
        for name, (config, probe) in routes.items():
            pool = config.model_dump_json(include=_SHAPE_THE_SEARCH, exclude_defaults=True)
            try:
                if (pool, config.policy) not in shared:
                    offers = [_offer(probe, backend) for backend in config.backends]
                    options: dict[str, Any] = {"verify": config.verify, "max_wait_s": config.max_wait_s}
                    router = cls(probe, offers, config.reference, config.policy, **options)
                    if pool not in searches:
                        searches[pool] = router._menu_search()
                    router.plans = router._settle_plans(searches[pool])
                    shared[pool, config.policy] = router
            except ConfigError as error:
                raise error if name == AUTO else ConfigError(f"routes.{name}: {error}") from None
            routers[name] = shared[pool, config.policy]
        return routers

    @cached_property
    def checks(self) -> Checks | None:
        """A probe of format 1 has only answer heads. It checks drafts when told to, as it always did."""
        heads = self.probe.answer_heads
        return self.probe.checks or (Checks.of_answer_heads(heads) if heads and self.verify else None)

    @cached_property
    def plans(self) -> Plans | None:
        """None: every request is one call."""
        return self._settle_plans(self._menu_search())

    @property
    def has_plans(self) -> bool:
        return self.plans is not None

    @property
    def served_promise(self) -> Promise[Any] | None:
        """That for plans, where there are any."""
        return self.plans.promise if self.plans else self.promise

    @property
    def summary(self) -> str:
        """The policy, and what to expect of it, in words."""
        is_estimate = self.probe.card.stands_for_any_pair
        return summarise(self.asked, self.promise, self.names[self.reference], is_estimate, self.plans)

    def route(self, prompt: str | Messages, tools: list[dict[str, Any]] | None = None) -> Plan:
        """Plan for one prompt, or one list of chat messages. No backend is called."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, Sequence) and all(isinstance(each, Mapping) for each in messages)):
            raise ProberouteError('give a prompt as a string, or as [{"role": "user", "content": "..."}]')
        if not (text := scoring_text(messages)).strip():
            return direct(self.names[self.reference], "no_text")
        prediction = self.probe.predict([text], [instructions_of(messages, tools)])
        return self.explained(self.plan(prediction, estimate_tokens(messages)))

    def explained(self, plan: Plan) -> Plan:
        """With what only a person reads, and so no served request waits for."""
        return (
            replace(plan, accept_from=self.plans.accept_from(plan))
            if self.plans and plan.steps[0].check
            else plan
        )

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
        forecast = self.forecast(prediction, eligible)
        policy = self.policy if loss_limit is None else self.policy_under(loss_limit)
        utility = policy.utility(forecast)
        cached_tokens = cached_tokens or [0] * len(self.names)
        p_success, lengths = forecast.p_success[0].tolist(), forecast.output_tokens[0].tolist()
        candidates = []
        for at, calls in enumerate(self.calls.tolist()):
            length = min(lengths[at], (max_output_tokens or np.inf) * calls)
            cached = min(cached_tokens[at], input_tokens) * calls
            cost_usd = self.prices[at].text_usd(input_tokens * calls, length, cached, calls=calls)
            candidates.append(Candidate(self.names[at], p_success[at], length, cost_usd, utility.item(at)))

        if not one_call and (plans := self.plans) and self._was_tested(plans, forecast, has_tools):
            plan = plans.plan(forecast, loss_limit, max_output_tokens)
        else:
            reason = "routed" if forecast.familiar[0] else "unfamiliar"
            plan = direct(self.names[decide(policy, forecast, utility)[0]], reason)
        if warm := [at for at, tokens in enumerate(cached_tokens) if tokens and forecast.eligible[0, at]]:
            plan = self._kept_by_cache(plan, policy, candidates, warm) or plan
        return replace(plan, candidates=tuple(candidates))

    def next_move(self, plan: Plan, held: Sequence[Draft]) -> Move:
        """What follows the held steps so far. It blocks, since it may run the encoder."""
        assert self.plans
        return self.plans.next_move(plan, held, partial(self._check_draft, plan))

    def policy_under(self, loss_limit: float) -> Policy:
        """The policy for another limit than the config's. Nothing is solved again, so any request may ask."""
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
            eligible=np.full(output_tokens.shape, True if eligible is None else eligible),
            familiar=prediction.familiar,
            reference=self.reference,
        )

    def decide(self, forecast: Forecast) -> Ints:
        return decide(self.policy, forecast)

    def cost_usd(self, input_tokens: Floats, output_tokens: Floats) -> Floats:
        """From the tokens of all of a backend's calls. All three are (prompts, backends)."""
        cost_usd = np.empty(output_tokens.shape)
        for at, calls in enumerate(self.calls.tolist()):
            cost_usd[:, at] = self.prices[at].text_usd(input_tokens[:, at], output_tokens[:, at], calls=calls)
        return cost_usd

    def billed_usd(
        self, forecast: Forecast, estimated_input: Floats, inputs: Floats, outputs: Floats
    ) -> Floats:
        """What recorded answers cost. A missing count is the gateway's estimate, or the forecast's."""
        return self.cost_usd(
            np.where(np.isnan(inputs), estimated_input[:, None] * self.calls, inputs * self._repeats),
            np.where(np.isnan(outputs), forecast.output_tokens, outputs * self._repeats),
        )

    def _evidence(self, rows: Ints, output_tokens: Floats | None = None) -> Evidence:
        """Of the probe's held-out prompts. `output_tokens` replaces the recorded lengths where it has any."""
        held_out = self.probe.held_out
        forecast = self.forecast(held_out.prediction.take(rows))
        score, inputs, outputs = (
            array[rows][:, self.heads].astype(float)
            for array in (held_out.score, held_out.billed_input_tokens, held_out.billed_output_tokens)
        )
        if output_tokens is not None:
            outputs = np.where(np.isnan(output_tokens), outputs, output_tokens)
        cost_usd = self.billed_usd(forecast, held_out.input_tokens[rows], inputs, outputs)
        return Evidence(forecast, score, cost_usd)

    def _scored_rows(self) -> Ints:
        """The held-out prompts that have a score for every backend."""
        return np.flatnonzero(np.isfinite(self.probe.held_out.score[:, sorted(set(self.heads))].sum(axis=1)))

    def _settle(self, asked: PolicyConfig) -> Policy:
        if asked.cost_weight is not None:
            return UtilityPolicy(asked.cost_weight)
        if asked.threshold is not None:
            return CascadePolicy(asked.threshold)
        if not len(rows := self._scored_rows()):
            raise ConfigError(
                f"no prompt in the probe's training data has a score for all of {', '.join(self.names)}, so "
                "no promise can be checked; train on such prompts, or set `policy: {cost_weight: ...}`"
            )
        evidence, tested = self._evidence(rows), {self.reference}
        for head in set(self.heads):  # of backends that share a head, only the cheapest is ever chosen
            twins = np.flatnonzero(np.equal(self.heads, head))
            tested.update(twins[evidence.forecast.cost_usd[:, twins].argmin(axis=1)].tolist())
        reference_usd, evidence = (
            evidence.forecast.cost_usd[:, self.reference],
            evidence.among(sorted(tested)),
        )
        if asked.max_mean_cost_usd is not None:
            self.promise = keep_budget(evidence, asked.max_mean_cost_usd)
        elif self.probe.card.stands_for_any_pair:
            # The starter probe knows nothing of the user's request sizes, so size gives no push to go cheap.
            self.promise = aim_at_quality(evidence, asked.loss_limit, float(reference_usd.min()) or np.inf)
        else:
            # The promise was not tested on dearer requests than these, so they get no extra push.
            cap_usd = float(np.quantile(reference_usd, 0.95)) or np.inf
            self.promise = keep_quality(evidence, asked.loss_limit, cap_usd, self.probe.card.proof)
        return self.promise.policy

    def _menu_search(self) -> MenuSearch | None:
        if self.verify is False or not self.checks or not len(rows := self._scored_rows()):
            return None
        checks, heads, is_one_call = self.checks.take(rows), self.heads, self.calls == 1
        evidence = self._evidence(rows, np.where(is_one_call, checks.output_tokens[:, heads], np.nan))
        cost_usd = evidence.cost_usd.mean(axis=0)
        if not (usable := find_usable(checks, heads, self.reference, self.accuracy, cost_usd, is_one_call)):
            return None
        answers = PlanEvidence.of(evidence, checks, heads, self.prices, usable.drafters).take(usable.rows)
        return MenuSearch(answers, usable.cheaper, usable.can_cap, self.max_wait_s)

    def _settle_plans(self, search: MenuSearch | None) -> Plans | None:
        plans = None
        if search and self.asked.threshold is None:
            plans = Plans.settle(search, self.names, self.asked, bool(self.verify), self.probe.card.proof)
        if plans or not self.verify:
            return plans
        if search and self.asked.threshold is not None:
            raise ConfigError(
                "`verify` weighs a draft against its cost, which the policy `threshold` does not"
            )
        raise ConfigError(
            f"`verify` needs the answers of a backend cheaper than {self.names[self.reference]}; "
            "train the probe with --answers, on a table that has a `response` column"
        )

    def _was_tested(self, plans: Plans, forecast: Forecast, has_tools: bool) -> bool:
        """Whether the plans' promise covers this request. If not, it is a single call."""
        assert self.checks
        drafters = (self.heads[backend] for backend in plans.menu.drafters)
        if has_tools and not all(map(self.checks.knows_tool_calls, drafters)):
            return False
        return bool(forecast.familiar[0] and forecast.eligible[0, plans.menu.backends].all())

    def _check_draft(self, plan: Plan, backend: int, draft: Draft, gist: Gist) -> float:
        assert self.checks
        if draft.cut_off or not gist.text.strip():
            return np.nan
        head, by_answer_head = self.heads[backend], np.full(1, np.nan)
        if self.checks.needs_encoder(head):
            answer = Answer(draft.prompt, draft.text)
            by_answer_head = self.probe.check_answers([answer], [self.probe.heads[head]])
        p_success = np.array([plan.candidates[backend].p_success])
        return float(self.checks.chances(head, [gist], p_success, by_answer_head)[0])

    def _kept_by_cache(
        self, plan: Plan, policy: Policy, candidates: Sequence[Candidate], warm: Sequence[int]
    ) -> Plan | None:
        """Stay on a stronger backend whose cache is warm, if leaving it would save too little."""
        first = self.names.index(plan.backend)
        if first == self.reference:
            return None
        drafts = [candidates[self.names.index(step.backend)] for step in plan.steps if step.check]
        cost_usd = sum(each.cost_usd for each in drafts or [candidates[first]])
        cost_weight = policy.cost_weight if isinstance(policy, UtilityPolicy) and not drafts else np.inf
        for at in sorted(warm, key=lambda at: candidates[at].cost_usd):
            gain = candidates[at].p_success - candidates[first].p_success
            extra_usd = candidates[at].cost_usd - cost_usd
            is_stronger = at == self.reference or (not drafts and gain >= 0 and at != first)
            if is_stronger and (extra_usd <= 0 or gain > cost_weight * extra_usd):
                return direct(self.names[at], plan.reason)
        return None


def _offer(probe: Probe, backend: BackendConfig) -> Offer:
    """A head's accuracy, and so the promise, holds only for the sampling that it was collected with."""
    head, samples = backend.head or backend.name, backend.samples
    collected = next((card.samples for card in probe.card.heads if card.name == head), None)
    if collected and (not samples or (samples.count, samples.pick) != (collected.count, collected.pick)):
        raise ConfigError(
            f"backend {backend.name!r}: its head was collected with `samples: {{of: {collected.of}, count: "
            f"{collected.count}, pick: {collected.pick}}}`; set that, or collect and train again"
        )
    return Offer(backend.name, backend.resolved_price(), backend.head, samples)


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
