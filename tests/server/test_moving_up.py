"""Routing never turns a request that the reference would serve into an error or an empty answer."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from proberoute.probes.folder import save_probe
from tests.probes.planted import TRAINING_HARD
from tests.probes.planted_answers import TOSS_UP, UNSURE, planted_with_answers
from tests.server import replies
from tests.server.cases import (
    EVERY_WAY,
    MESSAGES,
    NEVER_SKIP,
    RESPONSES,
    WITH_USAGE,
    Cases,
    chat_reply,
    key,
    messages_reply,
    output_text,
    responses_reply,
    says,
    sending,
    served_by,
    text_block,
    usage,
)
from tests.server.mock_backend import DIE, answer, failure, stream
from tests.server.replies import ERROR_EVENTS, PATHS, tool_call
from tests.server.rig import CHAT, EASY, HARD, assistant, closed_port_url, eventually, route_of, user

TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "look_up"}}],
    RESPONSES: [{"type": "function", "name": "look_up"}],
    MESSAGES: [{"name": "look_up", "input_schema": {"type": "object"}}],
}
FUNCTION_CALL = {"type": "function_call", "call_id": "call_1", "name": "look_up", "arguments": "{}"}
TOOL_USE = {"type": "tool_use", "id": "call_1", "name": "look_up", "input": {}}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "sealed-by-cheap"}
HALF_A_CALL = {"name": "look_up", "arguments": '{"city": "Par'}

REFUSALS = {
    "a late system turn": failure(400, "System message must be at the beginning."),
    "two samplers": failure(400, "`temperature` and `top_p` cannot both be specified for this model."),
    "max_tokens": failure(400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"),
    "a botched call": answer({"error": {"message": "Failed to call it.", "code": "tool_use_failed"}}, 400),
    "a spend limit": failure(400, "You have reached your specified API usage limits."),
    "in Chinese": failure(400, "输入数据可能包含不适当的内容"),
    "no body": answer(b"", 400),
    "a list": answer([{"error": {"code": 400, "message": "No.", "status": "INVALID_ARGUMENT"}}], 400),
    "a validator": answer({"detail": [{"loc": ["body", "seed"], "msg": "No."}]}, 422),
    "do not retry": failure(409, headers={"x-should-retry": "false"}),
    "451": failure(451),
}


def incomplete(reason):
    return {"status": "incomplete", "incomplete_details": {"reason": reason}}


# None of these has text, so a stream of it can still move.
BOTCHES = {
    CHAT: {
        "null content": chat_reply(content=None),
        "empty content": chat_reply(content=""),
        "no calls": chat_reply("tool_calls", tool_calls=[]),
        "only reasoning": chat_reply(reasoning_content="Hm."),
        "reasoning to the limit": chat_reply("length", reasoning="Hm."),
        "out of resources": chat_reply("insufficient_system_resource", reasoning_content="Hm."),
        "said to be malformed": chat_reply("function_call_filter: MALFORMED_FUNCTION_CALL"),
        "half a call": chat_reply("tool_calls", tool_calls=[tool_call("call_1") | {"function": HALF_A_CALL}]),
        "filtered": chat_reply("content_filter"),
    },
    RESPONSES: {
        "no output": responses_reply(),
        "empty text": responses_reply(output_text("")),
        "only reasoning": responses_reply(REASONING),
        "reasoning to the limit": responses_reply(REASONING, **incomplete("max_output_tokens")),
        "half a call": responses_reply(FUNCTION_CALL | HALF_A_CALL),
        "filtered": responses_reply(**incomplete("content_filter")),
    },
    MESSAGES: {
        "no content": messages_reply(),
        "empty text": messages_reply(text_block("")),
        "only reasoning": messages_reply(THINKING),
        "reasoning to the limit": messages_reply(THINKING, stop="max_tokens"),
        "out of room": messages_reply(TOOL_USE, stop="model_context_window_exceeded"),
        "refused": messages_reply(stop="refusal"),
    },
}
EACH_BOTCH = [(path, name, reply) for path in PATHS for name, reply in BOTCHES[path].items()]
BAD_ENDINGS = [
    (CHAT, chat_reply("length", content="Half, though the request set no limit")),
    (CHAT, chat_reply("insufficient_system_resource", content="Half")),
    (CHAT, chat_reply("a_reason_of_next_year", content="Half")),
    (CHAT, chat_reply("content_filter", content="Half")),
    (RESPONSES, responses_reply(output_text("Half"), **incomplete("content_filter"))),
    (MESSAGES, messages_reply(text_block("Half"), stop="model_context_window_exceeded")),
    (MESSAGES, messages_reply(text_block("Half"), stop="a_reason_of_next_year")),
]
NO_ANSWERS = [{}, {"detail": "Not Found"}, {"status": "ok"}, replies.completion() | {"choices": []}]
GOOD = [
    (CHAT, chat_reply(content="0")),
    (CHAT, chat_reply("length", content="Cut by the client's limit")),
    (CHAT, chat_reply("tool_calls", tool_calls=[tool_call("call_1"), tool_call("call_2")])),
    (CHAT, chat_reply("stop", tool_calls=[tool_call("call_1")])),  # as with a forced tool_choice
    (CHAT, chat_reply(content='{"error": "is only a word here"}')),
    (RESPONSES, responses_reply(REASONING, output_text("4"))),
    (RESPONSES, responses_reply(output_text("Cut"), **incomplete("max_output_tokens"))),
    (RESPONSES, responses_reply(REASONING, FUNCTION_CALL)),
    (MESSAGES, messages_reply(THINKING, text_block("4"))),
    (MESSAGES, messages_reply(text_block("Cut"), stop="max_tokens")),
    (MESSAGES, messages_reply(text_block("4"), stop="stop_sequence")),
    (MESSAGES, messages_reply(THINKING, TOOL_USE, stop="tool_use")),
]
# Streams that have begun to reason or to call a tool, and have no text yet.
UNDER_WAY = [
    (CHAT, chat_reply(reasoning_content="Hm.")[1][:2]),
    (CHAT, chat_reply(tool_calls=[tool_call("call_1")])[1][:2]),
    (RESPONSES, responses_reply(REASONING)[1][:3]),
    (RESPONSES, responses_reply(FUNCTION_CALL)[1][:3]),
    (MESSAGES, messages_reply(THINKING)[1][:3]),
    (MESSAGES, messages_reply(TOOL_USE)[1][:3]),
]


@pytest.fixture
def rig(start):
    return start(**NEVER_SKIP)


def ask(rig, path, streamed, prompt=EASY, **fields):
    return rig.ask(prompt, path, stream=streamed, **(WITH_USAGE[path] if streamed else {}), **fields)


def assert_moves_up(rig, fault, path, streamed, prompt=EASY, **fields):
    """The cheap backend is asked once, and the client gets the strong one's reply and nothing else."""
    asked = len(rig.cheap.seen)
    rig.cheap.will(fault)
    reply = ask(rig, path, streamed, prompt, **fields)
    assert served_by(reply) == (200, "strong")
    assert len(rig.cheap.seen) == asked + 1
    if streamed:
        assert reply.content == b"".join(replies.STREAMED[path]("strong"))
    else:
        assert reply.json() == replies.PLAIN[path]("strong")
        assert float(reply.headers["x-proberoute-saving-usd"]) <= 0


