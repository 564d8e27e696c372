"""What a new config does to open requests, conversations and metrics."""

import threading

import pytest

from proberoute.probes.errors import ConfigError, EncoderUnavailableError
from tests.server import replies
from tests.server.mock_backend import answer, stream
from tests.server.replies import DONE, chunk, tool_call
from tests.server.rig import EASY, HARD, assistant, closed_port_url, route_of, user

SEALED = {"type": "reasoning", "encrypted_content": "sealed"}
FOLLOW_UPS = [
    {"prompt": HARD, "previous_response_id": "resp_1"},
    {"prompt": [{"type": "item_reference", "id": "msg_1"}, user(HARD)]},
]


def make_state(rig):
    rig.cheap.will(answer(replies.response(before=[SEALED])))
    assert route_of(rig.ask(EASY, "/responses")) == ("cheap", "routed")


def test_an_open_stream_ends_under_the_old_config_and_is_counted_with_the_new(rig):
    finish = threading.Event()
    rig.cheap.will(stream(chunk(content="Hi"), finish, chunk("stop"), DONE))
    with rig.open_stream() as old:
        rig.reload(cheap={"model": "newer"})
        assert rig.metric("requests_in_flight") == 1
        rig.ask()
        finish.set()
        assert old.read().endswith(DONE)
    assert [seen.body["model"] for seen in rig.cheap.seen] == ["cheap-model", "newer"]
    assert rig.metric("requests_total", status="200") == 2


@pytest.mark.parametrize("follow_up", FOLLOW_UPS)
def test_state_stays_with_its_backend_through_a_reload(rig, follow_up):
    make_state(rig)
    rig.reload(cheap={"timeout_s": 5})
    assert route_of(rig.ask(path="/responses", **follow_up)) == ("cheap", "backend_state")


@pytest.mark.parametrize("follow_up", FOLLOW_UPS)
@pytest.mark.parametrize("change", ["removed", "moved"])
def test_state_whose_backend_is_gone_goes_nowhere_else(rig, follow_up, change):
    make_state(rig)
    rig.reload(
        cheap={"name": "other", "head": "cheap"} if change == "removed" else {"base_url": rig.strong.url}
    )
    response = rig.ask(path="/responses", **follow_up)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "state_backend_gone")
    assert (len(rig.cheap.seen), rig.strong.seen) == (1, [])


def test_a_tool_loop_whose_backend_is_gone_is_routed_afresh(rig):
    rig.cheap.will(answer(replies.completion(None, tool_calls=[tool_call("call_1")])))
    rig.ask()
    rig.reload(cheap={"name": "other", "head": "cheap"})
    result = {"role": "tool", "tool_call_id": "call_1", "content": "4"}
    history = [user(EASY), assistant(None, tool_calls=[tool_call("call_1")]), result]
    assert route_of(rig.ask(history)) == ("other", "routed")
    assert 'proberoute_backend_up{backend="cheap"}' not in rig.get("/metrics").text


def test_an_encoder_server_that_is_down_allows_a_start_but_not_a_reload(start):
    down = {"base_url": closed_port_url()}
    assert route_of(start(predict=None, encoder=down).ask()) == ("strong", "encoder_error")
    rig = start(predict=None)
    with pytest.raises(EncoderUnavailableError):
        rig.reload(encoder=down)
    assert route_of(rig.ask()) == ("cheap", "routed")


def test_a_reload_cannot_move_the_store(rig, tmp_path):
    with pytest.raises(ConfigError, match="restart"):
        rig.reload(store=f"sqlite:///{tmp_path}/other.db")
    assert rig.record(rig.ask())["status"] == 200
