"""One request for a generation, and what it asks of a backend."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlencode

from proberoute.backends.apis.api import Api, output_limit
from proberoute.backends.client import Deployment, Json, encode_json
from proberoute.backends.errors import HttpError
from proberoute.backends.memory import LARGE_BYTES, MemoryShare
from proberoute.backends.state import UNSIGNED, State, state_in, state_in_params
from proberoute.backends.translate.responses import is_cached_search
from proberoute.backends.translate.translation import Translation
from proberoute.probes.conversation import (
    estimate_tokens,
    fewest_tokens,
    instructions_of,
    message_text,
    most_tokens,
    person_text,
    scoring_text,
)
from proberoute.router.config import AUTO
from proberoute.router.known import MEDIA, Feature

_MEDIA: dict[str, Feature] = {
    **dict.fromkeys(("image_url", "input_image", "image", "video_url", "computer_screenshot"), "images"),
    **dict.fromkeys(("input_audio", "audio_url"), "audio"),
    **dict.fromkeys(("file", "input_file", "document"), "files"),
}
_FEATURE_PARAMS: dict[str, Feature] = {
    **dict.fromkeys(("tools", "functions"), "tools"),
    **dict.fromkeys(("logprobs", "top_logprobs"), "logprobs"),
    **dict.fromkeys(("stop", "stop_sequences"), "stop"),
    "audio": "audio",
}
# The kinds of tool that the client runs. Any other is the provider's, and another host may ignore it.
_CLIENTS_TOOLS = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer(_use_preview)?"
    r"|(bash|text_editor|memory|computer)_\d{8}"
)
# Fields that make a provider keep something, or do more than answer.
_SIDE_EFFECTS = ("background", "container", "thread", "plugins", "search_parameters", "enable_search")
# Only what is named here is sent on, since a client's key can travel under any name.
_HEADERS_SENT_ON = re.compile(
    r"accept|user-agent|anthropic-(version|beta)|openai-beta|idempotency-key|trace(parent|state)"
    r"|x-(client-)?request-id|http-referer|x-title|x-app"
    # Hosts use these to keep a conversation where its cache is.
    r"|.*((session|conv|conversation|thread)[-_]id|affinity|cache[-_](key|isolation-key)|turn-state)"
)
_QUERY_SENT_ON = frozenset(
    {"api-version", "beta", "stream", "starting_after", "include", "include[]", "after", "limit", "order"}
)
_SMALLEST_WINDOW = 500  # tokens. A smaller count is a placeholder, since no model would cut a prompt there
_SAMPLED_CHARS = 100_000


class ModelRequest:
    def __init__(
        self,
        api: Api,
        body: Json,
        client: str = "",
        size_bytes: int = 0,
        headers: Mapping[str, str] = {},
        query: str = "",
        memory: MemoryShare | None = None,
    ) -> None:
        """`client` is the digest of the client's key. `headers` and `query` are sent on as they are."""
        self.api, self.body, self.client, self.size_bytes = api, body, client, size_bytes
        self.headers, self.query, self.memory = headers, query, memory or MemoryShare()
        self.model = requested_model(body)
        self.history = api.history(body)
        self.streams = body.get("stream") is True
        self.tools = body.get("tools") or body.get("functions")
        self._prompt = self.history
        if self.tools:
            self._prompt = [*self.history, {"content": encode_json(self.tools).decode()}]
        self.input_tokens = estimate_tokens(self._prompt)
        self.max_output_tokens = output_limit(body)
        answers = body.get("n")
        self.answers = int(min(answers, 10**6)) if isinstance(answers, (int, float)) and answers > 1 else 1
        self.needs = frozenset(self._features())
        self.needs_provider = _needs_provider(body)
        self.states = list(dict.fromkeys(self._states()))  # newest first
        self.answered_call = self._answered_call()

        self.loss_limit: float | None = None  # None: it did not ask for one of its own
        self.keeps_text = False  # whether the text of a streamed answer is wanted afterwards
        self.translations: dict[str, Translation | str] = {}  # by backend; or what would be lost there
        # Filled in by `Conversations.recall`:
        self.makers: dict[State, Deployment | None] = {}  # None: its maker is gone, or was not looked up
        self.home: Deployment | None = None  # where the conversation was last answered
        self.is_bound = False  # it names something that only the account at `home` has
        if size_bytes > LARGE_BYTES:  # while this is still in its thread
            _ = self.text, self.instructions, self.prefix_keys, self.most_tokens, self.fewest_tokens

    @property
    def is_repeatable(self) -> bool:
        """Whether sending it again changes nothing anywhere, and all that it asks and gets is text."""
        return not (
            self.needs_provider
            or self.needs & MEDIA
            or self.answers > 1
            or any(map(self.body.get, _SIDE_EFFECTS))
            or any(state.kind == "stored" for state in self.states)
        )

    @property
    def stores_its_reply(self) -> bool:
        """Whether the next turn may name this one, in place of sending the history again."""
        is_stored = self.api.name == "responses" and self.body.get("store") is not False
        return is_stored or bool(self.body.get("thread"))

    @property
    def answer_format(self) -> object:
        """The type of format that it asks for, such as "json_schema", if any."""
        for name in ("response_format", "output_format", "text", "output_config"):
            shape = holder.get("format", holder) if isinstance(holder := self.body.get(name), dict) else None
            if isinstance(shape, dict) and shape.get("type"):
                return shape["type"]
        return None

    @property
    def requires_a_call(self) -> bool:
        choice = self.body.get("tool_choice")
        kind = choice.get("mode", choice.get("type")) if isinstance(choice, dict) else choice
        return bool(self.tools) and kind in ("required", "any", "tool", "function", "custom")

    @cached_property
    def instructions(self) -> str:
        return instructions_of(self.history, self.tools)

    @cached_property
    def text(self) -> str:
        """What the probe scores."""
        return scoring_text(self.history)

    @cached_property
    def prefix_keys(self) -> list[int]:
        """A hash of each beginning of the history: an earlier request was one of them."""
        keys = [hash(self.client)]
        for turn in self.history:
            keys.append(hash((keys[-1], message_text(turn))))
        return keys[1:] or keys

    @cached_property
    def most_tokens(self) -> int:
        return most_tokens(self._prompt)

    @cached_property
    def fewest_tokens(self) -> int:
        return fewest_tokens(self._prompt)

    def surely_fits(self, tokens: float) -> bool:
        # No token is shorter than a byte, so most requests need no closer look.
        if self.input_tokens * 4 <= tokens:
            return True
        return self.input_tokens * 4 / 3 <= tokens and self.most_tokens <= tokens

    def surely_exceeds(self, tokens: float) -> bool:
        return self.input_tokens > tokens and self.fewest_tokens > tokens

    def was_cut(self, billed_input_tokens: int) -> bool:
        """Whether a backend read only part of the prompt, as some do when it is over their window."""
        if not _SMALLEST_WINDOW <= billed_input_tokens < self.input_tokens * 2 / 3:
            return False
        if self.body.get("truncation") == "auto" or self.body.get("context_management"):
            return False
        # No tokenizer takes fewer. Reasoning, images and tools are left out, as hosts count them apart.
        text = " ".join(map(message_text, self.history))
        words = (sample := text[:_SAMPLED_CHARS]).split()
        fewest = max(0.8 * len(words), sum(map(len, words)) / 9) * len(text) / max(len(sample), 1)
        return billed_input_tokens < fewest

    def _features(self) -> Iterator[Feature]:
        body = self.body
        yield from (feature for name, feature in _FEATURE_PARAMS.items() if body.get(name))
        if self.answers > 1:
            yield "n"
        if self.answer_format == "json_schema":
            yield "json_schema"
        for part in parts_of(self.history):
            kind = part.get("type")
            if isinstance(kind, str) and kind in _MEDIA:
                yield _MEDIA[kind]
            elif part.get("tool_calls") or kind in ("tool_use", "function_call", "additional_tools"):
                yield "tools"

    def _states(self) -> Iterator[State]:
        yield from state_in_params(self.body)
        for turn in reversed(self.history):
            if len(turn) == 2 and isinstance(turn.get("content"), str):
                continue
            # A tool's result may have fields of any name, so only a model's own turn holds reasoning.
            kinds = ("stored", "item") if turn.get("role") == "user" else ("stored", "item", "sealed")
            yield from (state for state in reversed(state_in(turn)) if state.kind in kinds)
            if any(part.get("type") == "thinking" and not part.get("signature") for part in parts_of(turn)):
                yield UNSIGNED

    def _answered_call(self) -> State | None:
        """The tool call whose result ends the history, if no person has spoken since."""
        for turn in reversed(self.history):
            if person_text(turn):  # in Messages, a person who interrupts speaks in the turn of the results
                break
            for part in parts_of(turn):
                call_id = part.get("tool_call_id") or part.get("tool_use_id") or part.get("call_id")
                if isinstance(call_id, str) and turn.get("role") != "assistant":
                    return State("call", call_id)
        return None


