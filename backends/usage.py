"""Tokens, in one convention whatever the API, and what they cost."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from proberoute.router.prices import Price, Tariff

_MOST_TOKENS = 10**9  # a backend may report anything, and the log and the store hold 64 bits
_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "reasoning_tokens",
    "web_searches",
)
_MEDIA = ("audio", "image", "video")
_MEDIA_FIELDS = {f"{medium}_tokens": medium for medium in _MEDIA}
_MOST_STEPS = 1000


class Usage(NamedTuple):
    input_tokens: int = 0  # all of the prompt, whether read from the cache, written to it or neither
    output_tokens: int = 0  # all of the answer, reasoning included
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0  # a part of cache_write_tokens
    reasoning_tokens: int = 0
    web_searches: int = 0
    service_tier: str = ""  # as the reply named it
    estimated: bool = False  # the backend did not report these counts
    calls: int = 1  # the counts are the sum of so many calls with the same prompt
    others: tuple[tuple[str, int], ...] = ()  # by genai-prices' units, such as input_audio_tokens
    # Parts of the counts that are billed as calls of their own, each with its model ("": the backend's).
    steps: "tuple[tuple[str, Usage], ...]" = ()

    @property
    def fresh_tokens(self) -> int:
        return max(self.input_tokens - self.cached_tokens - self.cache_write_tokens, 0)

    def for_calls(self, calls: int) -> "Usage":
        """The same call, made so many times."""
        if calls == self.calls:
            return self
        counts: dict[str, Any] = {name: round(getattr(self, name) * calls / self.calls) for name in _COUNTS}
        others = tuple((unit, round(count * calls / self.calls)) for unit, count in self.others)
        return self._replace(**counts, others=others, steps=(), calls=calls)

    def cost_usd(self, price: Price) -> float:
        if self.steps:
            return self._less_its_steps().cost_usd(price) + sum(
                step.cost_usd(price.of_model(model) if model else price) for model, step in self.steps
            )
        tariff = price.in_force(self.service_tier)
        usd = self.web_searches * (tariff.price.web_search or 0) / 1e3
        if self.input_tokens or self.output_tokens:  # or nothing was served, and a request has no fee
            usd += tariff.multiple * tariff.price.text_usd(
                self.input_tokens,
                self.output_tokens,
                self.cached_tokens,
                self.cache_write_tokens,
                self.cache_write_1h_tokens,
                self.calls,
            )
        if self.others or "output_reasoning_tokens" in tariff.other_units:
            usd += self._surcharge_usd(tariff)
        return usd

    def _less_its_steps(self) -> "Usage":
        steps = summed([step for _, step in self.steps], calls=1)
        rest: dict[str, Any] = {name: max(getattr(self, name) - getattr(steps, name), 0) for name in _COUNTS}
        return self._replace(**rest, steps=())

    def _surcharge_usd(self, tariff: Tariff) -> float:
        counts = dict(self.others, output_reasoning_tokens=self.reasoning_tokens)
        priced = {unit: counts.get(unit, 0) for unit in sorted(tariff.other_units)}
        if not any(priced.values()):
            return 0
        left = {"input": self.input_tokens, "output": self.output_tokens}
        for unit, count in priced.items():
            if unit.endswith("_tokens") and (side := unit.partition("_")[0]) in left:
                priced[unit] = min(count, left[side])
                left[side] -= priced[unit]
        # Where a reply does not say what was cached, text was, as far as there is any.
        beyond_text = self.cached_tokens + self.cache_write_tokens - left["input"]
        for medium in _MEDIA:
            if (unit := f"cache_{medium}_read_tokens") in priced:
                most = min(priced.get(f"input_{medium}_tokens", 0), self.cached_tokens)
                priced[unit] = min(max(priced[unit], beyond_text), most)
                beyond_text -= priced[unit]
        text = {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cache_read_tokens": self.cached_tokens,
            "cache_write_tokens": self.cache_write_tokens,
        }
        return tariff.surcharge_usd(text, priced, self.input_tokens // self.calls)


class Receipt(NamedTuple):
    """What one call came to."""

    backend: str
    result: str  # "ok", "abandoned", "escalated", "capped", or the kind of fault
    usage: Usage
    cost_usd: float | None  # None: the price is unknown
    unseen_usd: float = 0  # what more the backend may have billed, where its usage never came
    seconds: float = 0

    @property
    def is_discarded(self) -> bool:
        """The plan paid for this answer, and threw it away."""
        return self.result in ("escalated", "capped")


def summed(usages: Sequence[Usage], calls: int) -> Usage:
    counts: dict[str, Any] = {name: sum(getattr(usage, name) for usage in usages) for name in _COUNTS}
    others = sum((Counter(dict(usage.others)) for usage in usages), Counter[str]())
    return Usage(
        **counts,
        service_tier=next((usage.service_tier for usage in usages if usage.service_tier), ""),
        estimated=any(usage.estimated for usage in usages),
        calls=calls,
        others=tuple(others.items()),
        steps=tuple(step for usage in usages for step in usage.steps),
    )


def openai_usage(
    usage: Any, service_tier: str = "", web_searches: int = 0, file_searches: int = 0
) -> Usage | None:
    """Chat Completions, Responses and audio: the totals hold the cached and the reasoning tokens."""
    if not isinstance(usage, dict):
        return None
    prompt, answer = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    input_tokens = _count(usage, f"{prompt}_tokens")
    output_tokens = _count(usage, f"{answer}_tokens")
    if not input_tokens and not output_tokens:  # placeholder zeros, unless it is billed by time
        seconds = _count(usage, "seconds")
        return (
            Usage(others=(("audio_seconds", seconds), ("input_audio_seconds", seconds))) if seconds else None
        )
    details = usage.get(f"{prompt}_tokens_details") or usage.get("input_token_details")
    answer_details = usage.get(f"{answer}_tokens_details")
    # The other names are DeepSeek's, Moonshot's, Perplexity's, and those of gateways in front of Anthropic.
    read = _count(details, "cached_tokens", "cache_read_input_tokens")
    cached = min(read or _count(usage, "prompt_cache_hit_tokens", "cached_tokens"), input_tokens)
    written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
    written = min(written, input_tokens - cached)
    reasoning = _count(answer_details, "reasoning_tokens") or _count(usage, "reasoning_tokens")
    others = _media(details, "input_{}_tokens") + _media(answer_details, "output_{}_tokens")
    if cached and isinstance(details, dict):
        others += _media(details.get("cached_tokens_details"), "cache_{}_read_tokens")
    if file_searches:
        others += (("storage_searches", file_searches),)
    uncounted = _count(usage, "total_tokens") - input_tokens - output_tokens
    if "citation_tokens" in usage or "num_search_queries" in usage:  # Perplexity counts these beside it all
        citations = _count(usage, "citation_tokens")
        output_tokens += citations + _count(usage, "reasoning_tokens")
        others += (("output_citation_tokens", citations),)
        web_searches = _count(usage, "num_search_queries") or web_searches
    # xAI and Gemini leave reasoning out of the output count. Their own total gives that away.
    elif uncounted > 0 and reasoning in (0, uncounted):
        output_tokens, reasoning = output_tokens + uncounted, uncounted
    elif reasoning > output_tokens:
        output_tokens += reasoning
    if tools := usage.get("server_tool_use"):  # OpenRouter's
        web_searches = _count(tools, "web_search_requests") or web_searches
    if isinstance(tools := usage.get("tool_calls_details"), dict):  # Perplexity's
        web_searches = _count(tools.get("search_web"), "invocation") or web_searches
    counts = input_tokens, output_tokens, cached, written, 0, reasoning, web_searches
    return Usage(*counts, service_tier, False, 1, others)


def anthropic_usage(usage: Any) -> Usage | None:
    """Messages. A reply may have taken several steps, some at other models, and its totals leave some out."""
    totals = _anthropic_step(usage)
    if totals is None or not isinstance(listed := usage.get("iterations"), list):
        return totals
    listed = [step for step in listed[:_MOST_STEPS] if isinstance(step, dict)]
    stand_in = next((step.get("model") for step in listed if step.get("type") == "fallback_message"), None)
    inside: list[Usage] = []
    beside: list[Usage] = []
    steps = []
    for step in listed:
        kind, model = step.get("type"), step.get("model")
        is_declined = bool(stand_in) and kind == "message" and model != stand_in
        if (counts := _anthropic_step(step)) is None or (is_declined and not counts.output_tokens):
            continue  # a model that declines before it says anything is seldom billed
        is_advice = kind == "advisor_message"
        named = str(model or "")[:200] if is_advice or stand_in else ""
        steps.append((named, counts if is_advice else counts._replace(service_tier=totals.service_tier)))
        is_inside = kind in ("message", "fallback_message") and not is_declined
        (inside if is_inside else beside).append(counts)
    by_steps = summed(inside, calls=1)
    most: dict[str, Any] = {name: max(getattr(totals, name), getattr(by_steps, name)) for name in _COUNTS}
    return summed([totals._replace(**most), *beside], calls=1)._replace(steps=tuple(steps))


def _anthropic_step(usage: Any) -> Usage | None:
    """`input_tokens` leaves out what was read from the cache or written to it."""
    cached = _count(usage, "cache_read_input_tokens")
    written = _count(usage, "cache_creation_input_tokens")
    input_tokens = _count(usage, "input_tokens") + cached + written
    output_tokens = _count(usage, "output_tokens")
    if not input_tokens and not output_tokens:
        return None
    written_1h = min(_count(usage.get("cache_creation"), "ephemeral_1h_input_tokens"), written)
    reasoning = min(_count(usage.get("output_tokens_details"), "thinking_tokens"), output_tokens)
    searches = _count(usage.get("server_tool_use"), "web_search_requests")
    speed = str(usage.get("speed") or "")  # its `service_tier` is capacity paid for in advance, not a rate
    return Usage(input_tokens, output_tokens, cached, written, written_1h, reasoning, searches, speed)


def _media(details: Any, unit: str) -> tuple[tuple[str, int], ...]:
    found: tuple[tuple[str, int], ...] = ()
    if isinstance(details, dict) and any(details.values()):
        for name, medium in _MEDIA_FIELDS.items():
            if details.get(name):
                found += ((unit.format(medium), _count(details, name)),)
    return found


def _count(counts: Any, name: str, other_name: str = "") -> int:
    value = counts.get(name) or counts.get(other_name) if isinstance(counts, dict) else None
    return int(min(value, _MOST_TOKENS)) if value and isinstance(value, (int, float)) and value > 0 else 0


def as_openai_usage(usage: Usage, prompt: str = "prompt", answer: str = "completion") -> dict[str, Any]:
    """As a reply reports it. Responses calls the two sides "input" and "output"."""
    cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        f"{prompt}_tokens": usage.input_tokens,
        f"{answer}_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        f"{prompt}_tokens_details": cache,
        f"{answer}_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
