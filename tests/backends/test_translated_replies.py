"""The real SDKs read what is written, so each API's form is judged by its maker's own code."""

import json
import random
from itertools import pairwise, permutations

import anthropic
import openai
import pytest

from proberoute.backends.stream import EventSplitter, event_data
from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.translation import Translation
from proberoute.backends.usage import Usage
from tests.backends.agent_requests import SCHEMA, claude_code, codex
from tests.server.mock_backend import answer, stream
from tests.server.rig import Loop

HELLO = [{"role": "user", "content": "Hello"}]
ASKED = {
    "chat": {"messages": HELLO, "stream_options": {"include_usage": True}},
    "responses": {"input": HELLO},
    "messages": {"messages": HELLO, "tools": [{"name": "run", "input_schema": SCHEMA}]},
}
USAGE = Usage(100, 20, cached_tokens=60, cache_write_tokens=10, reasoning_tokens=5)
WORDS = ["plain ", '"quoted"', "a\n\nb", "数学", "\u2028", "data: [DONE]", "}", "\\"]


def chunk(finish_reason=None, **delta):
    return {
        "id": "c1",
        "model": "m",
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
    }


def call(index, arguments, name=None, call_id=None, **fields):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": call_id, "function": function, **fields}])


def passed_back(events, backend_api, client_api, streams=True, body=None):
    reply = Translation((body or ASKED[client_api]) | {"stream": streams}, client_api, backend_api).reply()
    return b"".join(map(reply.feed, events)) + reply.finish() + reply.last_bytes(USAGE)


def parsed(data):
    if data.startswith(b"{"):
        return [json.loads(data)]
    return [json.loads(each) for each in map(event_data, EventSplitter().feed(data)) if each != b"[DONE]"]


def random_answer(seed):
    """What a model said, and a Chat stream of it, cut anywhere and with its calls' pieces interleaved."""
    rng = random.Random(seed)

    def pieces(text):
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=3)), len(text)]
        return [text[start:end] for start, end in pairwise(cuts)]

    thought, text = ("".join(rng.choices(WORDS, k=rng.randint(least, 3))) for least in (0, 1))
    calls = [(f"call_{number}", "run", {"cmd": rng.choice(WORDS)}) for number in range(rng.randint(0, 3))]
    events = [chunk(role="assistant"), *(chunk(reasoning=piece) for piece in pieces(thought))]
    events += [chunk(content=piece) for piece in pieces(text)]
    events += [call(index, "", name, call_id) for index, (call_id, name, _) in enumerate(calls)]
    waiting = [pieces(json.dumps(arguments)) for _, _, arguments in calls]
    while unfinished := [index for index, left in enumerate(waiting) if left]:
        index = rng.choice(unfinished)
        events.append(call(index, waiting[index].pop(0)))
    ending = "tool_calls" if calls else rng.choice(["stop", "length", "content_filter"])
    return (thought, text, calls, ending), [*events, chunk(ending)]


