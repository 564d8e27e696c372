"""A backend's error reaches the client whole, with a status that says whose fault it was."""

from itertools import product

import pytest

from tests.server import replies
from tests.server.cases import EVERY_WAY, MESSAGES, NEVER_SKIP, RESPONSES, Cases, key, served_by
from tests.server.mock_backend import answer, failure, stream
from tests.server.replies import PATHS, STREAMED, data, named
from tests.server.rig import CHAT, HARD

WORDS = "The backend's own words"
LAST_RESORTS = [{"model": "strong"}, {"prompt": HARD}]  # pinned, and routed to the reference


def failed(code):
    error = {"code": code, "message": WORDS}
    response = replies.response() | {"status": "failed", "output": [], "usage": None, "error": error}
    return named("response.failed", response=response)


CLIENTS_FAULTS = [
    *(
        (RESPONSES, failed(code))
        for code in (
            "content_policy_violation",
            "image_content_policy_violation",
            "bio_policy",
            "invalid_prompt",
            "context_length_exceeded",
            "failed_to_download_image",
        )
    ),
    (RESPONSES, named("error", error={"type": "invalid_request_error", "code": "new", "message": WORDS})),
    (CHAT, data({"error": {"type": "invalid_request_error", "code": None, "message": WORDS}})),
    (CHAT, data({"error": {"type": None, "code": "content_filter", "message": WORDS}})),
    (CHAT, data({"error": {"type": "BadRequestError", "code": 400, "message": WORDS}})),
    (MESSAGES, named("error", error={"type": "invalid_request_error", "message": WORDS})),
]
RATE_LIMITS = [
    (RESPONSES, failed("too_many_requests")),
    (RESPONSES, failed("rate_limit_exceeded")),
    (RESPONSES, named("error", code="too_many_requests", message=WORDS)),
    (RESPONSES, named("error", error={"type": "too_many_requests", "code": "no_capacity", "message": WORDS})),
    (CHAT, data({"error": {"type": "too_many_requests", "message": WORDS}})),
    (CHAT, data({"error": {"code": "429", "message": WORDS}})),
    (CHAT, data({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": WORDS}})),
    (MESSAGES, named("error", error={"type": "rate_limit_error", "message": WORDS})),
]
OUTAGES = [
    (RESPONSES, failed("server_error")),
    (CHAT, data({"error": {"type": "server_error", "message": WORDS}})),
    (MESSAGES, named("error", error={"type": "overloaded_error", "message": WORDS})),
]


@pytest.fixture
def rig(start):
    return start(**NEVER_SKIP)


def opens_then(path, *events):
    return stream(STREAMED[path]()[0], *events)


def test_the_clients_fault_in_a_stream_is_a_4xx_or_the_event_itself(rig):
    with Cases() as case:
        for (at, (path, event)), fields in product(enumerate(CLIENTS_FAULTS), LAST_RESORTS):
            rig.strong.will(opens_then(path, event))
            with case(at, path, *fields):
                reply = rig.ask(path=path, stream=True, **fields)
                assert reply.status_code in (200, 400, 403, 422)  # none of which the SDKs retry
                assert event in reply.content if reply.status_code == 200 else WORDS in reply.text


def test_the_clients_faults_in_streams_do_not_mark_a_backend_as_down(start):
    rig = start(faults={"skip_after_failures": 1})
    for path, event in CLIENTS_FAULTS:
        rig.cheap.will(opens_then(path, event))
        rig.ask(path=path, stream=True, model="cheap")
        assert served_by(rig.ask()) == (200, "cheap"), event


@pytest.mark.parametrize(("errors", "statuses"), [(RATE_LIMITS, [429]), (OUTAGES, range(500, 600))])
def test_an_error_that_is_worth_a_retry_gets_a_status_that_the_sdks_retry(rig, errors, statuses):
    with Cases() as case:
        for (at, (path, event)), fields in product(enumerate(errors), LAST_RESORTS):
            rig.strong.will(opens_then(path, event))
            with case(at, path, *fields):
                reply = rig.ask(path=path, stream=True, **fields)
                assert reply.status_code in statuses
                assert WORDS in reply.json()["error"]["message"]


def test_any_error_in_a_cheaper_backends_stream_before_its_text_moves_up(rig):
    with Cases() as case:
        for at, (path, event) in enumerate(CLIENTS_FAULTS + RATE_LIMITS + OUTAGES):
            rig.cheap.will(opens_then(path, event))
            with case(at, path):
                reply = rig.ask(path=path, stream=True)
                assert served_by(reply) == (200, "strong") and WORDS not in reply.text


def test_an_error_event_and_the_failed_response_after_it_both_arrive(rig):
    with Cases() as case:
        for code, model, pause_s in product(("server_error", "invalid_prompt"), ("auto", "cheap"), (0, 0.05)):
            before = [*STREAMED[RESPONSES]()[:2], named("error", code=code, message=WORDS)]
            rig.cheap.will(stream(*before, pause_s, failed(code)))
            with case(code, model, pause_s):
                reply = rig.ask(path=RESPONSES, stream=True, model=model)
                assert reply.content.count(b"event: response.failed") == 1
                assert reply.content == b"".join([*before, failed(code)])
        with case("before any text, where a status will do too"):
            error = named("error", code="invalid_prompt", message=WORDS)
            rig.strong.will(opens_then(RESPONSES, error, failed("invalid_prompt")))
            reply = rig.ask(HARD, RESPONSES, stream=True)
            assert reply.status_code in (200, 400)
            assert reply.status_code == 400 or reply.content.endswith(error + failed("invalid_prompt"))
    assert len(rig.strong.seen) == 1


def test_an_error_of_any_json_shape_arrives_whole(rig):
    long = "You exceeded your current quota, please check your plan and billing details. " * 8
    retry = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}
    error = {"code": 429, "message": long, "status": "RESOURCE_EXHAUSTED", "details": [retry]}
    bodies = {
        "Gemini": (429, [{"error": error}]),
        "FastAPI": (422, {"detail": [{"msg": long}, {"input": "37s"}]}),
        "Mistral": (400, {"object": "error", "message": long, "param": "37s"}),
        "a string": (400, {"error": long + "37s"}),
    }
    with Cases() as case:
        for (name, (status, body)), (path, streamed) in product(bodies.items(), EVERY_WAY):
            rig.strong.will(answer(body, status, {"retry-after": "37"}))
            with case(name, path, streamed):
                reply = rig.ask(HARD, path, stream=streamed)
                assert (reply.status_code, reply.headers["retry-after"]) == (status, "37")
                assert long in reply.text and "37s" in reply.text and reply.json()


def test_usage_is_relayed_to_a_client_that_asked_in_either_way(rig):
    requests = [
        ({"usage": {"include": True}}, 1),
        ({"usage": {"include": True}, "stream_options": {"include_obfuscation": False}}, 1),
        ({"stream_options": {"include_usage": True}}, 1),
        ({"usage": {"include": False}}, 0),
        ({"usage": "yes"}, 0),
        ({}, 0),
    ]
    with Cases() as case:
        for (fields, count), model in product(requests, ("auto", "strong")):
            with case(fields, model):
                reply = rig.ask(stream=True, model=model, **fields)
                assert (reply.status_code, reply.content.count(replies.usage_chunk())) == (200, count)


def test_cache_affinity_headers_are_sent_on_to_every_backend_tried(rig):
    with Cases() as case:
        for name, path in product(
            ("x-session-id", "x-session-affinity", "x-grok-conv-id", "session_id"), PATHS
        ):
            rig.cheap.will(failure(500))
            with case(name, path):
                rig.ask(path=path, stream=path == RESPONSES, headers={name: "abc"})
                assert [each.seen[-1].headers.get(name) for each in (rig.cheap, rig.strong)] == ["abc"] * 2


def test_headers_that_name_the_client_or_choose_an_account_are_not_sent_on(start):
    rig = start(keys=["private"])
    names = ["api-key", "x-goog-api-key", "cookie", "proxy-authorization", "openai-organization"]
    headers = dict.fromkeys([*names, "openai-project"], "private") | {"authorization": "Bearer private"}
    for path, streamed in EVERY_WAY:
        assert rig.ask(path=path, stream=streamed, headers=headers | key("private")).status_code == 200
        assert [name for name, value in rig.cheap.seen[-1].headers.items() if "private" in value] == []
