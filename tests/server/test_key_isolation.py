"""A client key reaches only its own state, by every path and field."""

from itertools import product

import pytest

from tests.server.cases import (
    EVERY_WAY,
    MESSAGES,
    NEVER_SKIP,
    RESPONSES,
    Cases,
    chat_reply,
    key,
    messages_reply,
    output_text,
    responses_reply,
    sending,
    served_by,
    text_block,
)
from tests.server.mock_backend import failure
from tests.server.rig import CHAT, EASY, HARD, assistant, request_body, user

SETTINGS = {"keys": ["owner", "other"], "passthrough": "strong", **NEVER_SKIP}
MODELS = ["auto", "cheap", "strong", "passed-through"]

REASONING = {"type": "reasoning", "id": "rs_owned", "summary": []}
CODE_RUN = {"type": "code_interpreter_call", "id": "ci_owned", "container_id": "cntr_owned"}
MADE = {
    RESPONSES: responses_reply(REASONING, CODE_RUN, output_text("Secret", "msg_owned"), id="resp_owned"),
    MESSAGES: messages_reply(text_block("Secret"), id="msg_thread", container={"id": "container_owned"}),
    CHAT: chat_reply(content="Secret", audio={"id": "audio_owned", "data": "AAAA", "transcript": "Secret"}),
}
REFERENCE = {"type": "item_reference", "id": "msg_owned"}
NAMING = {
    "previous_response_id": (RESPONSES, {"previous_response_id": "resp_owned"}),
    "item_reference": (RESPONSES, {"input": [REFERENCE, user(EASY)]}),
    "a reference with no type": (RESPONSES, {"input": [{"id": "msg_owned"}, user(EASY)]}),
    "a reference with a role": (RESPONSES, {"input": [REFERENCE | {"role": "user"}, user(EASY)]}),
    "a reference far back": (
        RESPONSES,
        {"input": [REFERENCE, *[user(EASY), assistant("4")] * 300, user(EASY)]},
    ),
    "stored reasoning": (RESPONSES, {"input": [REASONING, user(EASY)]}),
    "a tool's container": (RESPONSES, {"tools": [{"type": "code_interpreter", "container": "cntr_owned"}]}),
    "thread": (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_thread"}}),
    "container": (MESSAGES, {"container": "container_owned"}),
    "a container as an object": (MESSAGES, {"container": {"id": "container_owned"}}),
    "audio": (CHAT, {"messages": [user(EASY), assistant(None, audio={"id": "audio_owned"}), user(EASY)]}),
}


@pytest.fixture(autouse=True)
def no_wait_for_other_replicas(monkeypatch):
    monkeypatch.setattr("proberoute.engine.conversations.STATE_PATIENCE_S", 0.01)


@pytest.fixture
def rig(start):
    return start(**SETTINGS)


def make_state(rig, streamed=False, model="strong"):
    for path, reply in MADE.items():
        rig.strong.will(sending(reply, streamed))
        fields = {"thread": {"type": "create"}} if path == MESSAGES else {}
        assert rig.ask(HARD, path, key("owner"), model=model, stream=streamed, **fields).status_code == 200


def assert_hidden(rig, send):
    asked = len(rig.cheap.seen + rig.strong.seen)
    assert send(key("other")).status_code == 404
    assert len(rig.cheap.seen + rig.strong.seen) == asked


def naming(rig, name, **more):
    path, fields = NAMING[name]
    return lambda headers: rig.ask(EASY, path, headers, **fields, **more)


@pytest.mark.parametrize(("streamed", "made_with"), [(False, "auto"), (True, "passed-through")])
def test_another_keys_state_is_a_404_whatever_names_it(rig, streamed, made_with):
    make_state(rig, streamed, made_with)
    with Cases() as case:
        for name, model in product(NAMING, MODELS):
            with case(name, model):
                assert_hidden(rig, naming(rig, name, model=model, stream=streamed))
        for name in NAMING:
            with case(name, "its owner"):
                status, backend = served_by(naming(rig, name, model=made_with)(key("owner")))
                assert status == 200 and (backend == "strong" or "reasoning" in name)  # it can be left out


def test_another_keys_state_is_a_404_on_every_path(rig):
    make_state(rig)
    calls = [
        ("GET", "/responses/resp_owned", None),
        ("GET", "/responses/resp%5Fowned", None),
        ("GET", "/responses/resp_owned/input_items", None),
        ("POST", "/responses/resp_owned/cancel", {}),
        ("DELETE", "/responses/resp_owned", None),
    ]
    for (path, name), model in product(
        [
            ("/responses/input_tokens", "previous_response_id"),
            ("/responses/compact", "previous_response_id"),
            ("/responses/compact", "item_reference"),
            ("/messages/count_tokens", "thread"),
        ],
        MODELS,
    ):
        api, fields = NAMING[name]
        calls.append(("POST", path, request_body(EASY, api, model=model, **fields)))
    with Cases() as case:
        for method, path, body in calls:
            with case(method, path, body and body["model"]):
                asked = len(rig.cheap.seen + rig.strong.seen)
                reply = rig.http.request(method, f"{rig.root}/v1{path}", json=body, headers=key("other"))
                assert (reply.status_code, len(rig.cheap.seen + rig.strong.seen)) == (404, asked)


def test_state_of_ones_own_does_not_carry_anothers_with_it(rig):
    make_state(rig)
    rig.strong.will(sending(responses_reply(output_text("Mine", "msg_mine"), id="resp_mine"), False))
    rig.ask(HARD, RESPONSES, key("other"))
    mine = REFERENCE | {"id": "msg_mine"}
    with Cases() as case:
        for fields in (
            {"previous_response_id": "resp_mine", "input": [REFERENCE, user(EASY)]},
            {"previous_response_id": "resp_owned", "input": [mine, user(EASY)]},
            {"input": [REFERENCE, mine, user(EASY)]},
            {"input": [mine, REFERENCE, user(EASY)]},
        ):
            with case(fields):
                assert_hidden(rig, lambda headers, fields=fields: rig.ask(EASY, RESPONSES, headers, **fields))


def test_a_restart_does_not_open_a_keys_state_to_others(rig, start):
    make_state(rig)
    restarted = start(beside=rig, **SETTINGS)
    with Cases() as case:
        for name in ("previous_response_id", "item_reference", "thread"):
            with case(name):
                assert_hidden(restarted, naming(restarted, name, model="strong"))
                assert served_by(naming(restarted, name)(key("owner"))) == (200, "strong")


def test_state_from_before_the_gateway_goes_to_the_reference_or_the_backend_named(rig):
    with Cases() as case:
        for name, model, backend in [
            ("previous_response_id", "auto", "strong"),
            ("previous_response_id", "cheap", "cheap"),
            ("item_reference", "auto", "strong"),
            ("thread", "auto", "strong"),
        ]:
            with case(name, model):
                assert served_by(naming(rig, name, model=model)(key("other"))) == (200, backend)


def test_backends_that_give_everyone_the_same_ids_still_serve_every_key(rig):
    for name in ("owner", "other"):
        rig.ask(HARD, RESPONSES, key(name))
    for name in ("owner", "other"):
        reply = rig.ask(EASY, RESPONSES, key(name), previous_response_id="resp_1")
        assert served_by(reply) == (200, "strong")


def test_an_idempotency_key_is_scoped_to_its_client_and_still_marks_a_retry(rig):
    def key_sent(client, value, path, body):
        headers = key(client) | {"idempotency-key": value}
        assert rig.post(path, json=body, headers=headers).status_code == 200
        return rig.strong.seen[-1].headers["idempotency-key"]

    requests = [
        (path, request_body(HARD, path, stream=streamed, model=model))
        for (path, streamed), model in zip(EVERY_WAY, ["auto", "strong", "passed-through"] * 2, strict=True)
    ]
    with Cases() as case:
        for path, body in [*requests, ("/embeddings", {"model": "passed-through", "input": "a"})]:
            with case(path, body["model"]):
                first = key_sent("owner", "once", path, body)
                assert key_sent("owner", "once", path, body) == first
                assert key_sent("owner", "twice", path, body) != first
                assert key_sent("other", "once", path, body) != first
                assert key_sent("other", first, path, body) != first


def test_each_attempt_has_its_own_idempotency_key(rig):
    with Cases() as case:
        for path, streamed in EVERY_WAY:
            rig.cheap.will(failure(500))
            with case(path, streamed):
                rig.ask(EASY, path, key("owner") | {"idempotency-key": "once"}, stream=streamed)
                first, second = (each.seen[-1].headers["idempotency-key"] for each in (rig.cheap, rig.strong))
                assert first != second