def assert_is(reply, sent, streamed):
    whole, events = sent
    assert reply.content == (b"".join(events) if streamed else json.dumps(whole).encode())


def test_whatever_a_cheaper_backend_refuses_moves_up(rig):
    with Cases() as case:
        for (name, refusal), (path, streamed) in product(REFUSALS.items(), EVERY_WAY):
            with case(name, path, streamed):
                assert_moves_up(rig, refusal, path, streamed)


def test_a_request_that_all_refuse_gets_the_references_refusal(rig):
    with Cases() as case:
        for path, streamed in EVERY_WAY:
            rig.cheap.will(failure(422, "The cheap one's words"))
            rig.strong.will(failure(400, "The reference's words"))
            with case(path, streamed):
                reply = ask(rig, path, streamed)
                assert served_by(reply) == (400, "strong")
                assert reply.json()["error"]["message"] == "The reference's words"


def test_a_reply_with_no_answer_moves_up(rig):
    with Cases() as case:
        for (path, name, botch), streamed in product(EACH_BOTCH, (False, True)):
            with case(name, path, streamed):
                assert_moves_up(rig, sending(botch, streamed), path, streamed, tools=TOOLS[path])
        for body, (path, streamed) in product(NO_ANSWERS, EVERY_WAY):
            with case(list(body), path, streamed):
                fault = stream(replies.data(body), replies.DONE) if streamed else answer(body)
                assert_moves_up(rig, fault, path, streamed)


