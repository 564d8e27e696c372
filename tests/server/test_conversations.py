import pytest

from proberoute.engine import conversations
from tests.server import replies
from tests.server.mock_backend import answer, failure, stream
from tests.server.replies import DONE, chunk, named, tool_call
from tests.server.rig import CHAT, EASY, HARD, assistant, route_of, user

FUNCTION_CALL = {"type": "function_call", "call_id": "call_1", "name": "look_up", "arguments": "{}"}
TOOL_USE = {"type": "tool_use", "id": "call_1", "name": "look_up", "input": {}}
REMINDER = "<system-reminder>Keep your list of tasks up to date.</system-reminder>"
LOOPS = {
    CHAT: [
        assistant(None, tool_calls=[tool_call("call_1")]),
        {"role": "tool", "tool_call_id": "call_1", "content": "4"},
    ],
    "/responses": [FUNCTION_CALL, {"type": "function_call_output", "call_id": "call_1", "output": "4"}],
    "/messages": [
        assistant([TOOL_USE]),
        user(
            [
                {"type": "tool_result", "tool_use_id": "call_1", "content": "4"},
                {"type": "text", "text": REMINDER},
            ]
        ),
    ],
}
CALLS = [
    (CHAT, answer(replies.completion(None, tool_calls=[tool_call("call_1")]))),
    (CHAT, stream(chunk(tool_calls=[tool_call("call_1")]), chunk("tool_calls"), DONE)),
    ("/responses", answer(replies.response(before=[FUNCTION_CALL]))),
    ("/responses", stream(*replies.response_events(before=[FUNCTION_CALL]))),
    ("/messages", answer(replies.message(before=[TOOL_USE]))),
    (
        "/messages",
        stream(named("content_block_start", content_block=TOOL_USE), *replies.message_events()[3:]),
    ),
]

ENCRYPTED = {"type": "reasoning", "encrypted_content": "sealed"}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "sealed"}
SIGNATURE_DELTA = named("content_block_delta", delta={"type": "signature_delta", "signature": "sealed"})
SIGNED_CALL = tool_call("call_9") | {"extra_content": {"google": {"thought_signature": "sealed"}}}
SEALED = [
    ("/responses", answer(replies.response(before=[ENCRYPTED])), ENCRYPTED),
    ("/responses", stream(*replies.response_events(before=[ENCRYPTED])), ENCRYPTED),
    ("/messages", answer(replies.message(before=[THINKING])), assistant([THINKING])),
    ("/messages", stream(SIGNATURE_DELTA, *replies.message_events()[2:]), assistant([THINKING])),
    (CHAT, answer(replies.completion(tool_calls=[SIGNED_CALL])), assistant(None, tool_calls=[SIGNED_CALL])),
]


@pytest.mark.parametrize(("path", "call"), CALLS)
def test_a_tool_loop_stays_on_one_backend_until_a_person_speaks(rig, path, call):
    rig.cheap.will(failure(500))  # so that the loop is not where scoring would put it
    rig.strong.will(call)
    rig.ask(EASY, path)
    history = [user(EASY), *LOOPS[path]]
    assert route_of(rig.ask(history, path)) == ("strong", "tool_loop")
    assert route_of(rig.ask([*history, user(REMINDER)], path)) == ("strong", "tool_loop")
    assert route_of(rig.ask([*history, assistant("Four."), user(EASY)], path)) == ("cheap", "routed")


def test_conversations_whose_call_ids_collide_keep_their_own_backends(rig):
    for prompt, backend in ((EASY, rig.cheap), (HARD, rig.strong)):
        backend.will(CALLS[0][1])
        rig.ask(prompt)
    assert route_of(rig.ask([user(EASY), *LOOPS[CHAT]])) == ("cheap", "tool_loop")
    assert route_of(rig.ask([user(HARD), *LOOPS[CHAT]])) == ("strong", "tool_loop")


def test_a_tool_loop_moves_up_when_its_backend_fails_or_is_outgrown(start):
    rig = start(cheap={"context_window": 4096})
    rig.cheap.will(CALLS[0][1], failure(503))
    rig.ask()
    assert route_of(rig.ask([user(EASY), *LOOPS[CHAT]])) == ("strong", "fallback")
    assert route_of(rig.ask([user(EASY), *LOOPS[CHAT]], max_tokens=5000)) == ("strong", "too_long")


def test_a_tool_loop_moves_up_when_its_backend_says_that_it_is_too_long(rig):
    rig.cheap.will(CALLS[0][1], failure(400, "This model's maximum context length is 4096 tokens."))
    rig.ask()
    assert route_of(rig.ask([user(EASY), *LOOPS[CHAT]])) == ("strong", "fallback")


def test_a_tool_loop_that_may_fit_nowhere_goes_to_the_largest_window(start):
    rig = start(cheap={"context_window": 1000}, strong={"context_window": 5000})
    rig.cheap.will(CALLS[0][1])
    rig.ask()
    call, result = LOOPS[CHAT]
    assert route_of(rig.ask([user(EASY), call, result | {"content": "word " * 4000}])) == (
        "strong",
        "too_long",
    )


