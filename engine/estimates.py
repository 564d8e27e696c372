"""What a request might cost before it is sent, and what a backend that did not answer would have charged."""

from dataclasses import replace

from proberoute.backends.backend import Backend
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Usage
from proberoute.engine.route import Route
from proberoute.engine.trace import CLIENT_LEFT, Trace
from proberoute.engine.warm_prompts import ANY_BACKEND
from proberoute.router.plan import Plan, Step


def most_cost_usd(request: ModelRequest, plan: Plan, route: Route) -> tuple[float, float]:
    """About the most that the whole plan could cost, and the part of that which the client asked for."""
    most_usd = stated_usd = 0.0
    fallbacks = [Step(name) for name in plan.fallbacks]
    dearest = sorted(fallbacks, key=lambda step: _step_costs_usd(request, step, route))[-1:]
    for step in dict.fromkeys([*plan.steps, *dearest]):
        step_most_usd, step_stated_usd = _step_costs_usd(request, step, route)
        most_usd, stated_usd = most_usd + step_most_usd, max(stated_usd, step_stated_usd)
    return most_usd, stated_usd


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
        usage = replace(
            usage, cached_tokens=cached, cache_write_tokens=written, cache_write_1h_tokens=written_1h
        )
    return _priced(usage, reference)


def proposed_cost_usd(request: ModelRequest, trace: Trace, proposed: Plan, route: Route) -> float:
    """An estimate of what routing's own choice would have charged: the same prompt, and an answer as much
    longer or shorter as the probe expects. Its prompt cache holds only the turns meant for it."""
    used, other = route.backends[trace.backend], route.backends[proposed.backend]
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
        usage = replace(usage, cached_tokens=usage.cached_tokens - lost, cache_write_tokens=written)
    return _priced(usage, other)


def _step_costs_usd(request: ModelRequest, step: Step, route: Route) -> tuple[float, float]:
    backend, asked = route.backend(step.backend, request), request.max_output_tokens
    longest = min(filter(None, (asked, step.max_output_tokens)), default=backend.recent.long_answer_tokens)
    # Any request may have one answer. Each further one that it asks for is its own doing.
    stated = longest * (1 - 1 / request.answers)
    most_usd = backend.config.calls * backend.cost_usd(request, longest)
    return most_usd, most_usd if asked else backend.config.calls * backend.cost_usd(request, stated)


def _priced(usage: Usage, backend: Backend) -> float:
    assert backend.price  # only a model that is passed through may have none
    return usage.cost_usd(backend.price)


def _as_sent_to(other: Backend, usage: Usage, used: Backend) -> Usage:
    """A service tier carries over only if the client chose it, not a backend's config."""
    if usage.service_tier and {*used.config.params, *other.config.params} & {"service_tier", "speed"}:
        usage = replace(usage, service_tier="")
    return usage.for_calls(other.config.calls)


def _with_length(usage: Usage, length: float, request: ModelRequest) -> Usage:
    longest = request.max_output_tokens * usage.calls if request.max_output_tokens else length
    return replace(usage, output_tokens=round(min(length, longest) * request.answers))


def _reference_length(request: ModelRequest, plan: Plan, route: Route, used: Backend, tokens: int) -> float:
    reference = route.reference
    scaled = tokens / request.answers * reference.mean_output_tokens / max(used.mean_output_tokens, 1)
    predicted = next((each.output_tokens for each in plan.candidates if each.name == reference.name), scaled)
    # The starter probe never saw this model. Its guess must not turn a one-word answer into a large saving.
    return min(predicted, scaled) if route.router.probe.card.stands_for_any_pair else predicted
