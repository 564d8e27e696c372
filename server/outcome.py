"""What became of one request, and what the reference backend would have charged for it."""

from dataclasses import dataclass, field, replace

from proberoute.backends.usage import Usage
from proberoute.router.decision import Decision
from proberoute.router.prices import Price
from proberoute.server.backend import Backend
from proberoute.server.call import Call
from proberoute.server.conversations import WarmPrompt

CLIENT_LEFT = 499  # nginx's status for it


@dataclass(frozen=True, slots=True)
class Attempt:
    backend: str
    result: str  # "ok", "abandoned", or the kind of fault
    usage: Usage
    cost_usd: float | None  # None: the price is unknown

    @classmethod
    def priced(cls, backend: str, result: str, usage: Usage, price: Price | None) -> "Attempt":
        return cls(backend, result, usage, usage.cost_usd(price) if price else None)


@dataclass(slots=True)
class Outcome:
    request_id: str
    client: str
    endpoint: str
    decision: Decision
    decide_s: float
    status: int = CLIENT_LEFT  # what the client got; for a stream that failed, what it would have got
    passed_over: list[str] = field(default_factory=list)  # backends that failed or were skipped
    attempts: list[Attempt] = field(default_factory=list)
    reference_cost_usd: float = 0
    first_token_s: float | None = None  # for a stream that got so far
    total_s: float = 0

    @property
    def backend(self) -> str:
        return self.attempts[-1].backend if self.attempts else self.decision.backend

    @property
    def reason(self) -> str:
        return "fallback" if self.passed_over else self.decision.reason

    @property
    def cost_usd(self) -> float:
        return sum(attempt.cost_usd or 0 for attempt in self.attempts)


def reference_cost_usd(
    call: Call, outcome: Outcome, used: Backend, reference: Backend, warm: list[WarmPrompt]
) -> float:
    """An estimate: the same prompt, the reference's own length of answer, an unbroken prompt cache."""
    last = outcome.attempts[-1]
    usage = last.usage
    if outcome.decision.reason == "passthrough":
        return last.cost_usd or 0  # it would have gone the same way without the gateway

    if used is not reference and last.result not in ("ok", "abandoned"):
        return 0  # a failure saves nothing
    if used is not reference and last.result == "ok":
        length = _reference_length(call, outcome.decision, usage, used, reference)
        usage = replace(
            usage, output_tokens=round(min(length, call.max_output_tokens or length) * call.answers)
        )
    if warm and not (used is reference and warm[0].backend == reference.name):
        cached = max(usage.cached_tokens, min(warm[0].tokens, usage.input_tokens))
        written = min(usage.cache_write_tokens, usage.input_tokens - cached)
        written_1h = min(usage.cache_write_1h_tokens, written)
        usage = replace(
            usage, cached_tokens=cached, cache_write_tokens=written, cache_write_1h_tokens=written_1h
        )
    return usage.cost_usd(reference.price)


def _reference_length(
    call: Call, decision: Decision, usage: Usage, used: Backend, reference: Backend
) -> float:
    scaled = (
        usage.output_tokens / call.answers * reference.mean_output_tokens / max(used.mean_output_tokens, 1)
    )
    predicted = next(
        (each.output_tokens for each in decision.candidates if each.name == reference.name), scaled
    )
    # The starter probe never saw this model. Its guess must not turn a one-word answer into a large saving.
    return predicted if reference.has_own_head else min(predicted, scaled)
