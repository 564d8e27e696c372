"""What goes in comes out, both ways."""

import gzip
import json
import threading
import time
import zlib
from functools import partial
from itertools import chain

import pytest

from proberoute.backends.stream import EventReader
from tests.server import replies
from tests.server.cases import chat_reply
from tests.server.mock_backend import answer, failure, stream
from tests.server.replies import DONE, PATHS, chunk, tool_call, usage_chunk
from tests.server.rig import CHAT, EASY, assistant, request_body, route_of, user

WITH_USAGE = {"stream_options": {"include_usage": True}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def test_the_openai_sdk_reads_chat_and_responses(rig):
    chat = rig.openai.chat.completions
    assert chat.create(model="auto", messages=[user(EASY)]).choices[0].message.content == "cheap"
    chunks = chat.create(model="auto", messages=[user(EASY)], stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "cheap"

    assert rig.openai.responses.create(model="auto", input=EASY, store=False).output_text == "cheap"
    events = list(rig.openai.responses.create(model="auto", input=EASY, store=False, stream=True))
    assert events[-1].response.output_text == "cheap"


def test_the_anthropic_sdk_reads_messages(rig):
    request = {"model": "auto", "max_tokens": 50, "messages": [user(EASY)]}
    assert rig.anthropic.messages.create(**request).content[0].text == "cheap"
    with rig.anthropic.messages.stream(**request) as events:
        assert events.get_final_text() == "cheap"


@pytest.mark.parametrize("path", PATHS)
def test_every_field_arrives_unchanged(start, path):
    rig = start(cheap={"accepts": {"images": True}})
    turns = [user([IMAGE]), assistant("A cat.", reasoning_content="Whiskers.", reasoning="Ears."), user(EASY)]
    fields = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"z": {}, "a": {}}}}],
        "response_format": {"type": "json_schema", "json_schema": {"strict": True, "schema": {}}},
        "logprobs": True,
        "n": 2,
        "chat_template_kwargs": {"enable_thinking": False},
        "never_heard_of": [2**70, 1.0, None, "é\u2028"],
    }
    rig.ask(turns, path, **fields)
    # As text, so that the order of keys and 1.0 against 1 count too.
    assert json.dumps(rig.cheap.seen[0].body) == json.dumps(
        request_body(turns, path, model="cheap-model", **fields)
    )


def test_half_an_emoji_is_scored_and_sent_on(rig):
    response = rig.post(CHAT, content=json.dumps(request_body(EASY + "\ud83d")))
    assert route_of(response)[1] in ("routed", "unfamiliar")
    assert (rig.cheap.seen + rig.strong.seen)[0].body["messages"] == [user(EASY + "\ud83d")]


def test_a_plain_reply_and_its_headers_arrive_unchanged(rig):
    body = b'{ "choices": [{"message": {"content": "Hi"}}],\n "novel": 1.50, "logprob": -Infinity }'
    headers = {"content-type": "application/json", "x-ratelimit-remaining-tokens": "9", "set-cookie": "a=b"}
    rig.cheap.will(answer(body, headers=headers))
    response = rig.ask()
    assert (response.content, response.headers["x-ratelimit-remaining-tokens"]) == (body, "9")
    assert "set-cookie" not in response.headers


def test_a_compressed_reply_is_read_and_priced(rig):
    body = json.dumps(replies.completion()).encode()
    rig.cheap.will(answer(gzip.compress(body), headers={"content-encoding": "gzip"}))
    assert rig.ask().content == body
    assert rig.metric("tokens_total", kind="input") == 100


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_streams_are_relayed_byte_for_byte_however_they_are_cut(rig, path, newline):
    sent = b"".join([b": comment\n\n", *replies.STREAMED[path]("é\u2028 data: [DONE]")]).replace(
        b"\n", newline
    )
    rig.cheap.will(stream(*(sent[at : at + 37] for at in range(0, len(sent), 37))))
    assert rig.ask(path=path, stream=True, **WITH_USAGE).content == sent


