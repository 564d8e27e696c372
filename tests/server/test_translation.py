"""A client of one API, and backends of another, through the gateway."""

import json
from itertools import permutations

import anthropic
import openai
import pytest

from proberoute.router.config import BackendConfig
from proberoute.server.process.banner import clients_summary
from tests.backends.agent_requests import claude_code, codex
from tests.server import replies
from tests.server.mock_backend import DIE, answer, failure, stream
from tests.server.replies import DONE, chunk, completion, data, tool_call
from tests.server.rig import CHAT, EASY, HARD, request_body, route_of, user

PATHS = {"chat": CHAT, "responses": "/responses", "messages": "/messages"}
NEEDED = {"chat": {}, "responses": {"store": False}, "messages": {"max_tokens": 1000}}
CHAT_ONLY = {"apis": ["chat"]}
CACHED_USAGE = replies.CHAT_USAGE | {"prompt_tokens_details": {"cached_tokens": 60}}


def said(rig, api, streams, prompt=EASY):
    """The answer's text and its output tokens, as the real SDK reads them."""
    fields = request_body(prompt, PATHS[api], **NEEDED[api])
    if api == "messages":
        messages = rig.anthropic.messages
        if streams:
            with messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = messages.create(**fields)
        return reply.content[0].text, reply.usage.output_tokens
    if api == "responses":
        if streams:
            with rig.openai.responses.stream(**fields) as events:
                reply = events.get_final_response()
        else:
            reply = rig.openai.responses.create(**fields)
        return reply.output_text, reply.usage.output_tokens
    if streams:
        with rig.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = rig.openai.chat.completions.create(**fields)
    return reply.choices[0].message.content, reply.usage.completion_tokens


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize(("client_api", "backend_api"), list(permutations(PATHS, 2)))
def test_each_sdk_is_served_and_billed_by_backends_of_another_api(start, client_api, backend_api):
    rig = start(cheap={"apis": [backend_api]}, strong={"apis": [backend_api]})
    for streams in (False, True):
        assert said(rig, client_api, streams) == ("cheap", 20)
    assert said(rig, client_api, True, HARD) == ("strong", 20)
    assert {seen.path for seen in rig.cheap.seen + rig.strong.seen} == {PATHS[backend_api]}
    assert rig.metric("cost_usd_total", backend="cheap") == pytest.approx(2 * (100 * 1 + 20 * 2) / 1e6)


def test_the_reply_names_what_was_left_out_and_the_other_apis_headers_stay_behind(start):
    rig = start(cheap=CHAT_ONLY | {"drop": ["brand_new"]})
    rig.cheap.will(answer(completion(usage=CACHED_USAGE)))
    headers = {"anthropic-beta": "effort-2025-11-24", "anthropic-version": "2023-06-01"}
    reply = rig.post("/messages?beta=true", json=claude_code(EASY) | {"brand_new": 1}, headers=headers)
    assert route_of(reply) == ("cheap", "routed")
    assert (
        reply.headers["x-proberoute-dropped"]
        == "anthropic-beta,brand_new,cache_control,context_management,metadata"
    )
    assert {"input_tokens": 40, "cache_read_input_tokens": 60}.items() <= reply.json()["usage"].items()
    [seen] = rig.cheap.seen
    assert not seen.query and not headers.keys() & seen.headers.keys()


def test_a_request_that_would_lose_meaning_goes_to_a_backend_that_speaks_its_api(start):
    rig = start(cheap=CHAT_ONLY)
    body = claude_code(EASY) | {"inference_geo": "us"}
    assert route_of(rig.post("/messages", json=body)) == ("strong", "unsupported")
    assert rig.strong.seen[0].body == body | {"model": "strong-model"}
    error = rig.post("/messages", json=body | {"model": "cheap"}).json()["error"]
    assert error["code"] == "unsupported_api" and "`inference_geo`" in error["message"]


