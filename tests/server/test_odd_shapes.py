"""Whatever JSON a client or a backend sends, the gateway itself does not fail."""

import random

import pytest

from tests.server import replies
from tests.server.mock_backend import answer, stream
from tests.server.replies import PATHS
from tests.server.rig import EASY, user

KEYS = [
    "type",
    "role",
    "content",
    "text",
    "tool_calls",
    "id",
    "call_id",
    "tool_call_id",
    "output",
    "choices",
    "delta",
    "usage",
    "error",
    "message",
    "response",
    "signature",
    "file",
    "source",
    "file_id",
    "format",
    "code",
    "finish_reason",
    "prompt_tokens",
    "input_tokens",
    "reasoning",
    "object",
]
FIELDS = [
    "n",
    "stream",
    "stream_options",
    "tools",
    "max_tokens",
    "response_format",
    "text",
    "system",
    "instructions",
    "reasoning",
    "conversation",
    "previous_response_id",
    "truncation",
]
WORDS = [
    "user",
    "assistant",
    "tool",
    "text",
    "image",
    "reasoning",
    "error",
    "message_start",
    "message_delta",
    "content_block_delta",
]


def any_json(rng, depth=3):
    shape = rng.randrange(4 if depth else 1)
    if shape == 0:
        return rng.choice([None, True, 0, -1, 2.5, 10**30, "", *WORDS])
    if shape == 1:
        return [any_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    return any_object(rng, depth)


def any_object(rng, depth=3, keys=KEYS):
    return {key: any_json(rng, depth - 1) for key in rng.sample(keys, 4)}


@pytest.mark.parametrize("path", PATHS)
def test_odd_requests_are_answered_or_refused(start, predict, path, monkeypatch):
    for wait in ("STATE_PATIENCE_S", "CALL_PATIENCE_S"):  # for a replica that this test does not have
        monkeypatch.setattr(f"proberoute.engine.conversations.{wait}", 0)
    picky = {"reasoning_history": "strip", "developer_role": False, "max_tool_id_length": 9, "model": "gpt-5"}
    rig = start(
        predict=lambda texts, _: predict([EASY] * len(texts)),
        cheap=picky,
        strong={"reasoning_history": "require"},
    )
    rng = random.Random(0)
    for _ in range(150):
        turns = [
            any_object(rng) | {"role": rng.choice(WORDS[:3]), "content": [any_json(rng)]} for _ in range(2)
        ]
        response = rig.ask([user(EASY), *turns], path, **any_object(rng, keys=FIELDS))
        assert response.status_code in (200, 400), response.request.content


@pytest.mark.parametrize("path", PATHS)
def test_odd_replies_are_relayed_or_reported(rig, path):
    rng = random.Random(0)
    for number in range(150):
        events = b"".join(replies.data(any_object(rng)) for _ in range(3))
        rig.cheap.will(stream(events) if number % 2 else answer(any_object(rng), rng.choice([200, 400])))
        assert rig.ask(path=path, model="cheap", stream=bool(number % 2)).status_code != 500
    assert rig.metric("attempts_total", result="abandoned") == 0
