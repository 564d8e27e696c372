"""Lay out messages as a model expects them, by the Jinja template that it ships with."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import strftime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

_TRAINING_MARKS = re.compile(
    r"(\{%-?)\s*(end)?generation\s*(-?%\})"
)  # transformers' own tag; it adds no text


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        settings = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        own_file = folder / "chat_template.jinja"
        source = own_file.read_text("utf-8") if own_file.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}["default"]
        # The template is a stranger's code, so it runs in the sandbox, set up as transformers sets it.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._template = source and jinja.from_string(
            _TRAINING_MARKS.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", source),
            {"raise_exception": _refuse, "strftime_now": strftime, "tools": None, **self.special_tokens},
        )

    def text(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Up to where the answer starts. A model with no template gets the bare text."""
        if self._template:
            return str(self._template.render(messages=messages, add_generation_prompt=True))
        return self.special_tokens.get("bos_token", "\n") + "".join(f"{one['content']}\n" for one in messages)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return ids


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
