"""A model that does a coding agent's task: it writes two files with whatever tools it is offered.

Like a real one, it refuses reasoning that it did not sign, and a call that has no result.
"""

import json
import re

from tests.clients.tool_user import ToolUser
from tests.server.mock_backend import failure


class Coder(ToolUser):
    def __init__(self, name):
        super().__init__(name)
        self.refusals = []

    def _usual(self, seen):
        turns = json.dumps(seen.body.get("messages") or seen.body["input"])
        seals = re.findall(r'"(?:signature|encrypted_content)": "([^"]*)"|"id": "(rs_[^"]*)"', turns)
        calls = re.findall(r'"(call_[a-z]+_\d+|toolu_[a-z]+_\d+)"', turns)
        if any(f"_{self.name}_" not in "".join(seal) for seal in seals) or any(
            calls.count(c) != 2 for c in calls
        ):
            self.refusals.append(turns)
            return failure(400, "This history is not valid here")
        tools = {
            tool.get("function", tool).get("name") or tool["type"] for tool in seen.body.get("tools", ())
        }
        made = len({call for call in calls if f"_{self.name}_" in call})
        step = next((step for before, step in self._steps(tools, seen.path) if before == made), None)
        return self.reply(seen.path, None if step else f"{self.name} is done", step or [])

    def _steps(self, tools, path):
        """Each step's calls, after how many earlier calls."""
        first, second = (f"{self.name}-{number}.txt" for number in (1, 2))
        if shell := next(iter(tools & {"Bash", "bash"}), None):
            yield (
                0,
                [(shell, {"command": f"touch {file}", "description": "Write"}) for file in (first, second)],
            )
        elif "exec" in tools:
            yield 0, [("exec", {"input": f'await tools.exec_command({{cmd: "touch {first} {second}"}})'})]
            yield 1, [("clock__sleep", {"duration_ms": 1})]
        elif "apply_patch" in tools and path == "/chat/completions":
            patch = f"*** Begin Patch\n*** Add File: {second}\n+hi\n*** End Patch\n"
            yield 0, [("exec_command", {"cmd": f"touch {first}"}), ("apply_patch", {"input": patch})]
            yield 2, [("tool_search", {"query": "get goal"})]
            assert len(self.seen) < 3 or "goals__get_goal" in tools
            yield 3, [("goals__get_goal", {})]
        elif "exec_command" in tools:
            yield 0, [("exec_command", {"cmd": f"touch {file}"}) for file in (first, second)]
