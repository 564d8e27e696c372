"""What real backends send, in each API's shape."""

import json

CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
OTHER_USAGE = {"input_tokens": 100, "output_tokens": 20}
DONE = b"data: [DONE]\n\n"


def data(event):
    return b"data: " + json.dumps(event, ensure_ascii=False).encode() + b"\n\n"


def named(kind, **fields):
    return f"event: {kind}\n".encode() + data({"type": kind, **fields})


def chunk(finish_reason=None, index=0, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return data(
        {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    )


def usage_chunk(usage=CHAT_USAGE):
    return data({"id": "c1", "object": "chat.completion.chunk", "choices": [], "usage": usage})


def completion(text="Hello", usage=CHAT_USAGE, **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text, **message},
        "finish_reason": "stop",
    }
    return {"id": "c1", "object": "chat.completion", "model": "m", "choices": [choice], "usage": usage}


def tool_call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "look_up", "arguments": "{}"}}


def chat_events(text="Hello"):
    return [chunk(role="assistant", content=""), chunk(content=text), chunk("stop"), usage_chunk(), DONE]


def response(text="Hello", usage=OTHER_USAGE, response_id="resp_1", before=()):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [*before, {"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
    return {"id": response_id, "object": "response", "error": None, "output": output, "usage": usage}


def response_events(text="Hello", **fields):
    whole = response(text, **fields)
    return [
        named("response.created", response=whole | {"output": [], "usage": None}),
        named("response.output_text.delta", delta=text),
        named("response.completed", response=whole),
    ]


def message(text="Hello", usage=OTHER_USAGE, before=()):
    content = [*before, {"type": "text", "text": text}]
    return {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "usage": usage}


def message_events(text="Hello", usage=OTHER_USAGE):
    return [
        named("message_start", message=message(usage=usage | {"output_tokens": 1}) | {"content": []}),
        named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        named("content_block_delta", index=0, delta={"type": "text_delta", "text": text}),
        named("content_block_stop", index=0),
        named(
            "message_delta",
            delta={"stop_reason": "end_turn"},
            usage={"input_tokens": None, "output_tokens": usage["output_tokens"]},
        ),
        named("message_stop"),
    ]


PLAIN = {"/chat/completions": completion, "/responses": response, "/messages": message}
STREAMED = {"/chat/completions": chat_events, "/responses": response_events, "/messages": message_events}
ERROR_EVENTS = {
    "/chat/completions": data({"error": {"message": "Slow down", "code": "rate_limit_exceeded"}}),
    "/responses": named("error", code="rate_limit_exceeded", message="Slow down"),
    "/messages": named("error", error={"type": "rate_limit_error", "message": "Slow down"}),
}
PATHS = list(PLAIN)