def test_events_are_relayed_as_they_come(rig):
    client_has_it = threading.Event()
    rig.cheap.will(stream(chunk(content="first"), client_has_it, chunk("stop"), DONE))
    with rig.open_stream() as response:
        received = response.iter_raw()
        assert next(received) == chunk(content="first")
        client_has_it.set()
        assert b"".join(received) == chunk("stop") + DONE


def test_parallel_tool_calls_and_both_reasoning_fields_survive_a_stream(rig):
    sent = [
        chunk(reasoning="Hm."),
        chunk(reasoning_content="Aha."),
        chunk(tool_calls=[tool_call("a") | {"index": 0}]),
        chunk(tool_calls=[tool_call("b") | {"index": 1}]),
        chunk(tool_calls=[{"index": 0, "function": {"arguments": " "}}]),
        chunk("tool_calls"),
        DONE,
    ]
    rig.cheap.will(stream(*sent))
    assert rig.ask(stream=True).content == b"".join(sent)


def test_usage_is_always_asked_for_and_shown_only_to_a_client_that_asked(rig):
    assert b"usage" not in rig.ask(stream=True).content
    assert rig.cheap.seen[0].body["stream_options"] == {"include_usage": True}
    assert rig.ask(stream=True, **WITH_USAGE).content.endswith(usage_chunk() + DONE)
    assert rig.metric("tokens_total", kind="input") == 200


def test_a_second_usage_chunk_is_neither_relayed_nor_counted(rig):
    rig.cheap.will(stream(chunk("stop", content="Hi"), usage_chunk(), usage_chunk(), DONE))
    assert rig.ask(stream=True, **WITH_USAGE).content.count(b'"usage"') == 1
    assert rig.metric("tokens_total", kind="input") == 100