@pytest.mark.parametrize("path", LOOPS)
def test_a_loop_that_the_gateway_never_saw_is_scored_by_what_the_person_asked(rig, path):
    assert route_of(rig.ask([user(HARD), *LOOPS[path]], path)) == ("strong", "routed")
    assert route_of(rig.ask([user(EASY), *LOOPS[path]], path)) == ("cheap", "routed")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_previous_response_pins_its_backend_and_never_fails_over(rig, streamed):
    rig.ask(EASY, "/responses", stream=streamed)
    assert route_of(rig.ask(HARD, "/responses", previous_response_id="resp_1")) == ("cheap", "backend_state")
    rig.cheap.will(failure(500))
    assert rig.ask(HARD, "/responses", previous_response_id="resp_1").status_code == 500
    assert not rig.strong.seen


def test_a_previous_response_from_before_the_gateway_goes_to_the_reference(rig):
    response = rig.ask(path="/responses", previous_response_id="resp_elsewhere")
    assert route_of(response) == ("strong", "backend_state")


def test_a_stored_conversation_moves_up_within_one_account_and_never_down(start):
    rig = start()
    rig.reload(strong={"base_url": rig.cheap.url})
    rig.cheap.will(*(answer(replies.response(response_id=name)) for name in ("resp_1", "resp_2", "resp_3")))
    rig.ask(EASY, "/responses")
    turns = [(EASY, "resp_1"), (HARD, "resp_2"), (EASY, "resp_3")]
    answered = [route_of(rig.ask(text, "/responses", previous_response_id=last))[0] for text, last in turns]
    assert answered == ["cheap", "strong", "strong"]


@pytest.mark.parametrize(("path", "reply", "turn"), SEALED)
def test_sealed_reasoning_goes_only_to_its_maker_and_holds_no_hard_turn_back(rig, path, reply, turn):
    assert route_of(rig.ask([user(EASY), turn, user(EASY)], path)) == ("strong", "backend_state")
    assert b"sealed" in rig.strong.seen[-1].raw  # it is from before the gateway
    rig.cheap.will(reply)
    rig.ask(EASY, path)
    assert route_of(rig.ask([user(EASY), turn, user(EASY)], path)) == ("cheap", "routed")
    assert route_of(rig.ask([user(EASY), turn, user(HARD)], path)) == ("strong", "routed")
    assert b"sealed" in rig.cheap.seen[-1].raw and b"sealed" not in rig.strong.seen[-1].raw


@pytest.mark.parametrize(("path", "reply", "turn"), SEALED)
def test_an_earlier_turns_reasoning_does_not_pull_a_tool_loop_back_down(rig, path, reply, turn):
    rig.cheap.will(reply)
    rig.ask(EASY, path)
    rig.strong.will(next(call for at, call in CALLS if at == path))  # a call with no reasoning of its own
    history = [user(EASY), turn, user(HARD)]
    assert route_of(rig.ask(history, path)) == ("strong", "routed")
    assert route_of(rig.ask([*history, *LOOPS[path]], path)) == ("strong", "tool_loop")
    assert b"sealed" not in rig.strong.seen[-1].raw


def test_one_clients_state_is_not_anothers(start):
    rig = start(keys=["one", "two"])
    rig.ask(path="/responses", headers={"x-api-key": "one"})
    assert rig.get("/v1/responses/resp_1", headers={"x-api-key": "one"}).status_code == 200
    assert rig.get("/v1/responses/resp_1", headers={"x-api-key": "two"}).status_code == 404


def test_state_that_memory_forgot_comes_back_from_the_store(start, monkeypatch):
    monkeypatch.setattr(conversations, "PIN_ENTRIES", 4)
    rig = start()
    for number in range(10):
        rig.cheap.will(answer(replies.response(response_id=f"resp_{number}")))
        rig.ask(path="/responses")
    assert [rig.get(f"/v1/responses/resp_{number}").status_code for number in (0, 9, 10)] == [200, 200, 404]


def test_yes_inherits_the_difficulty_of_what_it_approves(rig):
    assert route_of(rig.ask([user(HARD), assistant("Shall I?"), user("yes, do it")]))[0] == "strong"
    assert route_of(rig.ask([user(HARD), assistant("Done."), user(EASY)])) == ("cheap", "routed")


def test_parts_and_a_long_system_prompt_do_not_change_the_score(rig):
    def chances(*turns):
        return [
            each["p_success"] for each in rig.post("/route", json={"messages": turns}).json()["candidates"]
        ]

    assert chances(user(EASY)) == chances(user([{"type": "text", "text": EASY}]))
    assert chances(user(EASY)) == chances({"role": "developer", "content": HARD * 200}, user(EASY))


def test_no_text_and_unfamiliar_text_go_to_the_reference(rig):
    assert route_of(rig.ask([{"role": "system", "content": EASY}])) == ("strong", "no_text")
    assert route_of(rig.ask("证明：存在无穷多个素数，使得它们除以四的余数是三。")) == ("strong", "unfamiliar")
