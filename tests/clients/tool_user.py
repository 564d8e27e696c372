"""A model that thinks, calls two tools at once and then answers, with every event that the real APIs send.

Like a real one, it refuses state that another model made.
"""

import itertools
import json
import re

from tests.server.mock_backend import MockBackend, failure, stream
from tests.server.replies import CHAT_USAGE, DONE, OTHER_USAGE, chunk, named, usage_chunk

CITIES = ("Oslo", "Lima")
_RESPONSE_USAGE = OTHER_USAGE | {
    "total_tokens": 120,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 5},
}


class ToolUser(MockBackend):
    def __init__(self, name):
        super().__init__(name)
        self._numbers = itertools.count()

    def _usual(self, seen):
        if set(re.findall(r"(?:sealed|resp|rs)_([a-z]+)_\d", seen.raw.decode())) - {self.name}:
            return failure(400, "This state was made elsewhere")
        turns = seen.body.get("messages") or seen.body["input"]
        results = re.findall(r"sunny in \w+", json.dumps(turns[-len(CITIES) :]))
        has_results = "sunny in" in json.dumps(turns[-1])
        text = f"{self.name}: {' and '.join(results)}" if has_results else None
        return self.reply(seen.path, text, [] if text else [("weather", {"city": city}) for city in CITIES])

    def reply(self, path, text, calls):
        events = {"/chat/completions": self._chat, "/responses": self._response, "/messages": self._message}
        return stream(*events[path](text, calls))

    def _id(self, kind):
        return f"{kind}_{self.name}_{next(self._numbers)}"

    def _chat(self, text, calls):
        yield chunk(role="assistant", content="")
        yield chunk(reasoning_content=f"{self.name} thinks")
        if text:
            yield from (chunk(content=piece) for piece in _halves(text))
        for index, (name, arguments) in enumerate(calls):
            call = {"id": self._id("call"), "type": "function", "function": {"name": name}}
            yield chunk(tool_calls=[{"index": index, **call}])
            for piece in _halves(json.dumps(arguments)):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
        yield from (chunk("stop" if text else "tool_calls"), usage_chunk(CHAT_USAGE), DONE)

    def _response(self, text, calls):
        sequence = itertools.count()

        def event(kind, **fields):
            return named(f"response.{kind}", sequence_number=next(sequence), **fields)

        whole = {"id": self._id("resp"), "object": "response", "created_at": 1, "model": "m", "output": []}
        whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        yield event("created", response=whole | {"status": "in_progress"})
        items = [
            {
                "type": "reasoning",
                "id": self._id("rs"),
                "summary": [],
                "encrypted_content": self._id("sealed"),
            }
        ]
        if text:
            part = {"type": "output_text", "text": text, "annotations": []}
            message = {"type": "message", "id": self._id("msg"), "role": "assistant", "status": "completed"}
            items.append(message | {"content": [part]})
        for name, arguments in calls:
            call = {
                "type": "function_call",
                "id": self._id("fc"),
                "call_id": self._id("call"),
                "name": name,
            }
            items.append(call | {"arguments": json.dumps(arguments)})
        for index, item in enumerate(items):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {name: type(item[name])() for name in ("arguments", "content") if name in item}
            yield event("output_item.added", output_index=index, item=item | empty)
            if "content" in item:
                at["content_index"] = 0
                yield event("content_part.added", **at, part=part | {"text": ""})
                yield from (event("output_text.delta", **at, delta=piece) for piece in _halves(text))
                yield event("output_text.done", **at, text=text)
            for piece in _halves(item["arguments"]) if "arguments" in item else ():
                yield event("function_call_arguments.delta", **at, delta=piece)
            yield event("output_item.done", output_index=index, item=item)
        yield event(
            "completed", response=whole | {"status": "completed", "output": items, "usage": _RESPONSE_USAGE}
        )

    def _message(self, text, calls):
        start = {"id": self._id("msg"), "type": "message", "role": "assistant", "model": "m", "content": []}
        yield named("message_start", message=start | {"usage": OTHER_USAGE | {"output_tokens": 1}})
        thinking = [
            {"type": "thinking_delta", "thinking": "Hmm"},
            {"type": "signature_delta", "signature": self._id("sealed")},
        ]
        blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thinking)]
        if text:
            blocks.append(
                ({"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in _halves(text)])
            )
        for name, arguments in calls:
            pieces = _halves(json.dumps(arguments))
            call = {"type": "tool_use", "id": self._id("toolu"), "name": name, "input": {}}
            blocks.append((call, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]))
        for index, (block, deltas) in enumerate(blocks):
            yield named("content_block_start", index=index, content_block=block)
            yield from (named("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield named("content_block_stop", index=index)
        ending = {"stop_reason": "end_turn" if text else "tool_use", "stop_sequence": None}
        yield named("message_delta", delta=ending, usage={"output_tokens": OTHER_USAGE["output_tokens"]})
        yield named("message_stop")


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]
