"""A request in no API's form. Each API is read into it, and written from it."""

import hashlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from proberoute.backends.apis.api import Json
from proberoute.backends.client import encode_json
from proberoute.probes.errors import ProberouteError

Role = Literal["system", "user", "assistant"]
PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every API takes as a tool's name or a call's id
# Fields that OpenAI's two APIs share: those that are read, and those that do not change what is asked.
OPENAI_FIELDS = {"model", "stream", "stream_options", "tools", "tool_choice", "parallel_tool_calls"}
OPENAI_FIELDS |= {"temperature", "top_p"}
OPENAI_BOOKKEEPING = {"user", "safety_identifier", "metadata", "store", "service_tier", "prompt_cache_key"}
OPENAI_BOOKKEEPING |= {"prompt_cache_retention", "prompt_cache_options"}
# A body has whatever shape its sender gave it.
ODD_SHAPE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class UntranslatableError(ProberouteError):
    """The other API cannot say the same. The message names what would be lost, and never quotes a prompt."""


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Media:
    kind: Literal["image", "file"]
    url: str  # a data URL holds the content itself
    filename: str | None = None
    detail: str | None = None


@dataclass(slots=True)
class Thought:
    text: str
    seal: Any = None  # see seals.py


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class ToolResult:
    call_id: str
    content: list[Text | Media]
    is_error: bool = False

    @property
    def text(self) -> str:
        """For the APIs that have no flag for a failure."""
        return ("Error: " if self.is_error else "") + joined_text(self.content)


Part = Text | Media | Thought | ToolCall | ToolResult


@dataclass(slots=True)
class Turn:
    role: Role
    parts: list[Part]


@dataclass(slots=True)
class Tool:
    """Every tool that the client runs is offered as a function. `kind` is what it was for the client."""

    name: str
    description: str
    parameters: Json | None
    strict: bool = False
    kind: Literal["function", "custom", "tool_search"] = "function"
    namespace: str | None = None
    deferred: bool = False  # not shown to the model until a search has loaded it

    @property
    def flat_name(self) -> str:
        return flat_name(self.name, self.namespace)

    def as_function(self, schema_field: str = "parameters") -> Json:
        schema = self.parameters or {"type": "object", "properties": {}}
        return present(
            name=self.flat_name, description=self.description or None, strict=self.strict or None
        ) | {schema_field: schema}


