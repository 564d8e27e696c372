"""Whose prompt cache is likely to hold the start of a conversation. Only hashes are kept, by client key."""

from dataclasses import dataclass
from itertools import islice

from cachetools import TTLCache

from proberoute.backends.backend import SMALLEST_CACHED_PROMPT, Backend
from proberoute.backends.request import ModelRequest, parts_of
from proberoute.backends.usage import Usage
from proberoute.probes.conversation import estimate_tokens

WARM_ENTRIES, WARM_AGE_S = 10_000, 300  # providers cache a prompt for about five minutes
ANY_BACKEND = ""  # a system prompt that conversations share is warm wherever their traffic goes
_TURNS_SEARCHED = 20


@dataclass(frozen=True, slots=True)
class WarmPrompt:
    backend: str
    tokens: int
    proposed: str  # the backend that routing chose, even if it was overridden


class WarmPrompts:
    def __init__(self) -> None:
        self._warm: TTLCache[int, WarmPrompt] = TTLCache(WARM_ENTRIES, WARM_AGE_S)

    def remember(self, request: ModelRequest, backend: Backend, usage: Usage, proposed: str = "") -> None:
        # Anthropic caches only what the request marks. The others cache any long prompt.
        marked = usage.cached_tokens + usage.cache_write_tokens
        tokens = marked if backend.api_for(request).name == "messages" else usage.input_tokens
        if tokens >= SMALLEST_CACHED_PROMPT:
            self._warm[request.prefix_keys[-1]] = WarmPrompt(backend.name, tokens, proposed or backend.name)
        if usage.input_tokens >= SMALLEST_CACHED_PROMPT and _opens_with_cached_system_prompt(request):
            shared = min(estimate_tokens(request.history[:1]), usage.input_tokens)
            if shared >= SMALLEST_CACHED_PROMPT:
                self._warm[request.prefix_keys[0]] = WarmPrompt(ANY_BACKEND, shared, ANY_BACKEND)

    def of(self, request: ModelRequest) -> list[WarmPrompt]:
        """This conversation's recent requests, newest first."""
        if len(request.history) < 2 or not self._warm:
            return []
        earlier = islice(reversed(request.prefix_keys[:-1]), _TURNS_SEARCHED)
        return [warm for key in earlier if (warm := self._warm.get(key))]


def _opens_with_cached_system_prompt(request: ModelRequest) -> bool:
    if len(request.history) < 2 or request.history[0].get("role") not in ("system", "developer"):
        return False
    return request.api.name != "messages" or any(
        "cache_control" in part for part in parts_of(request.history[0])
    )