class Sdks:
    def __init__(self, backend):
        self._backend = backend
        options = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
        self._openai = openai.OpenAI(base_url=backend.url, **options)
        self._anthropic = anthropic.Anthropic(base_url=backend.url.removesuffix("/v1"), **options)

    def read(self, api, data):
        streams = not data.startswith(b"{")
        self._backend.will(stream(data) if streams else answer(json.loads(data)))
        return getattr(self, f"_{api}")(streams)

    def _chat(self, streams):
        completions = self._openai.chat.completions
        if streams:
            with completions.stream(model="m", messages=HELLO) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = completions.create(model="m", messages=HELLO)
        assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (100, 60)
        said = reply.choices[0].message
        calls = [
            (each.id, each.function.name, json.loads(each.function.arguments))
            for each in said.tool_calls or ()
        ]
        return getattr(said, "reasoning_content", ""), said.content, calls, reply.choices[0].finish_reason

    def _responses(self, streams):
        if streams:
            with self._openai.responses.stream(model="m", input="Hello") as events:
                seen = list(events)
            reply = seen[-1].response
            assert (
                "".join(each.delta for each in seen if each.type == "response.output_text.delta")
                == reply.output_text
            )
        else:
            reply = self._openai.responses.create(model="m", input="Hello")
        assert (reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens) == (100, 60)
        items = {
            kind: [each for each in reply.output if each.type == kind]
            for kind in ("reasoning", "function_call")
        }
        thought = "".join(part.text for item in items["reasoning"] for part in item.summary)
        calls = [(each.call_id, each.name, json.loads(each.arguments)) for each in items["function_call"]]
        cut = reply.incomplete_details and reply.incomplete_details.reason.replace(
            "max_output_tokens", "length"
        )
        return thought, reply.output_text, calls, cut or ("tool_calls" if calls else "stop")

    def _messages(self, streams):
        if streams:
            with self._anthropic.messages.stream(model="m", max_tokens=9, messages=HELLO) as events:
                reply = events.get_final_message()
        else:
            reply = self._anthropic.messages.create(model="m", max_tokens=9, messages=HELLO)
        assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (30, 60)
        thought, text = (
            "".join(getattr(each, name, "") for each in reply.content) for name in ("thinking", "text")
        )
        calls = [(each.id, each.name, each.input) for each in reply.content if each.type == "tool_use"]
        endings = {
            "end_turn": "stop",
            "tool_use": "tool_calls",
            "max_tokens": "length",
            "refusal": "content_filter",
        }
        return thought, text, calls, endings[reply.stop_reason]


@pytest.fixture(scope="module")
def sdks():
    loop = Loop()
    yield Sdks(backend := loop.backend("any"))
    loop.run(backend.stop())


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("way", list(permutations(("responses", "messages"))))
def test_the_sdks_read_the_same_answer_at_each_step_of_a_round_trip(sdks, way, streams):
    for seed in range(12):
        said, events = random_answer(seed)
        for backend_api, client_api in pairwise(["chat", *way, "chat"]):
            data = passed_back(events, backend_api, client_api, streams)
            assert sdks.read(client_api, data) == said, (seed, client_api)
            events = parsed(data)


def test_a_messages_stream_has_one_block_open_at_a_time():
    for seed in range(200):
        (_, _, calls, _), events = random_answer(seed)
        opened, blocks, arguments = None, 0, []
        for event in parsed(passed_back(events, "chat", "messages"))[1:-2]:
            if event["type"] == "content_block_start":
                assert opened is None and event["index"] == blocks
                opened, blocks, arguments = blocks, blocks + 1, [*arguments, ""]
            assert event["index"] == opened
            arguments[-1] += event.get("delta", {}).get("partial_json", "")
            opened = None if event["type"] == "content_block_stop" else opened
        assert opened is None and [json.loads(each) for each in arguments if each] == [
            each[2] for each in calls
        ]


def test_pieces_are_sent_on_as_they_come():
    reply = Translation(ASKED["messages"] | {"stream": True}, "messages", "chat").reply()
    assert b"Hel" in reply.feed(chunk(content="Hel"))
    assert b"first" in reply.feed(call(0, '{"cmd": "first"}', "run", "a"))
    assert b"sec" in reply.feed(call(1, '{"cmd": "sec', "run", "b"))


def test_codex_gets_each_call_as_the_kind_of_tool_that_it_offered():
    events = [
        call(0, '{"input": "*** Begin"}', "apply_patch", "a"),
        call(1, "", "clock__sleep", "b"),
        call(2, '{"cmd": "goals"}', "tool_search", "c"),
        call(3, "*** Bare", "apply_patch", "d"),
        chunk("stop"),
    ]
    sent = parsed(passed_back(events, "chat", "responses", body=codex("Hi")))
    items = [event["item"] for event in sent if event["type"] == "response.output_item.done"]
    assert items == sent[-1]["response"]["output"]
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    expected = [
        {"type": "custom_tool_call", "name": "apply_patch", "input": "*** Begin"},
        {"type": "function_call", "name": "sleep", "namespace": "clock", "arguments": "{}"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"cmd": "goals"}},
        {"type": "custom_tool_call", "input": "*** Bare"},
    ]
    assert all(fields.items() <= item.items() for fields, item in zip(expected, items, strict=True))