def requested_model(body: Json) -> str:
    model = body.get("model")
    if not isinstance(model, (str, type(None))):
        raise HttpError(400, "invalid_request", f'`model` must be text, such as "{AUTO}"', "model")
    return AUTO if model is None else model


def headers_to_send_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in headers.items() if _HEADERS_SENT_ON.fullmatch(name) and value.isascii()
    }


def query_to_send_on(query: str) -> str:
    return query and urlencode([pair for pair in parse_qsl(query) if pair[0] in _QUERY_SENT_ON])


def parts_of(node: Any) -> Iterator[Json]:
    """Every turn and every part, also those inside a tool's result."""
    for item in node if isinstance(node, list) else [node]:
        if isinstance(item, dict):
            yield item
            if not isinstance(inner := item.get("content") or item.get("output") or "", str):
                yield from parts_of(inner)


def _needs_provider(body: Json) -> bool:
    if body.get("web_search_options") is not None or body.get("mcp_servers") or body.get("prompt"):
        return True  # `prompt` names a template stored there
    tools = body.get("tools")
    return isinstance(tools, list) and any(isinstance(tool, dict) and _provider_runs(tool) for tool in tools)


def _provider_runs(tool: Json) -> bool:
    kind, environment = str(tool.get("type") or "function"), tool.get("environment")
    is_local = isinstance(environment, dict) and environment.get("type") == "local"
    if tool.get("execution") == "client" or is_local or _CLIENTS_TOOLS.fullmatch(kind):
        return False
    return not is_cached_search(tool)
