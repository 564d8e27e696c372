"""Ways in which one provider differs from another, which a client of the reference must not notice."""

import pytest

from proberoute.router import config, known
from tests.server import replies
from tests.server.cases import chat_reply, messages_reply, text_block
from tests.server.mock_backend import answer, failure, stream
from tests.server.replies import DONE, chunk
from tests.server.rig import route_of

SCHEMA = {"type": "json_schema", "schema": {}}


@pytest.mark.parametrize("streams", [False, True])
def test_an_answer_that_the_backend_aborted_falls_back(rig, streams):
    aborted = replies.completion("")
    aborted["choices"][0]["finish_reason"] = "abort"
    rig.cheap.will(stream(chunk(role="assistant"), chunk("abort"), DONE) if streams else answer(aborted))
    assert route_of(rig.ask(stream=streams)) == ("strong", "fallback")


def test_a_stream_aborted_half_way_ends_in_an_error(rig):
    rig.cheap.will(stream(chunk(content="Half"), chunk("abort"), DONE))
    assert rig.ask(stream=True).text.strip().splitlines()[-1].startswith('data: {"error"')


@pytest.mark.parametrize(
    "message", ["`temperature` is deprecated for this model.", "This response_format type is unavailable now"]
)
def test_a_parameter_that_only_the_cheap_model_refuses_moves_the_request_up(rig, message):
    rig.cheap.will(failure(400, message))
    assert route_of(rig.ask()) == ("strong", "fallback")


def test_a_schema_does_not_go_to_a_host_that_would_ignore_it(start, monkeypatch):
    monkeypatch.setattr(config, "known_host", lambda _: known.known_host("https://api.anthropic.com"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    rig = start()
    rig.cheap.will(answer(messages_reply(text_block("{}"))[0]), answer(chat_reply(content="{}")[0]))
    assert route_of(rig.ask(response_format=SCHEMA)) == ("strong", "unsupported")
    assert route_of(rig.ask(path="/messages", output_config={"format": SCHEMA})) == ("cheap", "routed")
    rig.reload(cheap={"accepts": {"json_schema": True}})
    assert route_of(rig.ask(response_format=SCHEMA)) == ("cheap", "routed")


def test_a_404_from_a_base_url_with_no_version_says_so(rig):
    rig.reload(strong={"base_url": rig.strong.url.removesuffix("/v1")})
    rig.strong.will(answer(b"Not found", 404))
    assert "may lack /v1" in rig.ask(model="strong").text
