"""Where a request goes, and where next if that fails. The rules are tried from top to bottom."""

from dataclasses import dataclass

from proberoute.backends.state import State
from proberoute.router.config import AUTO, RouterConfig
from proberoute.router.decision import Decision
from proberoute.router.router import Router
from proberoute.server.backend import Backend
from proberoute.server.call import Call
from proberoute.server.conversations import Conversations, answered_call, bound_state
from proberoute.server.errors import HttpError
from proberoute.server.scorer import NoPredictionError, Scorer


@dataclass(frozen=True, slots=True)
class Plan:
    decision: Decision
    backends: list[Backend]  # the chosen one, then its fallbacks


class Planner:
    def __init__(
        self, config: RouterConfig, router: Router, scorer: Scorer, conversations: Conversations
    ) -> None:
        self._router, self._scorer, self._conversations = router, scorer, conversations
        self._falls_to_weaker = config.faults.fall_back_to_weaker
        self.backends = {each.name: Backend(each, config.faults, router) for each in config.backends}
        self.reference = self.backends[router.names[router.reference]]
        self.passthrough = self.backends[config.passthrough] if config.passthrough else None

    async def plan(self, call: Call) -> Plan:
        if fixed := self.by_model(call.model) or self.by_state(call):
            refusal = fixed.backends[0].refusal(call)
            # A passed-through model has a window and features of its own.
            if refusal and (fixed.decision.reason != "passthrough" or refusal.code == "unsupported_api"):
                raise refusal
            return fixed

        backends = list(self.backends.values())
        eligible = [each for each in backends if self._understands(each, call) and each.has_room(call)]
        caller = self._tool_caller(call)
        eligible = eligible or [self._last_resort(call, caller)]
        if caller in eligible:
            decision = Decision(caller.name, "tool_loop")
        elif len(eligible) == 1 < len(backends):
            reason = "unsupported" if all(backend.has_room(call) for backend in backends) else "too_long"
            decision = Decision(eligible[0].name, reason)
        else:
            decision = await self._decide(call, eligible)
        chosen = self.backends[decision.backend]
        others = sorted(
            (other for other in eligible if other is not chosen), key=lambda other: other.accuracy
        )
        stronger = [other for other in others if other.accuracy >= chosen.accuracy]
        weaker = [other for other in reversed(others) if self._falls_to_weaker and other not in stronger]
        return Plan(decision, [chosen, *stronger, *weaker])

    def by_model(self, model: str) -> Plan | None:
        """The backend that a model name fixes; None if the name asks for routing."""
        if model in self.backends:
            return only(self.backends[model], "pinned")
        if model in (AUTO, self.reference.config.model):
            return None
        if self.passthrough:
            return only(self.passthrough, "passthrough")
        names = ", ".join([AUTO, *self.backends])
        message = f"the model {model[:100]!r} is not served here; use one of {names}, or set `passthrough`"
        raise HttpError(404, "model_not_found", message, "model")

    def by_state(self, call: Call) -> Plan | None:
        if previous := call.body.get("previous_response_id"):
            if origin := self._conversations.origin(call.client, State("stored", str(previous))):
                return only(self.backends[origin], "backend_state")
            message = (
                f"this gateway does not know which backend made {str(previous)[:100]!r}; "
                "send the whole history, or name that backend as the model"
            )
            raise HttpError(400, "previous_response_not_found", message, "previous_response_id")
        has_state = False
        for state in bound_state(call):
            has_state = True
            if origin := self._conversations.origin(call.client, state):
                return only(self.backends[origin], "backend_state")
        if not has_state:
            return None
        # State that the gateway never saw made comes from where the user's traffic went before.
        return only(self._tool_caller(call) or self.safest(call), "backend_state")

    def safest(self, call: Call, among: list[Backend] | None = None) -> Backend:
        return max(
            among or self.backends.values(),
            key=lambda backend: (call.api.name in backend.apis, backend.is_reference, backend.accuracy),
        )

    def _understands(self, backend: Backend, call: Call) -> bool:
        is_at_home = backend.config.base_url == self.reference.config.base_url
        return backend.understands(call) and (is_at_home or not call.needs_provider)

    def _tool_caller(self, call: Call) -> Backend | None:
        # An unknown call is scored by the person's turn again, which repeats the decision that led to it.
        state = answered_call(call)
        origin = state and self._conversations.origin(call.client, state, call.text)
        return self.backends[origin] if origin else None

    def _last_resort(self, call: Call, caller: Backend | None) -> Backend:
        """No backend is sure to take the request, so the likeliest one gets to judge it."""
        allowed = [backend for backend in self.backends.values() if not backend.refusal(call)]
        best = max(
            allowed or self.backends.values(),
            key=lambda backend: (
                call.api.name in backend.apis,
                self._understands(backend, call),
                backend.window,
                backend is caller,
                backend.is_reference,
                backend.accuracy,
            ),
        )
        if refusal := best.refusal(call):
            raise refusal
        return best

    async def _decide(self, call: Call, eligible: list[Backend]) -> Decision:
        if not call.text:
            return Decision(self.safest(call, eligible).name, "no_text")
        try:
            prediction = await self._scorer.score(call.text)
        except NoPredictionError as failure:
            return Decision(self.safest(call, eligible).name, failure.reason)
        warm = {prompt.backend: prompt.tokens for prompt in reversed(self._conversations.warm_prompts(call))}
        return self._router.explain(
            prediction,
            call.input_tokens,
            eligible=[backend in eligible for backend in self.backends.values()],
            cached_tokens=[min(warm.get(name, 0), call.input_tokens) for name in self.backends],
            max_output_tokens=call.max_output_tokens,
        )


def only(backend: Backend, reason: str) -> Plan:
    return Plan(Decision(backend.name, reason), [backend])
