"""What became of one request, and what a backend that did not answer it would have charged."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from proberoute.backends.backend import Backend
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Receipt, Usage
from proberoute.engine.conversations import ANY_BACKEND
from proberoute.engine.route import Route
from proberoute.router.plan import Draft, Plan

CLIENT_LEFT = 499  # nginx's status for it


class DraftCheck(NamedTuple):
    """What came of a plan's drafts."""

    result: str  # "accepted", "rejected" or "unchecked"
    p_right: float | None = None
    seconds: float | None = None  # that reading them took


class Trace(NamedTuple):
    """It is frozen: the budget, the metrics, the log, the store and the labels all just read it."""

    plan: Plan
    backend: str  # the one that answered, or was asked last
    reason: str
    status: int  # what the client got; for a stream that failed, what it would have got
    receipts: tuple[Receipt, ...]
    usage: Usage  # of the answer alone
    reference_cost_usd: float
    failed_over: tuple[str, ...] = ()  # backends that failed, or were skipped
    check: DraftCheck | None = None
    added_wait_s: float | None = None  # by drafts, checks and caps. None: the plan had none
    released_at: float | None = None  # when a stream's first output went to the client, by time.monotonic
    is_finished: bool = False  # the answer gave a reason for its end
    completion_id: Any = None  # as the backend gave it
    text: str | None = None  # of the answer, if the request keeps text
    drafts: Mapping[str, Draft] = {}  # each backend's whole answer, likewise

    @property
    def cost_usd(self) -> float:
        return sum(receipt.cost_usd or 0 for receipt in self.receipts)

    @property
    def is_priced(self) -> bool:
        return all(receipt.cost_usd is not None for receipt in self.receipts)

    @property
    def unseen_usd(self) -> float | None:
        """What more may have been billed. None: all of the usage was seen."""
        guesses = [receipt.unseen_usd for receipt in self.receipts if receipt.usage.estimated]
        return sum(guesses) if guesses else None

    @property
    def saving_usd(self) -> float:
        return self.reference_cost_usd - self.cost_usd

    @property
    def discarded(self) -> list[Receipt]:
        return [receipt for receipt in self.receipts if receipt.is_discarded]

    @property
    def chances(self) -> dict[str, float]:
        """Each backend's predicted success. A draft that was kept has been read, so more is known of it."""
        chances = {each.name: each.p_success for each in self.plan.candidates}
        if self.check and self.check.result == "accepted" and self.check.p_right is not None:
            chances[self.backend] = self.check.p_right
        return chances if self.backend in chances else {}  # a learned probe may not know a fallback


def draft_cost_usd(receipts: Sequence[Receipt]) -> float | None:
    """Of the answers that were thrown away. None: there were none."""
    costs = [receipt.cost_usd or 0 for receipt in receipts if receipt.is_discarded]
    return sum(costs) if costs else None


def reference_cost_usd(
    request: ModelRequest, plan: Plan, route: Route, used: Backend, usage: Usage, status: int
) -> float:
    """An estimate: the same prompt, the reference's own length of answer, an unbroken prompt cache."""
    reference = route.reference
    if used.passes_through:  # it would have gone the same way without the gateway
        return usage.cost_usd(used.price) if used.price else 0
    if used is not reference:
        if status >= 300 and status != CLIENT_LEFT:
            return 0  # a failure saves nothing
        answer_tokens, usage = usage.output_tokens, _as_sent_to(reference, usage, used)
        if status != CLIENT_LEFT:
            usage = _with_length(usage, _reference_length(request, plan, route, used, answer_tokens), request)
    warm = route.conversations.warm.of(request)
    if warm and not (used is reference and warm[0].backend in (reference.name, ANY_BACKEND)):
        cached = max(usage.cached_tokens, min(warm[0].tokens * usage.calls, usage.input_tokens))
        written = min(usage.cache_write_tokens, usage.input_tokens - cached)
        written_1h = min(usage.cache_write_1h_tokens, written)
        usage = usage._replace(
            cached_tokens=cached, cache_write_tokens=written, cache_write_1h_tokens=written_1h
        )
    return _priced(usage, reference)


def proposed_cost_usd(request: ModelRequest, trace: Trace, proposed: Plan, route: Route) -> float:
    """An estimate of what routing's own plan would have charged. No draft was written, so a plan that begins
    with one counts at what such plans usually come to."""
    calls = proposed.usual_end.calls if proposed.usual_end else [(proposed.backend, 1)]
    return sum(share * _cost_at(name, request, trace, proposed, route) for name, share in calls)


def _cost_at(backend: str, request: ModelRequest, trace: Trace, proposed: Plan, route: Route) -> float:
    """The same prompt, and an answer as much longer or shorter as the probe expects. The prompt cache holds
    only the turns meant for that backend."""
    used, other = route.backends[trace.backend], route.backends[backend]
    if other is used or not trace.receipts:
        return trace.cost_usd
    lengths = {each.name: each.output_tokens for each in proposed.candidates}
    own, theirs = (lengths.get(each.name, each.mean_output_tokens) for each in (used, other))
    length = trace.usage.output_tokens / request.answers * theirs / max(own, 1)
    usage = _with_length(_as_sent_to(other, trace.usage, used), length, request)
    if warm := route.conversations.warm.of(request):
        held = max((each.tokens for each in warm if each.proposed in (other.name, ANY_BACKEND)), default=0)
        lost = max(usage.cached_tokens - held * usage.calls, 0)
        written = usage.cache_write_tokens + (lost if other.api_for(request).name == "messages" else 0)
        usage = usage._replace(cached_tokens=usage.cached_tokens - lost, cache_write_tokens=written)
    return _priced(usage, other)


def _priced(usage: Usage, backend: Backend) -> float:
    assert backend.price  # only a model that is passed through may have none
    return usage.cost_usd(backend.price)


def _as_sent_to(other: Backend, usage: Usage, used: Backend) -> Usage:
    """A service tier carries over only if the client chose it, not a backend's config."""
    if usage.service_tier and {*used.config.params, *other.config.params} & {"service_tier", "speed"}:
        usage = usage._replace(service_tier="")
    return usage.for_calls(other.config.calls)


def _with_length(usage: Usage, length: float, request: ModelRequest) -> Usage:
    longest = request.max_output_tokens * usage.calls if request.max_output_tokens else length
    return usage._replace(output_tokens=round(min(length, longest) * request.answers))


def _reference_length(request: ModelRequest, plan: Plan, route: Route, used: Backend, tokens: int) -> float:
    reference = route.reference
    scaled = tokens / request.answers * reference.mean_output_tokens / max(used.mean_output_tokens, 1)
    predicted = next((each.output_tokens for each in plan.candidates if each.name == reference.name), scaled)
    # The starter probe never saw this model. Its guess must not turn a one-word answer into a large saving.
    return min(predicted, scaled) if route.router.probe.card.stands_for_any_pair else predicted