def test_a_plain_reply_with_text_but_no_good_ending_moves_up(rig):
    with Cases() as case:
        for at, (path, botch) in enumerate(BAD_ENDINGS):
            with case(at, path):
                assert_moves_up(rig, sending(botch, False), path, False)


def test_an_answer_that_ignores_the_form_asked_for_moves_up(rig):
    schema = {"type": "json_schema", "schema": {}}
    calls = [(CHAT, "required"), (RESPONSES, TOOLS[RESPONSES][0]), (MESSAGES, {"type": "any"})]
    formats = [
        (CHAT, {"response_format": {"type": "json_object"}}),
        (RESPONSES, {"text": {"format": schema}}),
        (MESSAGES, {"output_config": {"format": schema}}),
    ]
    for path, choice in calls:
        assert_moves_up(rig, says(path, False), path, False, tools=TOOLS[path], tool_choice=choice)
    for path, fields in formats:
        assert_moves_up(rig, says(path, False), path, False, **fields)
    rig.cheap.will(sending(chat_reply(content=' {"city": "Paris"}\n'), False), sending(GOOD[2][1], False))
    assert served_by(rig.ask(**formats[0][1])) == (200, "cheap")
    assert served_by(rig.ask(tools=TOOLS[CHAT], tool_choice="required", **formats[0][1])) == (200, "cheap")


def test_a_good_answer_stays_cheap_and_arrives_as_it_was_sent(rig):
    with Cases() as case:
        for (at, (path, good)), streamed in product(enumerate(GOOD), (False, True)):
            rig.cheap.will(sending(good, streamed))
            with case(at, path, streamed):
                limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 20}
                reply = ask(rig, path, streamed, tools=TOOLS[path], **limit)
                assert served_by(reply) == (200, "cheap")
                assert_is(reply, good, streamed)
    rig.cheap.will(answer(responses_reply(status="queued", usage=None)[0]))
    assert served_by(rig.ask(path=RESPONSES, background=True)) == (200, "cheap")
    assert not rig.strong.seen


@pytest.mark.parametrize(("name", "fields"), [("cheap", {"model": "cheap"}), ("strong", {"prompt": HARD})])
def test_a_pinned_request_and_the_references_own_reply_are_relayed_as_they_came(rig, name, fields):
    backend, other = (rig.cheap, rig.strong) if name == "cheap" else (rig.strong, rig.cheap)
    with Cases() as case:
        for (path, botch_name, botch), streamed in product(EACH_BOTCH, (False, True)):
            backend.will(sending(botch, streamed))
            with case(botch_name, path, streamed):
                reply = ask(rig, path, streamed, **fields)
                assert served_by(reply) == (200, name)
                assert_is(reply, botch, streamed)
        for path, streamed in EVERY_WAY:
            backend.will(REFUSALS["a botched call"])
            with case("refusal", path, streamed):
                reply = ask(rig, path, streamed, **fields)
                assert (served_by(reply), reply.json()["error"]["code"]) == ((400, name), "tool_use_failed")
    assert not other.seen


def test_a_stream_that_fails_while_it_reasons_or_calls_a_tool_moves_up(rig):
    with Cases() as case:
        for at, (path, events) in enumerate(UNDER_WAY):
            for name, ending in {"error": [ERROR_EVENTS[path]], "dies": [DIE], "ends": []}.items():
                with case(at, path, name):
                    assert_moves_up(rig, stream(*events, *ending), path, True, tools=TOOLS[path])


def test_text_commits_a_stream(rig):
    with Cases() as case:
        for at, (path, (_, events)) in enumerate(BAD_ENDINGS):
            with_text = 1 + next(at for at, event in enumerate(events) if b"Half" in event)
            heard = threading.Event()
            rig.cheap.will(stream(*events[:with_text], heard, *events[with_text:]))
            (timer := threading.Timer(2, heard.set)).start()  # text that was held would then move up
            with case(at, path), rig.open_stream(path=path) as reply:
                timer.cancel()
                heard.set()
                assert served_by(reply) == (200, "cheap")
                assert reply.read().startswith(b"".join(events[:with_text]))
    assert not rig.strong.seen


