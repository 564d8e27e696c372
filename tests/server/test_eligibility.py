"""A request never goes where it cannot fit or be understood."""

import pytest

from tests.server.mock_backend import failure
from tests.server.rig import EASY, HARD, assistant, request_body, route_of, user

LONG_HISTORY = [user("word " * 4000), assistant("Noted."), user(EASY)]
IMAGES = {
    "/chat/completions": user([{"type": "image_url", "image_url": {"url": "data:,"}}]),
    "/responses": user([{"type": "input_image", "image_url": "data:,"}]),
    "/messages": user(
        [{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {}}]}]
    ),
}


def test_a_long_history_or_a_large_output_budget_moves_up(start):
    rig = start(cheap={"context_window": 4096})
    assert route_of(rig.ask(LONG_HISTORY)) == ("strong", "too_long")
    assert route_of(rig.ask(max_tokens=4096)) == ("strong", "too_long")
    assert route_of(rig.ask(tools=[{"description": "word " * 4000}])) == ("strong", "too_long")
    assert route_of(rig.ask(max_tokens=1000)) == ("cheap", "routed")


@pytest.mark.parametrize("text", ["17.25,3,980\n" * 500, "鬱蒼たる森" * 700], ids=["numbers", "Japanese"])
def test_text_of_many_tokens_to_the_byte_moves_up_sooner(start, text):
    rig = start(cheap={"context_window": 4096})
    assert route_of(rig.ask([user(text), assistant("Noted."), user(EASY)])) == ("strong", "too_long")
    assert route_of(rig.ask([user("word " * 2100), assistant("Noted."), user(EASY)])) == ("cheap", "routed")


def test_text_of_many_bytes_to_the_token_is_not_refused(start):
    rig = start(strong={"context_window": 4096})
    assert rig.ask("भारत सरकार " * 1500, model="strong").status_code == 200
    screenshot = {"type": "computer_screenshot", "image_url": "data:image/png;base64," + "A" * 10**5}
    turns = [{"type": "computer_call_output", "output": screenshot}]
    assert rig.ask(turns, "/responses", model="strong").status_code == 200


def test_a_prompt_that_nearly_fills_the_reference_does_not_go_cheap(start):
    rig = start(strong={"context_window": 6000})
    assert route_of(rig.ask([*LONG_HISTORY[:2], user(HARD)])) == ("strong", "routed")


def test_a_well_known_models_window_is_known(start):
    rig = start(cheap={"model": "gpt-4"})
    assert route_of(rig.ask(max_tokens=10_000)) == ("strong", "too_long")


def test_a_prompt_that_fits_nowhere_is_refused(start):
    rig = start(cheap={"context_window": 1000}, strong={"context_window": 2000})
    error = rig.ask(LONG_HISTORY).json()["error"]
    assert (error["code"], "'strong' is 2000" in error["message"]) == ("context_length_exceeded", True)
    assert not rig.cheap.seen + rig.strong.seen


def test_a_prompt_that_may_just_fit_goes_to_the_largest_window(start):
    rig = start(cheap={"context_window": 1000}, strong={"context_window": 5100})
    assert route_of(rig.ask(LONG_HISTORY)) == ("strong", "too_long")


def test_a_backend_that_says_the_prompt_is_too_long_hands_it_up(rig):
    rig.cheap.will(failure(400, "This model's maximum context length is 4096 tokens."))
    assert route_of(rig.ask(LONG_HISTORY)) == ("strong", "fallback")


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_anywhere_in_the_history_needs_a_backend_that_sees(start, path):
    history = [IMAGES[path], assistant("A cat."), user(EASY)]
    assert route_of(start().ask(history, path)) == ("strong", "unsupported")
    assert route_of(start(cheap={"model": "gpt-4o-mini"}).ask(history, path)) == ("cheap", "routed")
    refused = start(strong={"accepts": {"images": False}}, cheap={"accepts": {"images": False}}).ask(
        history, path
    )
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "unsupported_feature")


@pytest.mark.parametrize(
    ("feature", "fields"),
    [
        ("tools", {"tools": [{"type": "function"}]}),
        ("json_schema", {"response_format": {"type": "json_schema"}}),
        ("json_schema", {"text": {"format": {"type": "json_schema"}}}),
        ("logprobs", {"logprobs": True}),
        ("n", {"n": 2}),
        ("stop", {"stop": ["\n"]}),
    ],
)
def test_a_backend_is_spared_what_it_does_not_accept(start, feature, fields):
    rig = start(cheap={"accepts": {feature: False}})
    assert route_of(rig.ask(**fields)) == ("strong", "unsupported")
    assert rig.ask(model="cheap", **fields).status_code == 400
    assert route_of(rig.ask()) == ("cheap", "routed")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/chat/completions", {"web_search_options": {}}),
        ("/responses", {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}),
        ("/responses", {"prompt": {"id": "pmpt_1"}}),
        ("/messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ],
)
def test_a_providers_own_tools_stay_at_the_references_host(start, path, fields):
    rig = start()
    body = request_body(path=path) | fields
    assert route_of(rig.post(path, json=body)) == ("strong", "unsupported")
    one_host = start(cheap={"base_url": rig.strong.url}, strong={"base_url": rig.strong.url})
    assert route_of(one_host.post(path, json=body)) == ("cheap", "routed")


def test_a_request_that_no_backend_can_be_asked_is_refused(start):
    rig = start(cheap={"apis": None}, strong={"apis": ["chat", "messages"]})
    assert rig.ask(path="/responses", background=True).json()["error"]["code"] == "unsupported_api"
    assert not rig.cheap.seen + rig.strong.seen
