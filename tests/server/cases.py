"""For tests that try many cases on one gateway."""

from contextlib import contextmanager
from itertools import product

from tests.server import replies
from tests.server.mock_backend import answer, stream
from tests.server.rig import CHAT

RESPONSES, MESSAGES = "/responses", "/messages"
EVERY_WAY = list(product(replies.PATHS, (False, True)))  # each API, plain and streamed
NEVER_SKIP = {"faults": {"skip_after_failures": 10_000}}  # or an open breaker would pass the later cases
WITH_USAGE = {CHAT: {"stream_options": {"include_usage": True}}, RESPONSES: {}, MESSAGES: {}}


class Cases:
    """Runs every case, then fails with the names of all that failed."""

    def __enter__(self):
        self._count, self._failed = 0, []
        return self

    @contextmanager
    def __call__(self, *name):
        self._count += 1
        try:
            yield
        except AssertionError as error:
            self._failed.append(f"{name}: {str(error).splitlines()[0][:160]}")

    def __exit__(self, error_type, *_):
        if error_type is None and (self._failed or not self._count):
            raise AssertionError("\n".join([f"{len(self._failed)} of {self._count} failed", *self._failed]))


def key(name):
    return {"x-api-key": name}


def served_by(reply):
    return reply.status_code, reply.headers.get("x-proberoute-backend")


def says(path, streamed, text="Hello", **fields):
    """A good answer. `usage` is in the API's own shape."""
    if not streamed:
        return answer(replies.PLAIN[path](text, **fields))
    if path == CHAT:
        return stream(*replies.chat_events(text)[:3], replies.usage_chunk(**fields), replies.DONE)
    return stream(*replies.STREAMED[path](text, **fields))


def usage(path, input_tokens, output_tokens):
    names = ("prompt_tokens", "completion_tokens") if path == CHAT else ("input_tokens", "output_tokens")
    return dict(zip(names, (input_tokens, output_tokens), strict=True))


def chat_reply(finish="stop", **message):
    """A whole reply, and the same reply as events. So are the next two."""
    whole = replies.completion(message.get("content"), **message)
    whole["choices"][0]["finish_reason"] = finish
    if "tool_calls" in message:
        message["tool_calls"] = [{"index": at, **call} for at, call in enumerate(message["tool_calls"])]
    events = [replies.chunk(role="assistant"), replies.chunk(**message), replies.chunk(finish)]
    return whole, [*events, replies.usage_chunk(), replies.DONE]


def responses_reply(*items, status="completed", **fields):
    whole = replies.response() | {"output": list(items), "status": status, **fields}
    opening = whole | {"output": [], "status": "in_progress", "usage": None, "error": None}
    events = [replies.named("response.created", response=opening | {"incomplete_details": None})]
    for at, item in enumerate(items):
        blank = {name: type(item[name])() for name in ("content", "summary", "arguments") if name in item}
        events.append(replies.named("response.output_item.added", output_index=at, item=item | blank))
        deltas = [("reasoning_summary_text", part["text"]) for part in item.get("summary", ())]
        deltas += [(part["type"], part.get("text", part.get("refusal"))) for part in item.get("content", ())]
        deltas += [("function_call_arguments", item.get("arguments"))]
        events += [
            replies.named(f"response.{kind}.delta", output_index=at, item_id=item.get("id"), delta=text)
            for kind, text in deltas
            if text
        ]
        events.append(replies.named("response.output_item.done", output_index=at, item=item))
    return whole, [*events, replies.named(f"response.{status}", response=whole)]


def messages_reply(*blocks, stop="end_turn", **fields):
    whole = replies.message() | {"content": list(blocks), "stop_reason": stop, **fields}
    events = [replies.named("message_start", message=whole | {"content": [], "stop_reason": None})]
    for at, block in enumerate(blocks):
        texts = {name: block[name] for name in ("text", "thinking", "signature") if block.get(name)}
        deltas = [{"type": f"{name}_delta", name: text} for name, text in texts.items()]
        if block["type"] == "tool_use":
            deltas = [{"type": "input_json_delta", "partial_json": "{}"}]
        opening = block | dict.fromkeys(texts, "")
        events.append(replies.named("content_block_start", index=at, content_block=opening))
        events += [replies.named("content_block_delta", index=at, delta=delta) for delta in deltas]
        events.append(replies.named("content_block_stop", index=at))
    ending = replies.named("message_delta", delta={"stop_reason": stop}, usage={"output_tokens": 20})
    return whole, [*events, ending, replies.named("message_stop")]


def output_text(text, item_id="msg_1"):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": item_id, "role": "assistant", "content": content}


def text_block(text):
    return {"type": "text", "text": text}


def sending(reply, streamed):
    whole, events = reply
    return stream(*events) if streamed else answer(whole)
