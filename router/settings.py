"""What all of router.yaml shares: how it is read, its base class, and the kinds of text that it holds."""

import os
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from proberoute.probes.errors import ConfigError


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _may_be_empty(cls, given: object) -> object:
        return {} if given is None else given  # all of its lines are commented out


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would silently lose a backend or a policy."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which might hold a key.
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}") from error
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} holds no settings; it needs at least a `backends:` list")
    return settings


def _is_not_the_key(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[A-Za-z_]\w{0,27}", name):
        raise ValueError("give the name of an environment variable, not the key itself")
    return name


def read_key(variable: str | None, owner: str) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key:
        raise ConfigError(f"{owner} needs its key: set {variable}")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} holds a line break or a character that no key has; set it again")
    return key


def _is_a_plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", name, re.ASCII):
        raise ValueError("give a name of up to 64 letters, digits and . _ - @")
    return name


def _is_a_plain_url(base_url: str) -> str:
    url = urlsplit(base_url)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or " " in base_url:
        raise ValueError("give a URL such as https://api.openai.com/v1 or http://127.0.0.1:8100")
    if url.username is not None:
        raise ValueError("keep keys out of the URL; name their variable in api_key_env")
    return base_url


def check_url(url: str, option: str) -> None:
    try:
        _is_a_plain_url(url)
    except ValueError as error:
        raise ConfigError(f"{option}: {error}") from None


BaseUrl = Annotated[str, AfterValidator(_is_a_plain_url)]
PlainName = Annotated[str, AfterValidator(_is_a_plain_name)]  # it fits a header, a metric and a log
KeyVariable = Annotated[str, AfterValidator(_is_not_the_key)]
