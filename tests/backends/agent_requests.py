"""Requests in the shapes that Claude Code 2.1 and Codex send, with short texts of our own."""

CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}


def claude_code(question, *later):
    return {
        "model": "auto",
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1;"},
            {"type": "text", "text": "You are an agent.", **CACHED},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": question, **CACHED}]},
            {"role": "system", "content": "# Environment", "output_config": {"effort": "medium"}},
            *later,
        ],
        "tools": [
            {"name": "Bash", "description": "Runs a command", "input_schema": SCHEMA},
            {"name": "ToolSearch", "description": "Loads tools", "input_schema": SCHEMA},
            {"name": "Cron", "description": "Schedules", "input_schema": SCHEMA, "defer_loading": True},
        ],
        "metadata": {"user_id": "someone"},
        "max_tokens": 128_000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def function(name, **fields):
    return {"type": "function", "name": name, "strict": False, "parameters": SCHEMA, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"About {name}", "tools": list(tools)}


def said(role, text):
    return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}


def codex(question, *later):
    patch = {"type": "custom", "name": "apply_patch", "description": "Edits", "format": GRAMMAR}
    return {
        "model": "auto",
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [namespace("functions", patch)]},
            said("developer", "You are Codex."),
            said("developer", "Stay in the sandbox."),
            said("user", question),
            *later,
        ],
        "tools": [
            function("exec_command"),
            namespace("clock", function("sleep")),
            {
                "type": "tool_search",
                "execution": "client",
                "description": "Finds tools",
                "parameters": SCHEMA,
            },
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "context": "all_turns"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "session",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "1"},
    }