def test_long_reasoning_reaches_the_client_before_it_ends(rig, monkeypatch):
    monkeypatch.setattr("proberoute.backends.attempt.HOLD_S", 0.1)
    heard, reasoning = threading.Event(), dict(UNDER_WAY[::2])

    def keep_reasoning(request):
        return stream(*reasoning[rig.cheap.seen[-1].path], heard)(request)

    def first_bytes(path):
        with rig.open_stream(path=path) as reply:
            return next(reply.iter_raw())

    rig.cheap.will(*[keep_reasoning] * len(PATHS))
    with ThreadPoolExecutor() as pool:  # so that the three holds pass together
        received = list(pool.map(first_bytes, PATHS))
    heard.set()
    assert all(got.startswith(reasoning[path][0]) for path, got in zip(PATHS, received, strict=True))
    assert not rig.strong.seen


def behind(path, text):
    """An easy question behind a system prompt."""
    if path == CHAT:
        return {"prompt": [{"role": "system", "content": text}, user(EASY)]}
    return {"instructions" if path == RESPONSES else "system": text}


MANUAL = "Answer briefly, and say where in the manual you found it. " * 700  # 40 kB


def test_a_backend_that_cut_the_prompt_is_passed_over(rig):
    # Of the streams, only Messages gives its count before its text.
    ways = [*product(PATHS, [False]), (MESSAGES, True)]
    with Cases() as case:
        for (path, streamed), (text, count) in product(ways, [(MANUAL, 2050), (MANUAL * 5, 4096)]):
            with case(path, streamed, count):
                cut = says(path, streamed, usage=usage(path, count, 20))
                assert_moves_up(rig, cut, path, streamed, **behind(path, text))


def test_a_low_count_with_a_good_cause_is_not_taken_for_a_cut(start):
    rig = start(cheap={"accepts": {"images": True}}, **NEVER_SKIP)
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "AAAA" * 50_000}}
    counts = [
        *((path, usage(path, 7700, 20), behind(path, MANUAL)) for path in PATHS),
        (CHAT, None, behind(CHAT, MANUAL)),
        (MESSAGES, usage(MESSAGES, 9, 20) | {"cache_read_input_tokens": 9000}, {"system": MANUAL}),
        (MESSAGES, usage(MESSAGES, 9, 20) | {"cache_creation_input_tokens": 9000}, {"system": MANUAL}),
        (CHAT, usage(CHAT, 100, 20), {"prompt": [user([text_block(EASY), picture])]}),
    ]
    with Cases() as case:
        for path, count, fields in counts:
            rig.cheap.will(says(path, False, usage=count))
            with case(path, count):
                assert served_by(ask(rig, path, False, **fields)) == (200, "cheap")


SIGNED_CALL = tool_call("call_1") | {"extra_content": {"google": {"thought_signature": "sealed-by-cheap"}}}
ENCRYPTED = REASONING | {"encrypted_content": "sealed-by-cheap"}
RESULTS = {
    CHAT: {"role": "tool", "tool_call_id": "call_1", "content": "It is 42"},
    RESPONSES: {"type": "function_call_output", "call_id": "call_1", "output": "It is 42"},
    MESSAGES: user([{"type": "tool_result", "tool_use_id": "call_1", "content": "It is 42"}]),
}


def called(path, is_signed):
    """A reply that calls a tool, and the turns that a client makes of it."""
    if path == CHAT:
        calls = [SIGNED_CALL if is_signed else tool_call("call_1")]
        return chat_reply("tool_calls", tool_calls=calls), [assistant(None, tool_calls=calls)]
    if path == RESPONSES:
        items = [*[ENCRYPTED] * is_signed, FUNCTION_CALL]
        return responses_reply(*items), items
    blocks = [*[THINKING] * is_signed, TOOL_USE]
    return messages_reply(*blocks, stop="tool_use"), [assistant(blocks)]


@pytest.mark.parametrize("is_signed", [False, True])
def test_a_tool_loop_moves_up_without_the_reasoning_that_only_its_maker_can_read(rig, is_signed):
    with Cases() as case:
        for path, streamed in EVERY_WAY:
            call, turns = called(path, is_signed)
            empty = sending(next(iter(BOTCHES[path].values())), streamed)
            for name, fault in {"400": failure(400), "503": failure(503), "empty": empty}.items():
                rig.cheap.will(sending(call, streamed))
                ask(rig, path, streamed, tools=TOOLS[path])
                with case(name, path, streamed):
                    history = [user(EASY), *turns, RESULTS[path]]
                    assert_moves_up(rig, fault, path, streamed, history, tools=TOOLS[path])
                    assert (b"sealed-by-cheap" in rig.cheap.seen[-1].raw) == is_signed
                    sent = rig.strong.seen[-1].raw
                    assert b"sealed-by-cheap" not in sent and b"rs_1" not in sent
                    assert sent.count(b"call_1") == 2 and b"It is 42" in sent


