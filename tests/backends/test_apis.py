"""The short cut for text events must never take an event in which the full reader would find more."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proberoute.backends.apis import CHAT, MESSAGES, RESPONSES
from proberoute.backends.apis.api import EventKind, Reading
from proberoute.backends.client import json_object
from proberoute.backends.stream import event_data
from tests.server.replies import ERROR_EVENTS, PLAIN, STREAMED, chunk, data, named, tool_call

each_api = pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES], ids=lambda api: api.name)
TEXTS = st.text(min_size=1) | st.sampled_from(['"}}]}\n\n', '\\", "finish_reason": "stop', '"delta": "a"'])
TEXT_CHOICE = {"delta": {"content": "Hi"}, "finish_reason": None}
EVENTS_OF_NOTE = [
    *ERROR_EVENTS.values(),
    chunk("stop", content="Hi"),
    chunk(content="Hi", tool_calls=[tool_call("a")]),
    chunk(content="Hi") + chunk("stop"),
    chunk(content="Hi")[:-1],
    data({"choices": [TEXT_CHOICE], "usage": {"prompt_tokens": 1}}),
    data({"usage": {"prompt_tokens": 1}, "choices": [TEXT_CHOICE]}),
    data({"choices": [TEXT_CHOICE], "error": "overloaded"}),
    data({"error": "overloaded", "choices": [TEXT_CHOICE]}),
    data({"choices": [TEXT_CHOICE, {"delta": {}, "finish_reason": "stop"}]}),
    named("content_block_delta", delta={"type": "signature_delta", "signature": "a"}),
]
NAMES = (
    *("error", "object", "type", "usage", "finish_reason", "signature", "delta", "text", "content", "id"),
    *("choices", "message", "response", "output", "item", "action", "service_tier", "iterations", "novel"),
)
VALUES = (
    None,
    0,
    1,
    "",
    "error",
    "stop",
    [],
    [None],
    {},
    {"input_tokens": 1},
    {"text": "a"},
    [tool_call("a")],
)


def mutated(node, draw):
    """The same JSON with one field put in, or replaced, at any depth and in any position."""
    if isinstance(node, list):
        return [mutated(item, draw) for item in node]
    if not isinstance(node, dict):
        return node
    inner = [name for name, value in node.items() if value and isinstance(value, (dict, list))]
    if inner and draw.random() < 0.6:
        name = draw.choice(inner)
        return node | {name: mutated(node[name], draw)}
    name = draw.choice(NAMES)
    fields = [field for field in node.items() if field[0] != name]
    fields.insert(draw.randint(0, len(fields)), (name, draw.choice(VALUES)))
    return dict(fields)


def holds_only_output(api, event):
    reading = Reading()
    kind = api.read_event(json_object(event_data(event)), reading)
    return kind is EventKind.OTHER and not (
        reading.usage or reading.finishes or reading.error or reading.state
    )


@each_api
@given(TEXTS)
def test_the_short_cut_takes_only_events_that_hold_nothing_but_text(api, text):
    [event] = [event for event in STREAMED[api.path](text) if api.text_event.fullmatch(event)]
    assert json.loads(b'"%s"' % api.text_event.fullmatch(event)[1]) == text
    assert holds_only_output(api, event)
    assert not any(map(api.text_event.fullmatch, EVENTS_OF_NOTE))


@each_api
def test_the_short_cut_agrees_with_the_full_reader_on_odd_events(api):
    [event] = [event for event in STREAMED[api.path]("Hi") if api.text_event.fullmatch(event)]
    name_line, _, content = event.partition(b"data: ")
    draw = random.Random(0)
    odd = {name_line + data(mutated(json.loads(content), draw)) for _ in range(4000)}
    taken = [event for event in odd if api.text_event.fullmatch(event)]
    assert len(taken) > 1
    assert [event for event in sorted(taken) if not holds_only_output(api, event)] == []


@pytest.mark.parametrize(
    ("api", "opening", "field"),
    [
        (RESPONSES, b"event: response.output_text.delta\ndata: {", b'"delta":"a",'),
        (MESSAGES, b'event: content_block_delta\ndata: {"delta":{', b'"text":"a",'),
    ],
    ids=["responses", "messages"],
)
def test_the_short_cut_gives_up_on_a_huge_event_without_trying_each_field(api, opening, field):
    assert not api.text_event.fullmatch(opening + field * 200_000 + b"}\n\nevent")  # else it takes an hour


@each_api
def test_a_whole_reply_of_any_shape_is_read_and_billed(api):
    draw = random.Random(0)
    for _ in range(1000):
        api.read_reply(mutated(mutated(PLAIN[api.path](), draw), draw), reading := Reading())
        assert api.billed_usage(reading, input_tokens=100).input_tokens > 0


@each_api
def test_a_reply_nested_beyond_reason_is_still_billed(api):
    nested = json_object(b'{"content":' * 1000 + b"[]" + b"}" * 1000)
    api.read_reply({api.answer_field: [nested]}, reading := Reading())
    assert api.billed_usage(reading, input_tokens=100).input_tokens == 100
