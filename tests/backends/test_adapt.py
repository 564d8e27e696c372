import copy

import pytest

from proberoute.backends.outgoing import adapt_body
from proberoute.router.config import BackendConfig

HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "content": "One.", "reasoning": "Hm."},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Two."}],
    },
]


def adapted(body, api="chat", **settings):
    backend = BackendConfig(**{"name": "a", "base_url": "http://127.0.0.1:1/v1", "model": "m", **settings})
    before = copy.deepcopy(body)
    changed, dropped = adapt_body(backend, body, api)
    assert body == before  # a fallback starts from the client's own request
    assert changed.pop("model") == backend.model
    return changed, dropped


def test_parameters_are_set_renamed_and_dropped():
    settings = {"params": {"kwargs": {"think": True}}, "rename": {"old": "new"}, "drop": ["seed", "absent"]}
    assert adapted({"old": 1, "seed": 0, "kwargs": {"own": 1}}, **settings) == (
        {"new": 1, "kwargs": {"own": 1, "think": True}},
        ["seed"],
    )


@pytest.mark.parametrize("model", ["gpt-5", "gpt-5.2-pro", "gpt-6-luna", "o3", "o4-mini", "openai/gpt-5"])
def test_well_known_reasoning_models_need_no_settings(model):
    assert adapted({"max_tokens": 9, "temperature": 0}, model=model) == (
        {"max_completion_tokens": 9},
        ["temperature"],
    )


@pytest.mark.parametrize("model", ["gpt-4o", "gpt-5-chat-latest", "gpt-oss-20b", "olmo-2"])
def test_other_models_get_their_parameters(model):
    body = {"max_tokens": 9, "temperature": 0}
    assert adapted(body, model=model) == (body, [])


def test_a_model_told_not_to_reason_keeps_its_temperature():
    assert adapted({"temperature": 0, "reasoning_effort": "none"}, model="gpt-5.2")[1] == []


@pytest.mark.parametrize("model", ["gpt-5.1", "gpt-5.2-2025-12-11", "gpt-5.4-mini"])
def test_a_model_that_reasons_only_if_asked_keeps_its_temperature_until_then(model):
    assert adapted({"temperature": 0}, model=model)[1] == []
    assert adapted({"temperature": 0, "reasoning": {"effort": "low"}}, "responses", model=model)[1]


def test_only_the_claude_models_that_refuse_sampling_parameters_lose_them():
    def dropped(model):
        return adapted({"temperature": 0, "top_k": 5}, "messages", model=model)[1]

    for model in ("claude-opus-4-7", "claude-sonnet-5", "anthropic/claude-opus-4.8", "claude-fable-5-2"):
        assert dropped(model) == ["temperature", "top_k"]
    for model in ("claude-haiku-4-5", "claude-opus-4-6", "claude-opus-4-20250514", "claude-3-5-haiku"):
        assert dropped(model) == []


def test_one_backends_settings_suit_each_api():
    settings = {"params": {"reasoning_effort": "high"}, "rename": {"max_tokens": "max_completion_tokens"}}
    assert adapted({"reasoning": {"summary": "auto"}}, "responses", **settings)[0] == {
        "reasoning": {"summary": "auto", "effort": "high"}
    }
    assert adapted({"max_tokens": 9}, "messages", **settings)[0]["max_tokens"] == 9


def test_history_is_untouched_unless_the_backend_needs_it():
    assert adapted({"messages": HISTORY})[0] == {"messages": HISTORY}
    assert adapted({"messages": HISTORY}, developer_role=False)[0]["messages"][0]["role"] == "system"


def test_earlier_reasoning_is_stripped_or_supplied():
    assert adapted({"messages": HISTORY}, reasoning_history="strip")[0]["messages"][1:] == [
        {"role": "assistant", "content": "One."},
        {"role": "assistant", "content": [{"type": "text", "text": "Two."}]},
    ]
    assert adapted({"input": [{"type": "reasoning"}]}, "responses", reasoning_history="strip")[0] == {
        "input": []
    }
    supplied = adapted({"messages": HISTORY}, reasoning_history="require")[0]["messages"]
    assert [turn.get("reasoning_content") for turn in supplied] == [None, "Hm.", ""]


def test_a_call_id_that_must_change_changes_with_its_result():
    ids = ["call_1", "x" * 50, "x" * 51, "functions.look_up:0"]
    history = [{"tool_calls": [{"id": each} for each in ids]}, *({"tool_call_id": each} for each in ids)]
    assert adapted({"messages": history})[0]["messages"] == history
    call, *results = adapted({"messages": history}, max_tool_id_length=40)[0]["messages"]
    changed = [each["id"] for each in call["tool_calls"]]
    assert changed == [result["tool_call_id"] for result in results]
    assert (len(set(changed)), changed[0], {len(each) for each in changed[1:]}) == (4, "call_1", {40})


@pytest.mark.parametrize("model", ["gpt-5.1-chat-latest", "gpt-5.2-chat", "gpt-5.3-chat-latest"])
def test_the_later_chat_models_reason_at_one_level(model):
    assert adapted({"max_tokens": 9, "temperature": 0, "reasoning_effort": "none"}, model=model) == (
        {"max_completion_tokens": 9, "reasoning_effort": "medium"},
        ["reasoning_effort", "temperature"],
    )