def test_thinking_with_no_signature_is_not_sent_on(rig):
    unsigned = [THINKING | {"signature": ""}, {"type": "thinking", "thinking": "Hm."}]
    with Cases() as case:
        for block, streamed, how in product(unsigned, (False, True), ("routed", "falls back")):
            rig.cheap.will(sending(messages_reply(block, text_block("4")), streamed))
            ask(rig, MESSAGES, streamed)
            history = [user(EASY), assistant([block, text_block("4")])]
            with case(block, streamed, how):
                if how == "routed":
                    assert served_by(ask(rig, MESSAGES, streamed, [*history, user(HARD)])) == (200, "strong")
                else:
                    assert_moves_up(rig, failure(500), MESSAGES, streamed, [*history, user(EASY)])
                assert rig.strong.seen[-1].body["messages"][1] == assistant([text_block("4")])
        with case("a turn with nothing else, which Anthropic would refuse if it were left empty"):
            rig.ask([user(EASY), assistant(unsigned[:1]), user(HARD)], MESSAGES)
            sent = rig.strong.seen[-1]
            assert b'"thinking"' not in sent.raw and all(turn["content"] for turn in sent.body["messages"])


def test_the_references_own_thinking_goes_back_to_it_whole(rig):
    blocks = [THINKING | {"signature": "sealed-by-strong"}, text_block("Done")]
    rig.strong.will(sending(messages_reply(*blocks), False))
    rig.ask(HARD, MESSAGES)
    history = [user(HARD), assistant(blocks), user(HARD)]
    assert served_by(rig.ask(history, MESSAGES)) == (200, "strong")
    assert rig.strong.seen[-1].body["messages"] == history


def test_a_thread_stays_with_its_maker(rig):
    with Cases() as case:
        for (maker, first, later), streamed in product(
            [(rig.strong, HARD, EASY), (rig.cheap, EASY, HARD)], (False, True)
        ):
            made = f"msg_{maker.name}_{streamed}"
            maker.will(sending(messages_reply(text_block("4"), id=made), streamed))
            ask(rig, MESSAGES, streamed, first, model=maker.name, thread={"type": "create"})
            with case(maker.name, streamed):
                thread = {"type": "continue", "previous_message_id": made}
                assert served_by(ask(rig, MESSAGES, streamed, later, thread=thread)) == (200, maker.name)


def test_the_reference_is_a_fallback_even_of_a_more_accurate_backend(start):
    rig = start(reference="cheap", **NEVER_SKIP)
    with Cases() as case:
        for status, (path, streamed) in product((400, 503), EVERY_WAY):
            rig.strong.will(failure(status))
            with case(status, path, streamed):
                reply = ask(rig, path, streamed, HARD)
                assert served_by(reply) == (200, "cheap")
                assert reply.headers["x-proberoute-fallback-from"] == "strong"


def test_with_verify_the_references_twin_answers_when_it_is_down(start, tmp_path):
    save_probe(probe := planted_with_answers(), tmp_path / "probe")
    twin = {"head": "strong", "price": {"input": 11, "output": 22}}
    settings = {"verify": True, "policy": {"cost_weight": 300}, "reference": "strong", **NEVER_SKIP}
    rig = start(tmp_path / "probe", probe.predict, spare=twin, **settings)
    with Cases() as case:
        for how, (path, streamed) in product(("rejected", "failed", "no draft"), EVERY_WAY):
            if how != "no draft":
                rig.cheap.will(says(path, streamed, UNSURE) if how == "rejected" else failure(500))
            rig.strong.will(failure(503))
            with case(how, path, streamed):
                reply = ask(rig, path, streamed, TRAINING_HARD[0] if how == "no draft" else TOSS_UP)
                assert served_by(reply) == (200, "spare") and "Sorry" not in reply.text


