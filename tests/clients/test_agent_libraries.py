"""LangChain and the OpenAI Agents SDK, through a real gateway. They are heavy, so this runs on request:

uv venv /tmp/agents
uv pip install -p /tmp/agents langchain langchain-openai langchain-anthropic openai-agents
PROBEROUTE_AGENTS_PYTHON=/tmp/agents/bin/python pytest tests/clients
"""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.cli.gateway_process import environment, serving
from tests.clients.tool_user import ToolUser
from tests.probes.planted import planted_probe
from tests.server.rig import EASY, HARD, Loop, eventually, metric_in, settings_for

PYTHON = os.environ.get("PROBEROUTE_AGENTS_PYTHON")
PROGRAM = Path(__file__).with_name("agents_program.py")
FROM_CHEAP, FROM_STRONG = (f"{name}: sunny in Oslo and sunny in Lima" for name in ("cheap", "strong"))


@pytest.mark.skipif(not PYTHON, reason="PROBEROUTE_AGENTS_PYTHON is not set")
def test_a_streamed_tool_loop_stays_on_one_backend_and_is_billed_in_full(tmp_path):
    loop, backends = Loop(), [ToolUser("cheap"), ToolUser("strong")]
    for backend in backends:
        loop.run(backend.start())
    planted_probe(tmp_path / "probe")
    (tmp_path / "router.yaml").write_text(yaml.safe_dump(settings_for(tmp_path / "probe", backends)))
    with serving("--config", tmp_path / "router.yaml") as (_, url, _):
        root = url.removesuffix("/v1")
        command = [PYTHON, PROGRAM, root, EASY, HARD]
        answers = json.loads(subprocess.check_output(command, env=environment(), timeout=300))
        calls = [len(backend.seen) for backend in backends]
        eventually(lambda: metric_in(httpx.get(f"{root}/metrics").text, "requests_total") == sum(calls))
        cost_usd = metric_in(httpx.get(f"{root}/metrics").text, "cost_usd_total")

    # The hard second turn moves up. A response that is stored never starts on another account.
    assert answers == {
        name: [FROM_STRONG if "responses" in name else FROM_CHEAP, FROM_STRONG] for name in answers
    }
    assert calls == [6, 18]
    assert cost_usd == pytest.approx((6 * (100 * 1 + 20 * 2) + 18 * (100 * 10 + 20 * 20)) / 1e6)