def test_calls_get_ids_that_are_new_and_that_every_api_takes():
    earlier = {"type": "tool_use", "id": "call_0", "name": "Bash", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call_0"}
    body = claude_code(
        "Hi", {"role": "assistant", "content": [earlier]}, {"role": "user", "content": [result]}
    )
    # All at index 0, as Gemini sends them.
    events = [call(0, "{}", "Bash", call_id) for call_id in ("call_0", "functions.Bash:1", "fine")]
    [reply] = parsed(passed_back([*events, chunk("stop")], "chat", "messages", False, body))
    ids = [block["id"] for block in reply["content"]]
    assert len({"call_0", *ids}) == 4 and all(map(str.isidentifier, ids)) and ids[2] == "fine"
    assert reply["stop_reason"] == "tool_use"


def test_a_call_with_broken_arguments_is_no_answer_unless_it_was_cut_off():
    with pytest.raises(UntranslatableError, match="arguments"):
        passed_back([call(0, '{"cmd', "run", "a"), chunk("tool_calls")], "chat", "messages")
    assert b"max_tokens" in passed_back([call(0, '{"cmd', "run", "a"), chunk("length")], "chat", "messages")


def test_a_messages_client_that_asked_for_no_thinking_finds_the_text_first():
    events = [chunk(reasoning_content="Hm"), chunk(content="Hi"), chunk("stop")]
    [reply] = parsed(passed_back(events, "chat", "messages", False, {"messages": HELLO}))
    assert reply["content"] == [{"type": "text", "text": "Hi"}]


SIGNED = {"extra_content": {"google": {"thought_signature": "sig"}}}
THINKING = {"type": "thinking", "thinking": "Hm", "signature": "sig"}
REASONING = {
    "type": "reasoning",
    "summary": [{"type": "summary_text", "text": "Hm"}],
    "encrypted_content": "sig",
}
USE = {"type": "tool_use", "id": "a", "name": "run", "input": {}}
FUNCTION_CALL = {"type": "function_call", "call_id": "a", "name": "run", "arguments": "{}"}
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "run", "arguments": "{}"}, **SIGNED}
CHAT_TURN = {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CHAT_CALL]}
MESSAGES_TURN = {"role": "assistant", "content": [THINKING, {"type": "redacted_thinking", "data": "x"}, USE]}
REPLIES = {
    "chat": ({"choices": [{"message": CHAT_TURN, "finish_reason": "tool_calls"}]}, [CHAT_TURN]),
    "responses": ({"output": [REASONING, FUNCTION_CALL]}, [REASONING, FUNCTION_CALL]),
    "messages": (MESSAGES_TURN, [MESSAGES_TURN]),
}


@pytest.mark.parametrize(("client_api", "backend_api"), list(permutations(ASKED, 2)))
def test_a_backend_gets_its_own_reasoning_back_and_no_other_does(client_api, backend_api):
    reply, turns = REPLIES[backend_api]
    [got] = parsed(passed_back([reply], backend_api, client_api, streams=False))
    if client_api == "chat":
        history = [got["choices"][0]["message"], {"role": "tool", "tool_call_id": "a", "content": "ok"}]
    elif client_api == "responses":
        history = [*got["output"], {"type": "function_call_output", "call_id": "a", "output": "ok"}]
    else:
        history = [got, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]
    body = {"input" if client_api == "responses" else "messages": HELLO + history}
    sent = Translation(body, client_api, backend_api).body
    assert (sent.get("input") or sent["messages"])[1:-1] == turns

    [third_api] = set(ASKED) - {client_api, backend_api}
    elsewhere = Translation(body, client_api, third_api)
    assert (
        "reasoning" in elsewhere.dropped
        and "Hm" not in str(elsewhere.body)
        and "sig" not in str(elsewhere.body)
    )