def test_a_requests_own_fault_is_no_outage_even_for_its_own_key(start):
    echoes = ["credit balance", "insufficient_quota", "rate limit", "overloaded"]
    rig = start(keys=[f"{model} {words}" for model in ("auto", "cheap") for words in echoes] + ["other"])
    with Cases() as case:
        for model, words in product(("auto", "cheap"), echoes):
            refusal, own = failure(400, f"Invalid value: '{words}'"), key(f"{model} {words}")
            for path, streamed in EVERY_WAY:
                rig.cheap.will(refusal)
                rig.strong.will(*[refusal] * (model == "auto"))
                ask(rig, path, streamed, model=model, headers=own)
            with case(model, words):
                assert served_by(rig.ask(headers=key("other"))) == (200, "cheap")
                assert served_by(rig.ask(headers=own)) == (200, "cheap")


def test_one_keys_failures_open_a_breaker_for_that_key_alone(start):
    faults = {"500": failure(500), "429": failure(429), "403": failure(403), "dies": stream(DIE)}
    rig = start(keys=[*faults, "other"], faults={"skip_for_s": 3600})
    with Cases() as case:
        for name, fault in faults.items():
            with case(name):
                assert served_by(rig.ask(headers=key(name))) == (200, "cheap")
                for path, streamed in EVERY_WAY[:5]:
                    assert_moves_up(rig, fault, path, streamed, headers=key(name))
                assert served_by(rig.ask(headers=key("other"))) == (200, "cheap")
                assert served_by(rig.ask(headers=key(name))) == (200, "strong")


def test_failures_to_connect_open_the_breaker_for_every_key(start):
    rig = start(keys=["one", "two"], cheap={"base_url": closed_port_url()}, faults={"skip_for_s": 3600})
    for name in ["one"] * 5 + ["two"] * 3:
        assert served_by(rig.ask(headers=key(name))) == (200, "strong")
    assert rig.metric("attempts_total", backend="cheap") == 5


@pytest.fixture
def judge(loop):
    """Calls only the strong backend's answer right."""
    backend = loop.backend("judge")

    def verdict(request):
        shown = json.loads(backend.seen[-1].body["messages"][1]["content"])
        return says(CHAT, False, f"VERDICT: {'A' if shown['answer_a'] == 'strong' else 'B'}")(request)

    backend.will(*[verdict] * 1000)
    yield backend
    loop.run(backend.stop())


def test_a_retreat_outlasts_a_change_of_price(start, judge):
    def settings(judge_price=3):
        price = {"input": judge_price, "output": 3}
        own = {"name": "judge", "base_url": judge.url, "model": "judge-model", "price": price}
        checks = {"rate": 1, "daily_cap_usd": 1000, "judge": own}
        return {"spot_checks": checks, "policy": {"max_quality_loss": 0.05}}

    first = start(**settings())
    checking = start(beside=first, **settings())
    for _ in range(25):
        checking.ask()
    eventually(lambda: checking.metric("spot_checks_total", result="judged") == 25)
    checking.close()  # which stores its findings; a rig has no timer that would
    rig = start(beside=first, **settings())
    assert route_of(rig.ask()) == ("strong", "retreat")
    changes = {
        "cheap": {"cheap": {"price": {"input": 1.05, "output": 2}}, **settings()},
        "cached": {"cheap": {"price": {"input": 1, "output": 2, "cached_input": 0.1}}, **settings()},
        "reference": {"strong": {"price": {"input": 12, "output": 24}}, **settings()},
        "judge": settings(judge_price=4),
    }
    with Cases() as case:
        for name, changed in changes.items():
            rig.reload(**changed)
            with case(name):
                assert route_of(rig.ask()) == ("strong", "retreat")
        with case("a restart"):
            assert route_of(start(beside=rig, **changes["cheap"]).ask()) == ("strong", "retreat")
    rig.reload(cheap={"model": "newer"}, **settings())
    assert route_of(rig.ask()) == ("cheap", "routed")


def test_a_slow_tool_call_that_turns_out_broken_moves_up(rig, monkeypatch):
    monkeypatch.setattr("proberoute.backends.attempt.HOLD_S", 0.1)
    _, events = BOTCHES[CHAT]["half a call"]
    assert_moves_up(rig, stream(*events[:2], 0.3, *events[2:]), CHAT, True, tools=TOOLS[CHAT])


def test_a_backend_that_is_dearer_and_weaker_than_the_reference_is_no_fallback(start):
    rig = start(spare={"head": "cheap", "price": {"input": 50, "output": 50}})
    rig.cheap.will(failure(500))
    assert route_of(rig.ask()) == ("strong", "fallback") and not rig.spare.seen
