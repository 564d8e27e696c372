import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proberoute.backends import transcript
from proberoute.backends.apis import CHAT, MESSAGES, RESPONSES
from proberoute.backends.transcript import Transcript
from tests.server import replies
from tests.server.replies import chunk, named

EXPECTED = 'Café ☕\n{"name": "look_up", "arguments": {"city": "Oslo"}}'
FUNCTION = {"name": "look_up", "arguments": '{"city":"Oslo"}'}
CALL_ITEM = {"type": "function_call", "call_id": "c", **FUNCTION}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "look_up", "input": {"city": "Oslo"}}
RESPONSE = replies.response("Café ☕", before=[{"type": "reasoning", "content": [{"text": "Hmm"}]}])
RESPONSE["output"].append(CALL_ITEM)
MESSAGE = replies.message("Café ☕", before=[{"type": "thinking", "thinking": "Hmm"}])
MESSAGE["content"].append(TOOL_USE)
PLAIN = {
    CHAT: replies.completion(
        "Café ☕", reasoning_content="Hmm", tool_calls=[{"id": "c", "function": FUNCTION}]
    ),
    RESPONSES: RESPONSE,
    MESSAGES: MESSAGE,
}
STREAMED = {
    CHAT: [
        chunk(reasoning_content="Hmm"),
        chunk(content="Café"),
        chunk(index=1, content="Another answer"),
        chunk(content=" ☕"),
        chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "look_up", "arguments": '{"city"'}}]),
        chunk(tool_calls=[{"index": 0, "function": {"arguments": ':"Oslo"}'}}]),
        replies.usage_chunk(),
        replies.DONE,
    ],
    RESPONSES: [
        named("response.reasoning_text.delta", output_index=0, delta="Hmm"),
        named("response.output_text.delta", output_index=1, delta="Café"),
        named("response.output_text.delta", output_index=1, delta=" ☕"),
        named("response.output_item.done", output_index=1, item=RESPONSE["output"][1]),
        named("response.function_call_arguments.delta", output_index=2, delta=FUNCTION["arguments"]),
        named("response.output_item.done", output_index=2, item=CALL_ITEM),
        named("response.completed", response=RESPONSE),
    ],
    MESSAGES: [
        named("content_block_delta", index=0, delta={"thinking": "Hmm"}),
        named("content_block_delta", index=1, delta={"text": "Café"}),
        named("content_block_delta", index=1, delta={"text": " ☕"}),
        named("content_block_start", index=2, content_block=TOOL_USE | {"input": {}}),
        named("content_block_delta", index=2, delta={"partial_json": FUNCTION["arguments"]}).rstrip(),
    ],
}


def answer_text(api, reply):
    answer = Transcript(api)
    answer.add_reply(reply)
    return answer.text


def streamed_text(api, raw, size):
    answer = Transcript(api)
    for start in range(0, len(raw), size):
        answer.add_chunk(raw[start : start + size])
    return answer.text


@pytest.mark.parametrize("api", PLAIN)
def test_a_stream_and_a_plain_reply_read_alike_without_their_reasoning(api, monkeypatch):
    monkeypatch.setattr(transcript, "_UNREAD_BYTES", 20)
    assert answer_text(api, PLAIN[api]) == EXPECTED
    assert {streamed_text(api, b"".join(STREAMED[api]), size) for size in (1, 7, 10_000)} == {EXPECTED}


def test_an_answer_past_the_limit_is_not_passed_off_as_whole(monkeypatch):
    monkeypatch.setattr(transcript, "MAX_CHARACTERS", 5)
    assert streamed_text(CHAT, b"".join(STREAMED[CHAT]), 100) is None


CALLS = st.lists(
    st.tuples(st.sampled_from(["f", "g"]), st.dictionaries(st.text(), st.integers(), max_size=2))
)


@given(st.text(), CALLS, st.integers(1, 9), st.sampled_from(["", "c", None]), st.booleans())
def test_an_answer_reads_the_same_however_it_is_cut_up(text, calls, size, call_id, calls_first):
    def cut(whole):
        return [whole[at : at + size] for at in range(0, len(whole), size)]

    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    saying, calling = [chunk(content=piece) for piece in cut(text)], []
    for index, function in enumerate(functions):
        pieces = [{"name": function["name"]}, *({"arguments": piece} for piece in cut(function["arguments"]))]
        calling += [chunk(tool_calls=[{"index": index, "function": piece}]) for piece in pieces]
    uses = [{"type": "tool_use", "name": name, "input": arguments} for name, arguments in calls]
    texts = {
        answer_text(
            CHAT, replies.completion(text, tool_calls=[{"id": call_id, "function": f} for f in functions])
        ),
        streamed_text(CHAT, b"".join(calling + saying if calls_first else saying + calling), 7 * size),
        answer_text(RESPONSES, replies.response(text, before=functions)),
        answer_text(MESSAGES, replies.message(text, before=uses)),
    }
    lines = [json.dumps({"name": name, "arguments": each}, ensure_ascii=False) for name, each in calls]
    assert texts == {"\n".join(filter(None, [text, *lines]))}


KEYS = st.sampled_from(["choices", "delta", "content", "output", "index", "text", "name", "input", "type"])
SHAPES = st.recursive(
    st.none() | st.integers() | KEYS,
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, SHAPES, max_size=3))
def test_any_shape_gives_text(reply):
    assert all(isinstance(answer_text(api, reply), str) for api in PLAIN)
