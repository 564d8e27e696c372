from dataclasses import asdict

import pytest

from tests.server.replies import PATHS
from tests.server.rig import CHAT, EASY, HARD, closed_port_url, request_body, route_of, user


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_easy_prompts_go_cheap_and_hard_ones_strong(rig, path, stream):
    assert route_of(rig.ask(EASY, path, stream=stream)) == ("cheap", "routed")
    assert route_of(rig.ask(HARD, path, stream=stream)) == ("strong", "routed")
    assert [seen.body["model"] for seen in rig.cheap.seen + rig.strong.seen] == [
        "cheap-model",
        "strong-model",
    ]


def test_route_decides_as_the_python_api_does_while_backends_are_down(start):
    rig = start(cheap={"base_url": closed_port_url()}, strong={"base_url": closed_port_url()})
    decision = rig.post("/route", json={"messages": [user(EASY)]}).json()
    expected = rig.router.route(EASY)
    assert (decision["backend"], decision["reason"]) == (expected.backend, expected.reason)
    assert decision["candidates"] == [pytest.approx(asdict(candidate)) for candidate in expected.candidates]
    assert rig.get("/healthz").status_code == rig.get("/readyz").status_code == 200


def test_the_references_model_id_is_routed_and_a_name_pins(rig):
    assert route_of(rig.ask(EASY, model="strong-model")) == ("cheap", "routed")
    assert route_of(rig.ask(EASY, model="strong")) == ("strong", "pinned")
    assert route_of(rig.ask(HARD, model="cheap")) == ("cheap", "pinned")


def test_another_model_is_never_swapped(start):
    refused = start().ask(model="other")
    assert (refused.status_code, refused.json()["error"]["code"]) == (404, "model_not_found")

    rig = start(passthrough="strong", strong={"params": {"seed": 1}, "drop": ["temperature"]})
    assert route_of(rig.ask(model="other", temperature=0.5)) == ("strong", "passthrough")
    assert rig.strong.seen[0].body == request_body(model="other", temperature=0.5)


def test_both_sdks_list_the_models(rig):
    names = ["auto", "cheap", "strong", "strong-model"]
    assert [model.id for model in rig.openai.models.list()] == names
    assert [model.id for model in rig.anthropic.models.list()] == names
    assert rig.openai.models.retrieve("auto").id == "auto"
    assert rig.get("/v1/models/other").status_code == 404


@pytest.mark.parametrize("prefix", ["", "/v1/", "/v1/v1", "/openai/v1", "/openai/deployments/chat"])
def test_any_usual_spelling_of_the_base_url_works(rig, prefix):
    assert rig.http.post(rig.root + prefix + CHAT, json=request_body()).status_code == 200


def test_every_metric_is_declared_before_the_first_request(rig):
    def families():
        return {line for line in rig.get("/metrics").text.splitlines() if line.startswith("# TYPE")}

    before = families()
    rig.ask()
    assert families() == before
    for name in ("requests_total", "cost_usd_total", "reference_cost_usd_total"):
        assert f"# TYPE proberoute_{name} counter" in before
    assert rig.metric("requests_total", backend="cheap", reason="routed", status="200") == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b'{"temperature": NaN}', "not a finite number"),
        (b'{"temperature": 1e999}', "not a finite number"),
        (b"[]", "JSON object"),
        (b"{}", "`messages`"),
        (b'{"messages": []}', "`messages`"),
        (b'{"messages": "hi"}', "`messages`"),
        (b'{"messages": ["hi"]}', "messages[0]"),
        (b'{"messages": [{"content": "hi"}]}', "`role`"),
        (b'{"messages": [{"role": "user", "content": 7}]}', "messages[0].content"),
        (b'{"model": 7, "messages": [{"role": "user", "content": "hi"}]}', "`model`"),
    ],
)
def test_bad_input_gets_one_message_in_openais_shape(rig, content, words):
    for path in (CHAT, "/route"):
        response = rig.post(path, content=content)
        assert response.status_code == 400
        assert response.headers["x-proberoute-request-id"]
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}
        assert words in response.json()["error"]["message"]
    assert not rig.cheap.seen + rig.strong.seen


def test_errors_on_the_messages_api_have_anthropics_shape_too(rig):
    body = rig.post("/messages", json={}).json()
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")


def test_unknown_paths_and_methods_are_named(rig):
    assert rig.get("/v1/nothing").json()["error"]["code"] == "unknown_url"
    assert (rig.get("/v1" + CHAT).status_code, rig.get("/v1" + CHAT).headers["allow"]) == (405, "POST")
    assert "`input`" in rig.post("/responses", json={"model": "auto"}).json()["error"]["message"]
