"""The real Claude Code, Codex and opencode, through a real gateway. This runs on request, as root:

npm install --prefix /tmp/coding-agents @anthropic-ai/claude-code @openai/codex opencode-ai
export PROBEROUTE_CODING_AGENTS=/tmp/coding-agents/node_modules/.bin
unshare -n sh -c 'ip link set lo up && pytest -n0 tests/clients/test_coding_agents.py'

`unshare -n` leaves them no network but loopback, and the tests refuse to run with any other.
"""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cli.gateway_process import serving
from tests.clients.coder import Coder
from tests.probes.planted import planted_probe
from tests.server.rig import EASY, HARD, Loop, settings_for

PROGRAMS = os.environ.get("PROBEROUTE_CODING_AGENTS")
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="PROBEROUTE_CODING_AGENTS is not set")


def claude_code(home, url, model):
    variables = {
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    first = ["claude", "--allowedTools", "Bash", "--model", model, "-p"]
    return variables, first, [*first, "--continue"]


def codex(home, url, model):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "{model}"\nmodel_provider = "proberoute"\nsandbox_mode = "workspace-write"\n'
        "check_for_update_on_startup = false\nanalytics.enabled = false\n"
        f'[model_providers.proberoute]\nname = "proberoute"\nbase_url = "{url}"\nenv_key = "PROBEROUTE_KEY"\n'
    )
    return {"PROBEROUTE_KEY": "dummy"}, ["codex", "exec"], ["codex", "exec", "resume", "--last", "-"]


def opencode(home, url, model, name="proberoute", package="@ai-sdk/openai-compatible"):
    provider = {"npm": package, "options": {"baseURL": url, "apiKey": "dummy"}, "models": {model: {}}}
    config = {"share": "disabled", "model": f"{name}/{model}", "provider": {name: provider}}
    variables = {
        f"OPENCODE_DISABLE_{each}": "1" for each in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS")
    }
    variables["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
    return variables, ["opencode", "run", "--title", "task"], ["opencode", "run", "--continue"]


def opencode_by_messages(home, url, model):
    return opencode(home, url, model, "anthropic", "@ai-sdk/anthropic")


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this inside `unshare -n`"
    planted_probe(folder := tmp_path_factory.mktemp("agents") / "probe")
    return folder


@pytest.mark.parametrize(
    ("agent", "model", "strong_api"),
    [
        (claude_code, "claude-opus-5-6", "messages"),
        (claude_code, "auto", "chat"),
        (claude_code, "auto", "responses"),
        (codex, "gpt-5.5", "responses"),  # a freeform apply_patch, and tool_search
        (codex, "gpt-6.3-astra", "chat"),  # one freeform tool that runs code, in a namespace
        (codex, "auto", "messages"),
        (opencode, "auto", "messages"),
        (opencode_by_messages, "auto", "responses"),
    ],
)
def test_an_easy_turn_is_done_by_a_chat_backend_and_a_hard_one_moves_up(
    tmp_path, probe, agent, model, strong_api
):
    loop, backends = Loop(), [cheap := Coder("cheap"), strong := Coder("strong")]
    for backend in backends:
        loop.run(backend.start())
    changes = {"cheap": {"apis": ["chat"]}, "strong": {"apis": [strong_api]}}
    changes["strong"] |= {"model": model} if model != "auto" else {}
    (tmp_path / "router.yaml").write_text(yaml.safe_dump(settings_for(probe, backends, changes)))
    (home := tmp_path / "home").mkdir()
    subprocess.run(["git", "init", "-q", project := tmp_path / "project"], check=True)

    with serving("--config", tmp_path / "router.yaml") as (_, url, _):
        variables, first, later = agent(home, url, model)
        variables |= {"HOME": str(home), "PATH": f"{Path(PROGRAMS)}:/usr/bin:/bin"}
        for command, prompt, backend in ((first, EASY, cheap), (later, HARD, strong)):
            options = {"env": variables, "cwd": project, "input": prompt, "timeout": 180}
            done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
            assert f"{backend.name} is done" in done.stdout, done.stdout + done.stderr

    assert {file.name for file in project.glob("*.txt")} == {
        f"{backend.name}-{number}.txt" for backend in backends for number in (1, 2)
    }
    assert not cheap.refusals + strong.refusals
    assert {seen.path for seen in cheap.seen} == {"/chat/completions"}
    assert HARD not in json.dumps([seen.body for seen in cheap.seen], ensure_ascii=False)
    assert "cheap is done" in strong.seen[0].raw.decode()  # the whole history moved up
    assert "cheap thinks" in cheap.seen[-1].raw.decode()  # its own reasoning came back within the loop