@dataclass(slots=True)
class NeutralRequest:
    system: list[Text] = field(default_factory=list)  # all that was said as system before the first answer
    turns: list[Turn] = field(default_factory=list)
    tools: dict[str, Tool] = field(default_factory=dict)  # by flat name
    tool_choice: str = "auto"  # or none, or required
    forced_tool: str | None = None
    one_call_at_most: bool = False
    answer_format: Json | None = None  # as Responses writes it
    effort: str | None = None
    wants_thoughts: bool = False
    max_output_tokens: int | None = None
    sampling: Json = field(default_factory=dict)  # temperature and top_p
    stop: list[str] = field(default_factory=list)
    streams: bool = False
    dropped: set[str] = field(default_factory=set)  # what was left out without changing the meaning

    def add(self, role: Role, *parts: Part) -> None:
        """Neighbouring turns of one role become one, since many models need the roles to alternate."""
        for part in parts:
            if isinstance(part, ToolResult):
                self._add_result(part)
            elif role == "system" and not isinstance(part, Text):
                raise UntranslatableError("a system turn that is not text")
            elif isinstance(part, Text) and not part.text:
                continue
            elif role == "system" and isinstance(part, Text) and not self._has_answer():
                self.system.append(part)
            elif self.turns and self.turns[-1].role == role:
                self.turns[-1].parts.append(part)
            else:
                self.turns.append(Turn(role, [part]))

    def add_tool(self, tool: Tool) -> None:
        known = self.tools.get(tool.flat_name, tool)
        if (known.name, known.kind) != (tool.name, tool.kind):
            raise UntranslatableError("two tools that would have one name")
        self.tools[tool.flat_name] = tool

    def add_custom_tool(self, spec: Json, grammar: Json, **details: Any) -> None:
        """A tool that takes free text becomes a function of one text. Its grammar is told, not enforced."""
        description = f"{spec.get('description') or ''}\n\nPut the whole raw text in `input`."
        if "definition" in grammar:
            description += f" It must match this {grammar['syntax']} grammar:\n{grammar['definition']}"
            self.dropped.add("tools.format")
        self.add_tool(Tool(spec["name"], description.lstrip(), _ONE_TEXT, kind="custom", **details))

    def read_openai_tool_choice(self, body: Json) -> None:
        self.one_call_at_most = body.get("parallel_tool_calls") is False
        if isinstance(choice := body.get("tool_choice") or "auto", str):
            self.tool_choice = choice
        elif choice["type"] in ("function", "custom"):
            named = choice.get(choice["type"], choice)  # Chat Completions nests it
            self.forced_tool = flat_name(named["name"], named.get("namespace"))
        else:
            raise unknown("a tool_choice", choice["type"])

    def openai_tool_choice(self, naming_forced_tool: Json) -> Json:
        choice = {"type": "function", **naming_forced_tool} if self.forced_tool else self.tool_choice
        one_call = {"parallel_tool_calls": False} if self.one_call_at_most else {}
        return present(tool_choice=None if choice == "auto" else choice) | one_call

    def offered_tools(self) -> list[Tool]:
        called = {call.name for call in self.calls()} | {self.forced_tool}
        return [tool for name, tool in self.tools.items() if not tool.deferred or name in called]

    def calls(self) -> Iterator[ToolCall]:
        return (part for turn in self.turns for part in turn.parts if isinstance(part, ToolCall))

    def check_fields(
        self, given: Json, read: Collection[str], harmless: Collection[str] = (), within: str = ""
    ) -> None:
        """A field that is set must be read or known to be harmless. Of any other, the meaning is unknown."""
        for name, value in given.items():
            if name in read or not (value or value == {}):
                continue
            if name not in harmless:
                raise UntranslatableError(f"`{within}{name[:60]}`")
            self.dropped.add(within + name)

    def note_hints(self, holder: Json) -> None:
        """Hints about caching and delivery, which turns, parts and tools may carry."""
        for name in ("cache_control", "prompt_cache_breakpoint", "eager_input_streaming", "citations"):
            if holder.get(name):
                self.dropped.add(name)

    def _has_answer(self) -> bool:
        return len(self.turns) > 1 or any(turn.role == "assistant" for turn in self.turns)

    def _add_result(self, result: ToolResult) -> None:
        """Results must come straight after their calls, before anything else that was said meanwhile."""
        at = len(self.turns)
        while at and self.turns[at - 1].role != "assistant":
            at -= 1
        if at == len(self.turns) or self.turns[at].role != "user":
            self.turns.insert(at, Turn("user", []))
        parts = self.turns[at].parts
        place = len(parts)
        while place and not isinstance(parts[place - 1], ToolResult):
            place -= 1
        parts.insert(place, result)


def flat_name(name: str, namespace: str | None = None) -> str:
    return portable(name if namespace in (None, "", "functions") else f"{namespace}__{name}")


def portable(name: str) -> str:
    """A name or an id that every API takes. The same one always gives the same."""
    if PORTABLE_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name[-50:])}_{digest[:12]}"


def custom_call(call_id: str, name: str, text: str) -> ToolCall:
    return ToolCall(call_id, name, json_text({"input": text}))


def joined_text(parts: Collection[Part]) -> str:
    return "\n\n".join(part.text for part in parts if isinstance(part, Text))


def as_parts(content: Any, text_type: str = "text") -> list[Json]:
    """Every API lets a plain string stand for one part of text."""
    return [{"type": text_type, "text": content}] if isinstance(content, str) else content or []


def unknown(what: str, kind: Any) -> UntranslatableError:
    return UntranslatableError(f"{what} of type `{str(kind)[:60]}`")


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def json_text(value: Any) -> str:
    return encode_json(value).decode()
