"""A route turns a request into a plan. It is a pool of backends, a probe and a promise."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from proberoute.backends.backend import Backend, shares_state
from proberoute.backends.client import Deployment
from proberoute.backends.errors import HttpError
from proberoute.backends.memory import work_on
from proberoute.backends.picking import Picker
from proberoute.backends.request import ModelRequest
from proberoute.engine.conversations import Conversations, Origin, Ties, backend_gone
from proberoute.probes.queue import EncoderQueue, NoPredictionError, Predict
from proberoute.router.config import AUTO, RouterConfig
from proberoute.router.plan import Draft, Move, Plan, direct
from proberoute.router.router import Router
from proberoute.router.routes import line_that_routes, matches

UNPROVEN = "learning"  # the reason that the reference answers, until learning has proven a probe


def backends_of(
    config: RouterConfig, router: Router, deployments: Mapping[str, list[Deployment]]
) -> dict[str, Backend]:
    figures = zip(router.accuracy.tolist(), router.mean_output_tokens.tolist(), strict=True)
    return {
        each.name: Backend(each, config.faults, at == router.reference, *own, deployments[each.name])
        for at, (each, own) in enumerate(zip(config.backends, figures, strict=True))
    }


class Route:
    _is_unproven = False

    def __init__(
        self,
        name: str,
        config: RouterConfig,
        router: Router,
        backends: Mapping[str, Backend],
        conversations: Conversations,
        encoder: EncoderQueue,
        predict: Predict | None = None,
    ) -> None:
        self.name, self.config, self.router = name, config, router
        self.backends, self.conversations = backends, conversations
        self.reference = backends[router.names[router.reference]]
        self.passthrough = backends[config.passthrough] if config.passthrough else None
        self._encoder, self._predict = encoder, predict or router.probe.predict
        # The probe knows a sampled backend's base by its head, which may differ from its name.
        collected = {head.name: head.samples for head in router.probe.card.heads}
        self.pickers = {
            each.name: Picker(
                each.name, collected.get(each.head or each.name) or each.samples, router.probe, encoder
            )
            for each in config.backends
            if each.samples
        }

    def decided_by(self, router: Router | None) -> Self:
        """This route with a learned router, which may know only some of its backends. None: with none yet.

        It is a copy, so that requests under way finish with the router that planned them.
        """
        route, accuracy = copy.copy(self), dict[str, float]()
        route._is_unproven = router is None
        if router:
            route.router, route._predict = router, router.probe.predict
            accuracy = dict(zip(router.names, router.accuracy.tolist(), strict=True))
        route.backends = backends = {name: copy.copy(each) for name, each in self.backends.items()}
        for name, backend in backends.items():  # an unproven one is never a stronger one to fall back on
            backend.accuracy = accuracy.get(name, float(backend.is_reference))
        route.reference = backends[self.reference.name]
        return route

    async def plan(self, request: ModelRequest, override: str | None = None) -> Plan:
        """`override` is a reason for the reference to answer in routing's place, such as "shadow"."""
        named, ties = await self._recall(request)
        if named:
            if refusal := named.refusal(request):
                raise refusal
            plan = direct(named.name, "passthrough" if named.passes_through else "pinned")
            return replace(plan, proposed=plan) if override else plan

        eligible = self._eligible(request, ties)
        if held := self._held(request, ties, eligible):
            origin, reason = held
            plan = direct(origin.backend, reason)
            if override:
                started_on = origin.proposed if origin.proposed in self.backends else origin.backend
                plan = replace(plan, proposed=direct(started_on, reason))
        else:
            plan = await self._decide(request, eligible)
            if override:
                safest = direct(self.safest(request, eligible).name, override)
                if not self.config.shadow and plan.steps == safest.steps:  # a retreat changed nothing here
                    safest = plan
                plan = replace(safest, candidates=plan.candidates, proposed=plan)
        return replace(plan, fallbacks=self._fallbacks(plan, eligible))

    async def home_of(self, request: ModelRequest) -> tuple[Backend, str]:
        """Where a call about a conversation goes that is not routed, such as counting its tokens, and why."""
        named, ties = await self._recall(request)
        if named:
            return named, "passthrough" if named.passes_through else "pinned"
        speakers = [each for each in self.backends.values() if request.api.name in each.apis]
        if not (ties.stored or ties.sealed):
            return self.safest(request, speakers), "reference"
        eligible = self._eligible(request, ties)
        eligible = [each for each in eligible if each in speakers] or eligible
        maker = next((each for each in eligible if request.home in each.deployments), None)
        return maker or self.safest(request, eligible), "backend_state"

    async def next_move(self, plan: Plan, drafts: Sequence[Draft]) -> Move:
        return await self._encoder.run(partial(self.router.next_move, plan, drafts))

    def is_routed(self, model: str) -> bool:
        return model not in self.backends and (
            model in (AUTO, self.name, self.reference.config.model)
            or any(matches(model, pattern) for pattern in self.config.models)
        )

    def passes_through(self, model: str) -> bool:
        return not (model in self.backends or self.is_routed(model))

    def named_by(self, model: str) -> Backend | None:
        """The backend that a model name fixes; None if the name asks for routing."""
        return self.host_of(model) if self.passes_through(model) else self.backends.get(model)

    def host_of(self, model: str) -> Backend:
        """Where a model goes that is not one of the backends."""
        if self.passthrough:
            return self.passthrough.hosting(model)
        names = ", ".join([AUTO, *self.backends])
        message = (
            f"the model {model[:100]!r} is not served here; use one of {names}, "
            f"route it with `{line_that_routes(model[:100])}`, or set `passthrough`"
        )
        raise HttpError(404, "model_not_found", message, "model")

    def backend(self, name: str, request: ModelRequest) -> Backend:
        """The backend of a step, as this request meets it."""
        backend = self.backends[name]
        return backend.hosting(request.model) if self.passes_through(request.model) else backend

    def safest(self, request: ModelRequest, among: Sequence[Backend] = ()) -> Backend:
        return max(
            among or self.backends.values(),
            key=lambda backend: (backend.can_be_asked(request), backend.is_reference, backend.accuracy),
        )

    async def _recall(self, request: ModelRequest) -> tuple[Backend | None, Ties]:
        """The backend that the request names, if any, and who made its state."""
        named = self.named_by(request.model)
        ties = await self.conversations.recall(request)
        for backend in [named] if named else self.backends.values():
            if request.api.name not in backend.apis:
                await work_on(request.size_bytes, partial(backend.translation, request))
        if named and request.is_bound and not named.deployments_for(request):  # the client may know better
            request.is_bound = False
        return named, ties

    def _eligible(self, request: ModelRequest, ties: Ties) -> list[Backend]:
        """The backends that can take the request. There is always one."""
        pool = list(self.backends.values())
        if origin := next(filter(None, ties.stored.values()), None):
            if origin.deployment is None:
                raise backend_gone(origin)
            # Its account's other models can read it too. We cannot, so only a stronger one is safe.
            maker = self.backends[origin.backend]
            pool = [each for each in pool if each.deployments_for(request) and _is_as_strong(each, maker)]
        elif ties.stored or None in ties.sealed.values():
            # State that the gateway never saw made comes from where the user's traffic went before.
            maker = self.safest(request)
            pool = [
                each for each in pool if each is maker or (ties.caller and ties.caller.backend == each.name)
            ]
            if request.is_bound:
                pool, request.home = [maker], maker.deployments[0]
        able = [each for each in pool if self._understands(each, request) and each.has_room(request)]
        if request.stores_its_reply and self.reference in able and not ties.stored:
            # A hard turn must be able to move up, so the reference must be able to read what is stored.
            reference, api = self.reference.config, request.api.name
            able = [each for each in able if each.is_reference or shares_state(each.config, reference, api)]
        return able or [self._last_resort(request, pool, ties.caller)]

    def _held(self, request: ModelRequest, ties: Ties, eligible: list[Backend]) -> tuple[Origin, str] | None:
        """Where a conversation stays without being routed, and why. A person's new turn is routed afresh."""
        makers = [*ties.stored.values(), *ties.sealed.values()]
        names = {backend.name for backend in eligible}
        if request.answered_call or (makers and (len(eligible) == 1 or not request.text)):
            is_loop = request.answered_call and not ties.stored
            # The caller comes first: the newest reasoning may be from before the conversation moved.
            for origin in filter(None, [ties.caller, *makers[:1]]):
                if origin.deployment and origin.backend in names:
                    return origin, "tool_loop" if is_loop else "backend_state"
        if None in makers:
            safest = self.safest(request, eligible)
            return Origin(safest.name, None, safest.name), "backend_state"
        return None

    async def _decide(self, request: ModelRequest, eligible: list[Backend]) -> Plan:
        if len(eligible) == 1 < len(self.backends):
            has_room = all(backend.has_room(request) for backend in self.backends.values())
            return direct(eligible[0].name, "unsupported" if has_room else "too_long")
        if not request.text:
            return direct(self.safest(request, eligible).name, "no_text")
        names = {backend.name for backend in eligible}
        if self._is_unproven or names.isdisjoint(self.router.names):
            return direct(self.safest(request, eligible).name, UNPROVEN)
        instructions = request.instructions if self.router.probe.instruction_heads else ""
        try:
            prediction = await self._encoder.predict(self._predict, request.text, instructions)
        except NoPredictionError as failure:
            return direct(self.safest(request, eligible).name, failure.reason)
        is_shadow = self.config.shadow  # it reports on the caches that routing would have left warm
        warm = {
            prompt.proposed if is_shadow else prompt.backend: min(prompt.tokens, request.input_tokens)
            for prompt in reversed(self.conversations.warm.of(request))
        }
        return self.router.plan(
            prediction,
            request.input_tokens,
            eligible=[name in names for name in self.router.names],
            cached_tokens=[warm.get(name, 0) for name in self.router.names] if warm else None,
            max_output_tokens=request.max_output_tokens,
            loss_limit=request.loss_limit,
            has_tools="tools" in request.needs,
            one_call=not request.is_repeatable or self.reference.name not in names,
        )

    def _fallbacks(self, plan: Plan, eligible: list[Backend]) -> tuple[str, ...]:
        """Ever stronger backends, and always the reference. A plan with drafts was tested on that alone."""
        is_held = plan.steps[0].is_held
        chosen = self.reference if is_held else self.backends[plan.backend]
        others = sorted((each for each in eligible if each is not chosen), key=lambda each: each.accuracy)
        if self.reference in eligible:
            others = [each for each in others if not _is_a_worse_buy(each, self.reference)]
        stronger = [each for each in others if each.accuracy >= chosen.accuracy]
        weaker = [each for each in reversed(others) if each.accuracy < chosen.accuracy]
        weaker = [each for each in weaker if each.is_reference or self.config.faults.fall_back_to_weaker]
        return tuple(each.name for each in (*[chosen] * is_held, *stronger, *weaker))

    def _understands(self, backend: Backend, request: ModelRequest) -> bool:
        is_at_home = backend.config.base_url == self.reference.config.base_url
        return backend.understands(request) and (is_at_home or not request.needs_provider)

    def _last_resort(self, request: ModelRequest, pool: list[Backend], caller: Origin | None) -> Backend:
        """No backend is sure to take the request, so the likeliest one gets to judge it."""
        best = max(
            [backend for backend in pool if not backend.refusal(request)] or pool,
            key=lambda backend: (
                backend.can_be_asked(request),
                self._understands(backend, request),
                backend.window,
                caller is not None and backend.name == caller.backend,
                backend.is_reference,
                backend.accuracy,
            ),
        )
        if refusal := best.refusal(request):
            raise refusal
        return best


def _is_a_worse_buy(backend: Backend, other: Backend) -> bool:
    assert backend.price and other.price
    is_dearer = backend.price.input > other.price.input and backend.price.output > other.price.output
    return is_dearer and backend.accuracy < other.accuracy


def _is_as_strong(backend: Backend, other: Backend) -> bool:
    return (
        backend is other
        or backend.is_reference
        or (backend.accuracy >= other.accuracy and not other.is_reference)
    )