@pytest.mark.parametrize(
    "where", [{"base_url": "https://api.mistral.ai/v1"}, {"model": "mistralai/Ministral-8B"}]
)
def test_mistral_gets_call_ids_of_exactly_nine_letters_or_digits(where):
    ids = ["abcDEF123", "call_0", "abc", "call_1234", "é" * 9, ""]
    history = [{"tool_calls": [{"id": each} for each in ids]}, *({"tool_call_id": each} for each in ids)]
    call, *results = adapted({"messages": history}, **where)[0]["messages"]
    changed = [each["id"] for each in call["tool_calls"]]
    assert changed == [result["tool_call_id"] for result in results]
    assert changed[0] == ids[0] and len(set(changed)) == len(ids)
    assert all(len(each) == 9 and each.isascii() and each.isalnum() for each in changed)


def test_mistrals_host_gets_its_own_names_for_parameters():
    body = {"max_completion_tokens": 9, "seed": 1, "store": False, "messages": [{"role": "developer"}]}
    assert adapted(body, base_url="https://api.mistral.ai/v1") == (
        {"max_tokens": 9, "random_seed": 1, "messages": [{"role": "system"}]},
        ["store"],
    )


@pytest.mark.parametrize(
    ("model", "effort"), [("gpt-5.2", "high"), ("gpt-5.4", None), ("gpt-5.5", None), ("gpt-5.6-luna", "none")]
)
def test_chat_tools_go_with_the_only_effort_that_a_model_takes_beside_them(model, effort):
    settings = {"model": model, "params": {"reasoning_effort": "high"}}
    body, dropped = adapted({"tools": [{"type": "function"}]}, **settings)
    assert (body.get("reasoning_effort"), bool(dropped)) == (effort, effort != "high")
    assert adapted({}, **settings)[0] == {"reasoning_effort": "high"}
    assert adapted({"tools": [{}]}, "responses", **settings)[0]["reasoning"] == {"effort": "high"}


@pytest.mark.parametrize(
    ("model", "asked", "sent"),
    [
        ("gpt-5-mini", "xhigh", "high"),
        ("gpt-5-mini", "none", "minimal"),
        ("gpt-5.4-mini", "minimal", "low"),
        ("gpt-5.4-mini", "xhigh", "xhigh"),
        ("o4-mini", "none", "low"),
        ("gpt-5-pro", "low", "high"),
        ("unknown", "xhigh", "xhigh"),
        ("gpt-5", ["odd"], ["odd"]),
    ],
)
def test_effort_becomes_the_nearest_that_the_model_takes(model, asked, sent):
    assert adapted({"reasoning_effort": asked}, model=model)[0] == {"reasoning_effort": sent}
    body = {"reasoning": {"effort": asked, "summary": "auto"}}
    assert adapted(body, "responses", model=model)[0] == {"reasoning": {"effort": sent, "summary": "auto"}}


def test_a_model_that_does_not_reason_gets_no_reasoning_settings():
    body = {
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
    }
    assert adapted(body, "responses", model="gpt-4.1-mini")[0] == {"include": []}
    assert adapted({"reasoning_effort": "low", "verbosity": "low"}, model="gpt-4o-mini")[0] == {}


def test_the_highest_effort_goes_only_through_responses():
    assert adapted({"reasoning_effort": "max"}, model="gpt-5.6")[0] == {"reasoning_effort": "xhigh"}
    assert adapted({"reasoning": {"effort": "max"}}, "responses", model="gpt-5.6")[1] == []


def test_a_dated_model_has_its_familys_limit_on_output():
    assert adapted({"max_tokens": 32_000}, model="gpt-4o-2024-08-06")[0] == {"max_tokens": 16_384}


def test_claudes_thinking_and_effort_take_the_form_that_each_version_knows():
    def sent(model, **changes):
        body = {"max_tokens": 8000, "thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}}
        changed = adapted(body | changes, "messages", model=model)[0]
        return {name: value for name, value in changed.items() if name != "max_tokens"}

    budget, adaptive = {"type": "enabled", "budget_tokens": 4000}, {"type": "adaptive"}
    assert sent("claude-haiku-4-5-20251001", speed="fast") == {"thinking": budget}
    assert sent("claude-opus-4-5") == {"thinking": budget, "output_config": {"effort": "high"}}
    assert sent("claude-sonnet-4-6") == {"thinking": adaptive, "output_config": {"effort": "high"}}
    assert sent("claude-opus-4-7", thinking=budget) == {
        "thinking": adaptive,
        "output_config": {"effort": "xhigh"},
    }
    edits = {"edits": [{"type": "clear_thinking_20251015"}]}
    assert sent("claude-haiku-4-5", max_tokens=500, context_management=edits) == {}
    assert adapted({"temperature": 0, "top_p": 1}, "messages", model="claude-haiku-4-5")[1] == ["top_p"]


def test_an_output_limit_that_only_the_strong_model_takes_is_lowered():
    for model, asked, sent in (
        ("claude-haiku-4-5", 128_000, 64_000),
        ("gpt-4o-mini", 128_000, 16_384),
        ("gpt-4o-mini", 100, 100),
        ("claude-opus-4-7", 128_000, 128_000),
    ):
        body, dropped = adapt_body(
            BackendConfig(name="a", base_url="http://a", model=model), {"max_tokens": asked}
        )
        assert (body["max_tokens"], dropped) == (sent, ["max_tokens"] * (sent != asked))
