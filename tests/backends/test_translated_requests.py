import json
import random
from copy import deepcopy
from itertools import pairwise, permutations

import pytest

from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.translation import Translation
from tests.backends.agent_requests import SCHEMA, claude_code, codex, function, namespace

APIS = ("chat", "responses", "messages")
HELLO = [{"role": "user", "content": "Hello"}]
PNG = "data:image/png;base64,AAAA"
WORDS = ["plain", 'a "quote"', "line\nbreak", "数学", "\u2028é", "half \ud83d", "data: [DONE]", "{}"]


def translated(body, *apis):
    for source, target in pairwise(apis):
        body = Translation(body, source, target).body
    return body


def minimal(api, **fields):
    return {"input" if api == "responses" else "messages": HELLO, **fields}


def tool_names(body):
    return [tool["function"]["name"] for tool in body["tools"]]


def random_chat(seed):
    """A request in the plainest form that Chat has for it, so that a round trip must give it back."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    def question():
        if rng.random() < 0.7:
            return {"role": "user", "content": text()}
        image = {"type": "image_url", "image_url": {"url": rng.choice([PNG, "https://example.com/a.png"])}}
        return {"role": "user", "content": [{"type": "text", "text": text()}, image]}

    messages = [{"role": "system", "content": text()}, question()][rng.randint(0, 1) :]
    for turn in range(rng.randint(0, 4)):
        ids = [f"call_{turn}_{number}" for number in range(rng.randint(0, 3))]
        arguments = json.dumps(
            {"cmd": rng.choice(WORDS[:5]), "n": 2**70}, ensure_ascii=False, separators=",:"
        )
        function = {"name": "run", "arguments": arguments}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        answer = {"role": "assistant", "content": rng.choice([text(), None]) if calls else text()}
        messages.append(answer | ({"tool_calls": calls} if calls else {}))
        messages += [{"role": "tool", "tool_call_id": each, "content": text()} for each in ids]
        if not calls or rng.random() < 0.3:
            messages.append(question())
    schema = {"name": "answer", "schema": SCHEMA, "strict": True}
    tool = {"name": "run", "description": text(), "parameters": SCHEMA} | rng.choice([{}, {"strict": True}])
    options = [
        rng.choice([{"temperature": 0}, {"top_p": 0.5}, {"reasoning_effort": rng.choice(["low", "xhigh"])}]),
        {"tool_choice": rng.choice(["none", "required", {"type": "function", "function": {"name": "run"}}])},
        {"response_format": {"type": "json_schema", "json_schema": schema}},
        {"stream": True},
    ]
    body = {"messages": messages, "max_tokens": 99, "tools": [{"type": "function", "function": tool}]}
    for option in rng.sample(options, rng.randint(0, 4)):
        body |= option
    return body | ({"parallel_tool_calls": False} if seed % 2 and body.get("tool_choice") != "none" else {})


@pytest.mark.parametrize("way", [("responses",), ("messages",), *permutations(("responses", "messages"))])
def test_a_request_comes_back_whole_from_a_round_trip(way):
    for seed in range(150):
        body = random_chat(seed)
        back = translated(body, "chat", *way, "chat")
        # Responses needs an image's detail, and "auto" is what Chat means by none.
        assert json.loads(json.dumps(back).replace(', "detail": "auto"', "")) == body, seed
        assert body == random_chat(seed)


def test_a_body_of_any_shape_is_translated_or_refused_by_name():
    rng = random.Random(0)
    bodies = {"chat": random_chat(3), "messages": claude_code("Hi"), "responses": codex("Hi")}
    for _ in range(1500):
        source, target = rng.sample(APIS, 2)
        holder = body = deepcopy(bodies[source])
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], (dict, list))) or rng.random() < 0.3:
                break
            holder = holder[key]
        holder[key] = rng.choice([None, 1, "x", [], [1], {}, {"type": []}, True])
        try:
            json.dumps(Translation(body, source, target).body)
        except UntranslatableError as error:
            assert "Hi" not in str(error)


def test_claude_codes_request_reaches_a_chat_backend():
    search = {"type": "tool_use", "id": "toolu_1", "name": "ToolSearch", "input": {"cmd": "cron"}}
    found = [{"type": "tool_reference", "tool_name": "Cron"}]
    first = Translation(claude_code("What is this?"), "messages", "chat")
    assert first.body["messages"] == [
        {"role": "system", "content": "You are an agent.\n\n# Environment"},
        {"role": "user", "content": "What is this?"},
    ]
    assert (tool_names(first.body), first.body["reasoning_effort"]) == (["Bash", "ToolSearch"], "medium")
    assert first.dropped == ["cache_control", "context_management", "metadata"]

    second = claude_code(
        "What is this?",
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm", "signature": "abc"}, search],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": found}]},
        {"role": "system", "content": "Past", "clear_at": "next_user_message"},
        {"role": "user", "content": "Go on"},
        {
            "role": "system",
            "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Bash"}}],
        },
    )
    translation = Translation(second, "messages", "chat")
    assert tool_names(translation.body) == ["ToolSearch", "Cron"]
    assert [turn["role"] for turn in translation.body["messages"][2:]] == ["assistant", "tool", "user"]
    assert "reasoning" in translation.dropped and "Hm" not in json.dumps(translation.body)


def test_codexs_request_reaches_a_chat_backend():
    found = [namespace("goals", function("update", defer_loading=True))]
    body = codex(
        "Fix it",
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"cmd": "goals"}},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "*** Begin"},
        {"type": "function_call", "call_id": "c", "name": "sleep", "namespace": "clock", "arguments": "{}"},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": found},
        {"role": "developer", "content": "Approved"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_image", "image_url": PNG}],
        },
    )
    translation = Translation(body, "responses", "chat")
    chat = translation.body
    assert tool_names(chat) == ["exec_command", "clock__sleep", "tool_search", "apply_patch", "goals__update"]
    assert "start: PATCH" in chat["tools"][3]["function"]["description"]
    roles = [turn["role"] for turn in chat["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "tool", "tool", "user", "system"]
    assert [tuple(call["function"].values()) for call in chat["messages"][2]["tool_calls"]] == [
        ("tool_search", '{"cmd":"goals"}'),
        ("apply_patch", '{"input":"*** Begin"}'),
        ("clock__sleep", "{}"),
    ]
    assert chat["messages"][6]["content"][1] == {"type": "image_url", "image_url": {"url": PNG}}
    assert {"tools.format", "tools.web_search", "text.verbosity"} <= set(translation.dropped)


def test_a_messages_backend_gets_what_it_requires():
    call = {"id": "functions.run:0", "type": "function", "function": {"name": "run", "arguments": ""}}
    history = [
        {"role": "developer", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": " ", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "functions.run:0", "content": ""},
    ]
    translation = Translation(
        {"messages": history, "reasoning_effort": "minimal", "top_p": 0.5}, "chat", "messages"
    )
    body = translation.body
    [use], [result] = (turn["content"] for turn in body["messages"][1:])
    assert use["id"] == result["tool_use_id"] and use["id"].isidentifier() and use["input"] == {}
    assert result["cache_control"] == {"type": "ephemeral"}
    assert (body["system"], body["max_tokens"], body["output_config"]) == (
        "Be brief",
        32_000,
        {"effort": "low"},
    )
    assert translation.dropped == ["top_p"]


def test_a_tools_failure_is_told_in_words_where_there_is_no_flag():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no file", "is_error": True}
    body = {"messages": [{"role": "user", "content": [result]}]}
    assert translated(body, "messages", "chat")["messages"][0]["content"] == "Error: no file"
    assert translated(body, "messages", "responses")["input"][0]["output"] == "Error: no file"


@pytest.mark.parametrize(
    ("source", "target", "fields", "named"),
    [
        ("chat", "messages", {"n": 2}, "`n`"),
        ("chat", "responses", {"logprobs": True}, "logprobs"),
        ("chat", "responses", {"stop": "END"}, "stop"),
        ("chat", "messages", {"web_search_options": {}}, "web_search_options"),
        ("chat", "messages", {"response_format": {"type": "json_object"}}, "no schema"),
        ("chat", "messages", {"temperature": 1.5}, "temperature"),
        ("chat", "messages", {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}, "user's turn"),
        ("messages", "chat", {"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "assistant"),
        (
            "messages",
            "chat",
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "web_search",
        ),
        ("messages", "chat", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash"),
        ("messages", "chat", {"inference_geo": "us"}, "inference_geo"),
        ("messages", "responses", {"a_new_field": 1}, "a_new_field"),
        ("responses", "chat", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", "chat", {"background": True}, "background"),
        ("responses", "chat", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", "chat", {"tools": [{"type": "tool_search"}]}, "tool_search"),
        ("responses", "chat", {"tools": [function("a__b"), namespace("a", function("b"))]}, "one name"),
        ("responses", "chat", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ("responses", "messages", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
    ],
)
def test_what_would_lose_meaning_is_refused_by_name(source, target, fields, named):
    with pytest.raises(UntranslatableError, match=named):
        Translation(minimal(source, **fields), source, target)