@pytest.mark.parametrize(
    ("tool", "backend"),
    [
        ({"type": "tool_search", "execution": "client"}, "cheap"),
        ({"type": "namespace", "name": "clock", "tools": []}, "cheap"),
        ({"type": "shell", "environment": {"type": "local"}}, "cheap"),
        ({"type": "apply_patch"}, "cheap"),
        ({"type": "tool_search"}, "strong"),
        ({"type": "shell", "environment": {"type": "container_auto"}}, "strong"),
        ({"type": "web_search"}, "strong"),
    ],
)
def test_only_a_tool_that_the_provider_runs_bars_other_hosts(rig, tool, backend):
    assert route_of(rig.ask(EASY, "/responses", tools=[tool], store=False))[0] == backend


@pytest.mark.parametrize("api", ["messages", "responses"])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_loop_keeps_its_reasoning_and_a_hard_turn_moves_up_without_it(start, api, forgets):
    rig, request = start(cheap=CHAT_ONLY), {"messages": claude_code, "responses": codex}[api]
    call = tool_call("call:0") | {"function": {"name": "Bash" if api == "messages" else "exec_command"}}
    rig.cheap.will(answer(completion(None, reasoning="Hm", tool_calls=[call])))
    first = rig.post(PATHS[api], json=request(EASY)).json()
    if api == "messages":
        result = {"type": "tool_result", "tool_use_id": first["content"][1]["id"], "content": "ok"}
        history = [{"role": "assistant", "content": first["content"]}, user([result])]
    else:
        result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "ok"}
        history = [*first["output"], result]
    assert route_of(rig.post(PATHS[api], json=request(EASY, *history))) == ("cheap", "tool_loop")
    assert rig.cheap.seen[1].body["messages"][2]["reasoning"] == "Hm"

    if forgets:  # a gateway with another store
        rig = start(cheap=CHAT_ONLY)
    assert route_of(rig.post(PATHS[api], json=request(EASY, *history, user(HARD)))) == ("strong", "routed")
    sent = rig.strong.seen[0].raw.decode()
    assert sent.count("proberoute") == sent.count("call_proberoute") == 2 and "Hm" not in sent


def test_a_person_who_interrupts_a_loop_is_routed_afresh(start):
    rig = start(cheap=CHAT_ONLY)
    rig.cheap.will(answer(completion(None, tool_calls=[tool_call("a")])))
    called = {"role": "assistant", "content": rig.ask(EASY, "/messages", max_tokens=99).json()["content"]}
    for words, route in (
        (HARD, ("strong", "routed")),
        ("<system-reminder>Hi</system-reminder>", ("cheap", "tool_loop")),
    ):
        turn = user([{"type": "tool_result", "tool_use_id": "a"}, {"type": "text", "text": words}])
        assert route_of(rig.ask([user(EASY), called, turn], "/messages", max_tokens=99)) == route


def test_a_translated_backends_cache_is_warm_though_the_messages_client_marked_none(start):
    rig = start(cheap=CHAT_ONLY | {"price": {"input": 1, "output": 2, "cached_input": 0.1}})
    history = [user(EASY), {"role": "assistant", "content": "word " * 2000}, user(EASY)]
    later = [*history, {"role": "assistant", "content": "cheap"}, user(EASY)]

    def cheap_usd():
        return rig.post("/route", json=request_body(later)).json()["candidates"][0]["cost_usd"]

    cold_usd = cheap_usd()
    rig.cheap.will(answer(completion(usage={"prompt_tokens": 2500, "completion_tokens": 20})))
    assert route_of(rig.ask(history, "/messages", max_tokens=99)) == ("cheap", "routed")
    assert cold_usd - cheap_usd() == pytest.approx(2500 * 0.9 / 1e6)


def test_check_and_start_up_say_which_clients_a_backend_serves():
    cheap, strong = (
        BackendConfig(name=url, model="m", base_url=url)
        for url in ("http://127.0.0.1/v1", "https://api.openai.com/v1")
    )
    assert clients_summary(strong, strong) == (
        "serves Chat (opencode), Responses (Codex); by translation, Messages (Claude Code)"
    )
    assert clients_summary(cheap, strong).endswith("only those with `store: false`")