def test_hiding_usage_never_hides_text(rig):
    last = replies.data({"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}], "usage": {}})
    rig.cheap.will(stream(last, DONE))
    assert rig.ask(stream=True).content == last + DONE


def test_hiding_usage_never_hides_the_role(rig):
    first = replies.data({"choices": [{"delta": {"role": "assistant"}}], "usage": {"prompt_tokens": 100}})
    last = replies.data({"choices": [{"delta": {"role": "assistant"}}], "usage": replies.CHAT_USAGE})
    rig.cheap.will(stream(first, chunk("stop", content="Hi"), last, DONE))
    assert rig.ask(stream=True).content == first + chunk("stop", content="Hi") + DONE


def test_events_without_data_are_not_passed_on(rig):
    rig.cheap.will(
        stream(b"retry: 3000\n\n", b"event: ping\n\n", b"data:\n\n", chunk("stop", content="Hi"), DONE)
    )
    assert rig.ask(stream=True).content == chunk("stop", content="Hi") + DONE


def test_asking_for_usage_can_be_switched_off(start):
    rig = start(cheap={"stream_usage": False})
    assert rig.ask(stream=True, **WITH_USAGE).headers["x-proberoute-dropped"] == "stream_options"
    assert "stream_options" not in rig.cheap.seen[0].body


def test_a_backend_that_refuses_stream_options_is_asked_without_them(rig):
    rig.cheap.will(failure(400, "Unknown parameter: stream_options"))
    assert [route_of(rig.ask(stream=True)) for _ in range(2)] == [("cheap", "routed")] * 2
    assert ["stream_options" in seen.body for seen in rig.cheap.seen] == [True, False, False]


def test_one_clients_bad_request_does_not_switch_usage_off(rig):
    refusal = failure(400, "Bad temperature in {'temperature': 9, 'stream_options': {}}")
    rig.cheap.will(refusal, refusal)
    rig.strong.will(refusal, refusal)
    assert rig.ask(stream=True, temperature=9).status_code == 400
    rig.ask(stream=True)
    assert "stream_options" in rig.cheap.seen[-1].body


def test_parameters_are_adapted_after_routing_and_again_on_fallback(start):
    rig = start(strong={"model": "gpt-5"})
    rig.cheap.will(failure(500))
    response = rig.ask(max_tokens=50, temperature=0.2)
    assert rig.cheap.seen[0].body == request_body(model="cheap-model", max_tokens=50, temperature=0.2)
    assert rig.strong.seen[0].body == request_body(model="gpt-5", max_completion_tokens=50)
    assert response.headers["x-proberoute-dropped"] == "temperature"


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_request_is_decoded_before_routing(rig, encoding, compress):
    content = compress(json.dumps(request_body()).encode())
    assert route_of(rig.post(CHAT, content=content, headers={"content-encoding": encoding})) == (
        "cheap",
        "routed",
    )
    assert rig.cheap.seen[0].body["messages"] == [user(EASY)]
    assert rig.post(CHAT, content=content[:-5], headers={"content-encoding": encoding}).status_code == 400
    assert rig.post(CHAT, content=content, headers={"content-encoding": "br"}).status_code == 415


def test_version_and_beta_headers_travel(rig):
    headers = [("anthropic-version", "2024-01-01"), ("anthropic-beta", "a"), ("anthropic-beta", "b")]
    rig.post("/messages?beta=true", json=request_body(), headers=headers)
    rig.ask(path="/messages")
    given, default = rig.cheap.seen
    assert (given.headers["anthropic-version"], given.headers["anthropic-beta"]) == ("2024-01-01", "a,b")
    assert (given.query, default.headers["anthropic-version"]) == ({"beta": "true"}, "2023-06-01")


@pytest.mark.parametrize("ids", [[None, None], ["a", "a"], ["", "b"], ["a", "b"]])
def test_each_tool_call_reaches_the_client_with_an_id_of_its_own_which_holds_the_loop(rig, ids):
    whole, events = chat_reply("tool_calls", tool_calls=[tool_call(each) for each in ids])
    # Some servers repeat the id with each piece of a call.
    events.insert(2, chunk(tool_calls=[{"index": 1, "id": ids[1], "function": {"arguments": " "}}]))
    rig.strong.will(answer(whole), stream(*events))
    ask = partial(rig.openai.chat.completions.create, model="strong", messages=[user(EASY)])
    plain = [call.id for call in ask().choices[0].message.tool_calls]
    pieces = [call.id for each in ask(stream=True) for call in each.choices[0].delta.tool_calls or ()]
    assert pieces[2] in (None, pieces[1])
    for given in (plain, pieces[:2]):
        assert len(set(filter(None, given))) == 2
        assert set(filter(None, ids)) <= set(given)
        result = {"role": "tool", "tool_call_id": given[1], "content": "4"}
        turns = [user(EASY), assistant(None, tool_calls=[tool_call(given[1])]), result]
        assert route_of(rig.ask(turns)) == ("strong", "tool_loop")


def test_only_whole_events_of_text_pass_the_http_client_by(rig, monkeypatch):
    """However the backend's writes cut the stream, the client gets the same bytes."""
    parsed, feed = [], EventReader.feed
    monkeypatch.setattr(EventReader, "feed", lambda *given: (parsed.append(given[1]), feed(*given)))
    first, alone, cut, *pair = (chunk(content=f"word {at}") for at in range(5))
    writes = [first, alone, cut[:20], cut[20:], b"".join(pair), chunk("stop") + DONE]
    heard = [threading.Event() for _ in writes]
    rig.cheap.will(stream(*chain(*zip(writes, heard, strict=True))))
    heard[2].set()  # half an event is not relayed
    with rig.open_stream(model="cheap") as reply:
        received = b""
        for piece in reply.iter_raw():
            received += piece
            next(each for each in heard if not each.is_set()).set()
    assert received == b"".join(writes) and alone not in b"".join(parsed)


def test_a_stream_reaches_a_reader_that_falls_behind_whole_and_in_order(rig):
    events = [chunk(content=f"{at} " + "a" * 100_000) for at in range(120)]
    rig.cheap.will(stream(*events, chunk("stop"), DONE))
    with rig.open_stream(model="cheap") as reply:
        time.sleep(0.3)
        assert reply.read() == b"".join([*events, chunk("stop"), DONE])
