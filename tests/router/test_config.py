import os

import pytest

from proberoute.probes.errors import ConfigError
from proberoute.router.config import BackendConfig, load_config
from proberoute.router.presets import KEY_VARIABLE, missing_key_note, pair_config

BACKEND = "backends:\n  - name: a\n    base_url: http://127.0.0.1:1/v1\n    model: m\n"
SECRET = "sk-secret-0123456789"


def loaded(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "router.yaml"
    path.write_text(text, encoding=encoding)
    return load_config(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_relative_probe_starts_at_the_file(tmp_path, encoding):
    assert loaded(tmp_path, f"probe: ./probe\npolicy:\n{BACKEND}", encoding).probe == tmp_path / "probe"


def test_a_part_whose_lines_are_all_commented_out_keeps_its_defaults(tmp_path):
    parts = ("store", "caps", "limits", "keys", "learn", "routes:\n  other")
    config = loaded(tmp_path, BACKEND + "".join(f"{part}:\n" for part in parts))
    assert (config.store.keep_days, config.learn, config.route_names) == (90, None, ["auto", "other"])


def test_backends_can_share_settings_through_anchors(tmp_path):
    text = "backends:\n  - &a {name: a, base_url: 'http://127.0.0.1:1', model: m}\n  - {<<: *a, name: b}\n"
    assert [backend.name for backend in loaded(tmp_path, text).backends] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no settings"),
        ("backends: []", "backends: List should have at least 1"),
        (BACKEND + "polcy: {}", "polcy: unknown key"),
        (BACKEND + "polcy:", "polcy: unknown key"),
        (BACKEND + "1: 2", "1: Keys should be strings"),
        (BACKEND + f"    api_key: {SECRET}", "backends.0.api_key: unknown key"),
        (BACKEND + f"    api_key_env: {SECRET}", "not the key itself"),
        (BACKEND + f"    api_key: '{SECRET}", "line 5 is not valid YAML"),
        (BACKEND.replace("//", f"//user:{SECRET}@"), "keep keys out of the URL"),
        (BACKEND.replace("http://", ""), "give a URL"),
        (BACKEND.replace(":1/", ":port/"), "base_url"),
        (BACKEND.replace("name: a", "name: auto"), "other than 'auto'"),
        (BACKEND.replace("name: a", 'name: "a\\nb"'), "printable ASCII"),
        (BACKEND + "    drop: [messages]", "cannot change messages"),
        (BACKEND + "    model: n", "line 5 is not valid YAML: model is given twice"),
        (BACKEND + BACKEND.partition("\n")[2], "two backends are named 'a'"),
        (BACKEND + "reference: b", "reference: no backend is named 'b'"),
        (BACKEND + "passthrough: b", "passthrough: no backend is named 'b'"),
        (BACKEND + "policy: {threshold: 0.5, cost_weight: 1}", "only one of"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause_and_without_its_secrets(tmp_path, text, words):
    with pytest.raises(ConfigError, match=r"router\.yaml") as refusal:
        loaded(tmp_path, text)
    assert words in str(refusal.value)
    assert SECRET not in str(refusal.value)


def test_only_a_well_known_host_itself_gets_its_key(monkeypatch):
    def key_for(url):
        return BackendConfig(name="a", base_url=url, model="m").api_key()

    monkeypatch.setenv("OPENAI_API_KEY", SECRET + "\n")
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    assert key_for("https://api.openai.com/v1") == SECRET
    assert key_for("https://api.openai.com.example/v1") is None
    with pytest.raises(ConfigError, match="set ANTHROPIC_API_KEY"):
        key_for("https://api.anthropic.com")


def test_a_pair_of_models_goes_to_their_makers():
    config = pair_config("claude-haiku-4-5", "gpt-5")
    assert [backend.resolved_key_env() for backend in config.backends] == [
        "ANTHROPIC_API_KEY",
        "OPENAI_API_KEY",
    ]
    assert (config.reference, config.passthrough, config.probe) == ("strong", "strong", None)


@pytest.mark.parametrize(
    ("url", "is_set", "variable"),
    [
        ("https://llm.example/v1", ["OPENAI_API_KEY"], None),
        ("https://llm.example/v1", ["OPENAI_API_KEY", KEY_VARIABLE], KEY_VARIABLE),
        ("http://127.0.0.1:1/v1", ["OPENAI_API_KEY"], "OPENAI_API_KEY"),
        ("http://127.0.0.1:1/v1", ["OPENAI_API_KEY", KEY_VARIABLE], KEY_VARIABLE),
    ],
)
def test_a_makers_key_goes_to_no_other_host_beyond_this_machine(monkeypatch, url, is_set, variable):
    monkeypatch.setattr(os, "environ", dict.fromkeys(is_set, SECRET))
    config = pair_config("gpt-5-mini", "gpt-5", url)
    assert {backend.resolved_key_env() for backend in config.backends} == {variable}
    assert bool(missing_key_note(config)) == (variable is None)


@pytest.mark.parametrize("model", ["llama3.2", "gpt-oss-20b", "deepseek-ai/DeepSeek-V3"])
def test_a_model_that_many_hosts_serve_is_not_sent_to_a_guessed_one(model):
    with pytest.raises(ConfigError, match=r"--cheap: .* give --base-url"):
        pair_config(model, "gpt-5")


def test_a_pair_with_an_unknown_price_is_shown_a_config_that_lacks_only_that(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, SECRET)
    with pytest.raises(ConfigError, match="no price is known for 'mine'") as error:
        pair_config("mine", "gpt-5", "http://127.0.0.1:1/v1")
    (tmp_path / "router.yaml").write_text(str(error.value).partition("\n\n")[2].replace("'?'", "1"))
    config = load_config(tmp_path / "router.yaml")
    assert [(each.resolved_price().input, each.api_key()) for each in config.backends] == [
        (1, SECRET),
        (1.25, SECRET),
    ]
    assert config.reference == config.passthrough == "strong"