def test_a_conversation_that_is_stored_starts_only_where_the_reference_can_read_it(start):
    for cheap in (CHAT_ONLY, {}):
        rig = start(cheap=cheap)
        assert route_of(rig.ask(EASY, "/responses", store=None)) == ("strong", "unsupported")
        assert route_of(rig.ask(EASY, "/responses", store=False)) == ("cheap", "routed")
    rig.reload(cheap={"base_url": rig.strong.url})
    assert route_of(first := rig.ask(EASY, "/responses", store=True)) == ("cheap", "routed")
    assert route_of(rig.ask(HARD, "/responses", previous_response_id=first.json()["id"]))[0] == "strong"

    rig.reload(cheap=CHAT_ONLY)
    pinned = rig.ask(EASY, "/responses", model="cheap", store=True)
    assert (pinned.json()["store"], pinned.headers["x-proberoute-dropped"]) == (False, "store")


@pytest.mark.parametrize(
    "botch",
    [
        failure(400),
        stream(chunk(role="assistant"), data({"error": {"message": "Busy"}})),
        stream(chunk(reasoning="Hm"), chunk("insufficient_system_resource"), DONE),
        stream(
            chunk(tool_calls=[tool_call("a") | {"function": {"name": "Bash", "arguments": "{"}}]),
            chunk("stop"),
        ),
    ],
)
def test_a_translated_failure_moves_up_unseen(start, botch):
    rig = start(cheap=CHAT_ONLY)
    rig.cheap.will(botch)
    reply = rig.post("/messages", json=claude_code(EASY) | {"stream": True})
    assert route_of(reply) == ("strong", "fallback")
    assert reply.content == b"".join(replies.message_events("strong"))


@pytest.mark.parametrize(
    "ending",
    [[DIE], [], [data({"error": {"message": "Busy"}})], [chunk("insufficient_system_resource"), DONE]],
)
def test_a_stream_that_breaks_ends_in_an_error_and_never_in_a_made_up_ending(start, ending):
    rig = start(cheap=CHAT_ONLY)
    for api in ("messages", "responses"):
        rig.cheap.will(stream(chunk(content="Hel"), 0.02, *ending))
        kinds = [each["type"] for each in events_of(rig.ask(EASY, PATHS[api], stream=True, **NEEDED[api]))]
        assert kinds.count("error") == 1 and kinds[-1] in ("error", "response.failed")
        assert not {"message_stop", "response.completed"} & set(kinds)


def test_an_error_reaches_each_sdk_in_its_own_form(start):
    rig = start(cheap=CHAT_ONLY, strong={"apis": ["messages"]})
    rig.cheap.will(failure(429, "Slow down", {"retry-after": "7"}))
    with pytest.raises(anthropic.RateLimitError) as raised:
        rig.anthropic.messages.create(model="cheap", max_tokens=9, messages=[user(EASY)])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "rate_limit_error")
    assert raised.value.response.headers["retry-after"] == "7" and "Slow down" in raised.value.message

    rig.strong.will(failure(400, "prompt is too long: 300000 tokens > 200000 maximum"))
    with pytest.raises(openai.BadRequestError) as raised:
        rig.openai.responses.create(model="strong", input=EASY)
    assert raised.value.code == "context_length_exceeded"


def test_tokens_are_counted_by_a_backend_that_can_or_else_estimated(start):
    rig = start(cheap=CHAT_ONLY)
    assert rig.post("/messages/count_tokens", json=claude_code(EASY)).json() == {"served_by": "strong"}
    rig.reload(cheap=CHAT_ONLY, strong=CHAT_ONLY)
    short, long = (
        rig.anthropic.messages.count_tokens(model="auto", messages=[user(text)]).input_tokens
        for text in ("word", "word " * 1000)
    )
    assert 0 < short < 10 and 1000 <= long <= 1500
    assert route_of(rig.post("/responses/input_tokens", json=codex(EASY))) == ("strong", "estimated")
    assert rig.post("/responses/compact", json=codex(EASY)).json()["error"]["code"] == "unsupported_api"
    assert len(rig.strong.seen) == 1


def test_a_backends_own_output_limit_makes_room_for_claude_codes_large_one(start):
    rig = start(cheap=CHAT_ONLY | {"context_window": 128_000})
    assert route_of(rig.post("/messages", json=claude_code(EASY))) == ("strong", "too_long")
    rig.reload(cheap=CHAT_ONLY | {"context_window": 128_000, "params": {"max_tokens": 8000}})
    assert route_of(rig.post("/messages", json=claude_code(EASY))) == ("cheap", "routed")
    assert rig.cheap.seen[0].body["max_tokens"] == 8000
