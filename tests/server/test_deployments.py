"""One backend at several places."""

import pytest

from tests.server import replies
from tests.server.mock_backend import answer, failure
from tests.server.rig import EASY, HARD, assistant, route_of, user


@pytest.fixture
def twin(loop):
    backend = loop.backend("twin")
    yield backend
    loop.run(backend.stop())


@pytest.fixture
def rig(start, twin, monkeypatch):
    monkeypatch.setenv("US_KEY", "us-key")
    monkeypatch.setenv("EU_KEY", "eu-key")
    return start(
        strong={"api_key_env": "US_KEY", "deployments": [{"base_url": twin.url, "api_key_env": "EU_KEY"}]}
    )


def test_they_share_the_load_each_with_its_own_key(rig, twin):
    for number in range(20):
        rig.ask(HARD, model="strong")
        rig.ask(f"Question {number}", model="strong")
    assert min(len(twin.seen), len(rig.strong.seen)) >= 14
    assert {seen.headers["authorization"] for seen in twin.seen} == {"Bearer eu-key"}


def test_a_conversation_stays_where_it_began(rig, twin):
    def place(turns):
        return rig.ask(turns, model="strong").json()["choices"][0]["message"]["content"]

    for number in range(8):
        turns = [user(f"Question {number}")]
        first = place(turns)
        assert place([*turns, assistant("Hm."), user("And?")]) == first


def test_they_fail_over_to_each_other_first_even_when_pinned(rig, twin):
    rig.strong.will(*[failure(503)] * 4)
    for model in ("strong", "strong", "auto", "auto"):
        assert route_of(reply := rig.ask(HARD, model=model))[0] == "strong" and '"twin"' in reply.text


def test_stored_state_goes_only_to_the_account_that_has_it(rig, twin):
    rig.strong.will(failure(503))
    twin.will(answer(replies.response(response_id="resp_eu")), failure(503))
    while not twin.seen:
        rig.ask(EASY, "/responses", model="strong")
    asked = len(rig.strong.seen)
    assert rig.ask(EASY, "/responses", previous_response_id="resp_eu").status_code == 503
    assert rig.get("/v1/responses/resp_eu").json() == {"served_by": "twin"}
    assert len(rig.strong.seen) == asked
