"""State that belongs to the backend that made it. One search finds it in replies and in later requests."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from proberoute.backends.client import Json

# Only where the APIs themselves put state, never a tool's arguments or results.
_CONTAINERS = frozenset(
    {"choices", "message", "tool_calls", "reasoning_details", "thinking_blocks", "extra_content", "google"}
    | {"response", "output", "item", "content", "content_block", "file", "source", "audio", "delta"}
    | {"container", "conversation", "thread"}
)
_DEEPEST = 20  # Gemini's signatures, the deepest, are 8 levels down
_SEALED_FIELDS = ("encrypted_content", "signature", "thought_signature")
_SEALED_TYPES = ("redacted_thinking", "reasoning.encrypted")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning.text", "reasoning.summary", *_SEALED_TYPES)
_STORED_OBJECTS = ("conversation", "container", "thread", "audio")  # given as an id, or as {"id": ...}
_STORED_FIELDS = frozenset(
    {"previous_response_id", "previous_message_id", "file_id", "container_id", "conversation", "container"}
)
# A request's fields whose contents are the client's own, and may have any names in them.
_FREE_FORM = frozenset(
    {"messages", "input", "system", "metadata", "parameters", "input_schema", "schema", "json_schema"}
)


class State(NamedTuple):
    # call: a tool call's id. sealed: signed or encrypted reasoning, which another backend can do without.
    # stored: the id of something that only its provider has. item: any other id, such as that of a
    # message which is also given in full.
    kind: Literal["call", "sealed", "stored", "item"]
    value: str


def state_in(node: Any) -> list[State]:
    """The state in a reply, a stream event or a turn of the history, in order."""
    return _strings(_search(node, None, _DEEPEST))


def state_in_params(body: Json) -> list[State]:
    """The ids that a request names outside its history. One in a field that we do not know still counts."""
    return _strings(_search_params(body, "", _DEEPEST))


def without_foreign_state(history: list[Json], is_foreign: Callable[[State], bool]) -> list[Json]:
    """The history without the reasoning, and the items' ids, that another backend made."""

    def is_unreadable(node: Any) -> bool:
        if not isinstance(node, dict) or node.get("type") not in _REASONING_TYPES:
            return False
        is_unsigned = node["type"] == "thinking" and not node.get("signature")
        return any(map(is_foreign, [UNSIGNED] if is_unsigned else state_in(node)))

    def cleaned(node: Any) -> Any:
        if isinstance(node, list):
            return [cleaned(each) for each in node if not is_unreadable(each)]
        if not isinstance(node, dict):
            return node
        return {
            key: cleaned(value) if key in _CONTAINERS else value
            for key, value in node.items()
            if not (key in _SEALED_FIELDS and isinstance(value, str) and is_foreign(State("sealed", value)))
        }

    turns = []
    for turn in history:
        if turn.get("role") == "user":
            turns.append(turn)
        elif not is_unreadable(turn):
            kept = cleaned(turn)
            if isinstance(kept.get("id"), str) and is_foreign(State("item", kept["id"])):
                del kept["id"]
            if kept.get("content") != [] or not turn["content"]:  # a turn that was all reasoning goes whole
                turns.append(kept)
    return turns


UNSIGNED = State("sealed", "")  # thinking from a host that imitates Anthropic, which Anthropic refuses


def _strings(found: Iterator[tuple[Any, Any]]) -> list[State]:
    return [State(kind, value) for kind, value in found if value and isinstance(value, str)]


def _search(node: Any, parent: str | None, depth: int) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, list) and depth:
        for item in node:
            yield from _search(item, parent, depth - 1)
    if not isinstance(node, dict) or not depth:
        return
    kind = node.get("type")
    if "call_id" in node:
        yield "call", node["call_id"]
    if "id" in node:
        if parent == "tool_calls" or kind == "tool_use":
            yield "call", node["id"]
        elif (
            parent in _STORED_OBJECTS
            or kind == "item_reference"
            or not any(map(node.get, node.keys() - {"id"}))
        ):
            yield "stored", node["id"]
        elif not str(node.get("object")).startswith("chat.completion"):  # no later request can name one
            yield "item", node["id"]
    for key, value in node.items():
        if key in _SEALED_FIELDS or (key == "data" and kind in _SEALED_TYPES):
            yield "sealed", value
        elif isinstance(value, str):
            if key in _STORED_FIELDS:
                yield "stored", value
        elif key in _CONTAINERS:
            yield from _search(value, key, depth - 1)


def _search_params(node: Json, parent: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if key in _FREE_FORM:
            continue
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and depth:
                yield from _search_params(each, key, depth - 1)
            elif key.removesuffix("s") in _STORED_FIELDS or (key == "id" and parent in _STORED_OBJECTS):
                yield "stored", each
            elif key == "id" or key.endswith(("_id", "_ids")):
                yield "item", each
