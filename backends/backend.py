"""A backend while it is in use: what it can take, where it is served, and what a request may cost there."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

from cachetools import TTLCache

from proberoute.backends.apis import APIS, CHAT
from proberoute.backends.apis.api import Api, output_limit
from proberoute.backends.client import Deployment, account_of
from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest
from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.translation import Translation
from proberoute.backends.usage import Usage
from proberoute.probes.conversation import person_text
from proberoute.router.config import BackendConfig, Faults
from proberoute.router.known import MEDIA, ApiName, known_model
from proberoute.router.prices import Price, list_price

SMALLEST_CACHED_PROMPT = 1024  # tokens
_LARGEST_WINDOW = 2_000_000  # no model accepts more
_LONG_ANSWER_TOKENS = 16_384  # about the most that an answer with no limit takes, until one takes more
_USUAL_ANSWER_TOKENS = 500
_RECENT_ANSWERS = 20
_FAST_TOKENS_A_SECOND = 500.0
_BYTES_AN_AUDIO_TOKEN = 500  # well compressed, and in base64
_CONVERSATIONS, _CONVERSATION_AGE_S = 10_000, 3600


class RecentUsage:
    """What a backend's answers have taken lately. It stands in for usage that is not known."""

    def __init__(self, output_tokens: float) -> None:
        self.output_tokens, self.reasoning_tokens = output_tokens, 0.0
        self.most_input_tokens, self._longest_answers = 0, Counter[str]()  # by client
        self.longest_prompt = 0  # by our own estimate, of those that it answered
        self._answers, self._tokens_a_second = 0, _FAST_TOKENS_A_SECOND

    def add(self, client: str, usage: Usage, answers: int, seconds: float) -> None:
        self._answers += 1
        step = 1 / min(self._answers, _RECENT_ANSWERS)
        self.output_tokens += step * (usage.output_tokens / answers - self.output_tokens)
        self.reasoning_tokens += step * (usage.reasoning_tokens / answers - self.reasoning_tokens)
        self._longest_answers[client] = max(self._longest_answers[client], usage.output_tokens // answers)
        self.most_input_tokens = max(self.most_input_tokens, usage.input_tokens)
        speed = usage.output_tokens / answers / max(seconds, 1)
        self._tokens_a_second = max(self._tokens_a_second, 2 * speed)

    def most_tokens_in(self, seconds: float) -> float:
        """What it could write in that time, and in one more second, to notice that we hung up."""
        return self._tokens_a_second * (seconds + 1) if self._answers else math.inf

    def long_answer_tokens(self, client: str) -> float:
        """Others' long answers count only if they are the rule, or one would throttle every capped key."""
        return max(_LONG_ANSWER_TOKENS, 2 * self._longest_answers[client], 2 * self.output_tokens)


def deployments_of(config: BackendConfig, faults: Faults) -> list[Deployment]:
    return [Deployment(each, faults, is_first=each is config) for each in config.places]


class Backend:
    def __init__(
        self,
        config: BackendConfig,
        faults: Faults | None = None,
        is_reference: bool = False,
        accuracy: float = 0,
        mean_output_tokens: float = _USUAL_ANSWER_TOKENS,
        deployments: list[Deployment] | None = None,
    ) -> None:
        """Its accuracy and length are as a route's probe found them. Routes share its `deployments`."""
        self.config, self.name, self.is_reference = config, config.name, is_reference
        self.accuracy, self.mean_output_tokens = accuracy, mean_output_tokens
        self.deployments = deployments or deployments_of(config, faults or Faults())
        self.recent = RecentUsage(mean_output_tokens / config.calls)
        self.price: Price | None = config.resolved_price()  # None only for a model that is passed through
        self.passes_through = False
        self.apis = config.apis or config.host.apis
        self.window = config.resolved_context_window() or math.inf
        self._own_output_limit = output_limit(config.params)
        self.known = known_model(config.model)
        self._most_output_tokens = self.known.output_limit or math.inf
        self.cuts_prompts_at: int | None = None
        self.gives_stream_usage = (
            config.host.stream_usage if config.stream_usage is None else config.stream_usage
        )
        # The reference is where the user's traffic went before, so it is taken to read their media.
        assumed = self.known.features | (MEDIA if is_reference else frozenset())
        self._refused = {feature for feature, accepted in config.accepts.items() if not accepted}
        self._features = (assumed | set(config.accepts)) - self._refused
        lacking = set() if is_reference else config.host.lacks_in_chat - set(config.accepts)
        self._chat_features = self._features - lacking
        self._last_used: TTLCache[int, int] = TTLCache(_CONVERSATIONS, _CONVERSATION_AGE_S)

    def hosting(self, model: str) -> Self:
        """This backend's host, as it serves another model. Requests go there unchanged."""
        host = copy(self)
        host.passes_through, host.window, host.recent = True, math.inf, copy(self.recent)
        if model != self.config.model:
            host.price = list_price(model[:200], self.config.base_url)
        return host

    def price_in(self, record: Mapping[str, Any]) -> Price | None:
        """The price of a stored request that this backend's host answered."""
        was_passed_through = record["decided_reason"] == "passthrough"
        return self.hosting(record["requested_model"] or "").price if was_passed_through else self.price

    def translation(self, request: ModelRequest) -> Translation | str | None:
        """None if it speaks the client's API. If no translation will do, what would be lost."""
        if request.api.name in self.apis:
            return None
        if self.passes_through:
            return "a model that is passed through"
        if self.name not in request.translations:
            request.translations[self.name] = self._translated(request)
        return request.translations[self.name]

    def api_for(self, request: ModelRequest) -> Api:
        """The API in which it is asked."""
        translation = self.translation(request)
        return APIS[translation.backend_api] if isinstance(translation, Translation) else request.api

    def can_be_asked(self, request: ModelRequest) -> bool:
        return not isinstance(self.translation(request), str)

    def understands(self, request: ModelRequest) -> bool:
        features = self._chat_features if self.api_for(request) is CHAT else self._features
        return self.can_be_asked(request) and request.needs <= features

    def has_room(self, request: ModelRequest) -> bool:
        asked = self._own_output_limit or request.max_output_tokens or 0
        room = self.window - min(asked, self._most_output_tokens)
        if self.is_reference:  # mere doubt must not push a request away from it, to a weaker backend
            return request.input_tokens <= room
        return request.surely_fits(room)

    def refusal(self, request: ModelRequest) -> HttpError | None:
        """Why the config rules this backend out. What is merely assumed of it never refuses a request."""
        if isinstance(lost := self.translation(request), str):
            message = (
                f"backend {self.name!r} does not speak the {request.api.name} API (see its `apis`), "
                f"and this cannot be translated: {lost}"
            )
            return HttpError(400, "unsupported_api", message)
        if self.passes_through:  # that model has a window and features of its own
            return None
        if lacking := request.needs & self._refused:
            message = f"backend {self.name!r} does not accept {' or '.join(sorted(lacking))}"
            return HttpError(400, "unsupported_feature", message)
        window = self.config.context_window
        if window and request.surely_exceeds(window) and request.body.get("truncation") != "auto":
            message = (
                f"the prompt is too long: about {request.input_tokens} tokens, and the maximum context "
                f"length of backend {self.name!r} is {window} tokens"
            )
            return HttpError(400, "context_length_exceeded", message)
        return None

    def could_accept(self, request: ModelRequest) -> bool:
        """False for a prompt that is so long that it is sure to be refused, and so to cost nothing."""
        is_cut_to_fit = request.body.get("truncation") == "auto"
        return is_cut_to_fit or not request.surely_exceeds(min(self.window, _LARGEST_WINDOW))

    def cost_usd(self, request: ModelRequest, output_tokens: float) -> float:
        """One call with answers of this length, at the dearest rates that the request could meet."""
        if self.price is None or not self.could_accept(request):
            return 0
        # A request that names stored state is billed for a history that we cannot see.
        tokens = request.input_tokens + request.is_bound * self.recent.most_input_tokens
        output_tokens = round(output_tokens * request.answers)
        tier = str(request.body.get("service_tier") or request.body.get("speed") or "")
        if "audio" not in request.needs:
            return Usage(tokens, output_tokens, 0, tokens, service_tier=tier).cost_usd(self.price)
        tokens += request.size_bytes // _BYTES_AN_AUDIO_TOKEN
        audio = ("input_audio_tokens", tokens), ("output_audio_tokens", output_tokens)
        return Usage(tokens, output_tokens, service_tier=tier, others=audio).cost_usd(self.price)

    def deployments_for(self, request: ModelRequest) -> list[Deployment]:
        """Those that may take the request, starting where its conversation's state or cache is."""
        deployments, home = self.deployments, request.home
        if home and request.is_bound:
            deployments = [each for each in deployments if each.account == home.account]
        if len(deployments) < 2:
            return deployments
        if home in deployments:
            return sorted(deployments, key=lambda each: each is not home)
        # Every worker hashes a conversation to the same place. A short opening that comes again has no
        # cache to keep, so it moves on, which spreads the load of equal requests.
        key = _opening_hash(request)
        is_new = request.input_tokens < SMALLEST_CACHED_PROMPT and not any(
            turn.get("role") == "assistant" or "call_id" in turn for turn in request.history
        )
        first = (self._last_used[key] + is_new if key in self._last_used else key) % len(deployments)
        self._last_used[key] = first
        return deployments[first:] + deployments[:first]

    def note_answer(
        self, request: ModelRequest, deployment: Deployment, usage: Usage, seconds: float
    ) -> None:
        self.recent.longest_prompt = max(self.recent.longest_prompt, request.input_tokens)
        if not usage.estimated:
            self.recent.add(request.client, usage, request.answers, seconds)
        if len(self.deployments) > 1:
            self._last_used[_opening_hash(request)] = self.deployments.index(deployment)

    async def aclose(self) -> None:
        for deployment in self.deployments:
            await deployment.aclose()

    def _translated(self, request: ModelRequest) -> Translation | str:
        body = {name: value for name, value in request.body.items() if name not in self.config.drop}
        # A maker's newer API alone carries its models' reasoning and caching. Elsewhere Chat is the surest.
        known = self.known
        best = "messages" if known.claude_version else "responses" if known.is_openai_reasoner else "chat"
        lost = ""
        for api in sorted(self.apis, key=lambda api: api != best):
            try:
                return Translation(body, request.api.name, api)
            except UntranslatableError as error:
                lost = lost or str(error)
        return lost


def shares_state(backend: BackendConfig, other: BackendConfig, api: ApiName) -> bool:
    """Whether the other can read whatever this backend stores through that API."""
    own, others = ({account_of(place) for place in each.places} for each in (backend, other))
    return own <= others and all(api in (each.apis or each.host.apis) for each in (backend, other))


def _opening_hash(request: ModelRequest) -> int:
    opening = next(filter(None, map(person_text, request.history)), "")
    return zlib.crc32(f"{request.client}{opening[:2000]}{opening[-2000:]}".encode(errors="replace")) >> 8
