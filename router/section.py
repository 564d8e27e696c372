"""What the sections of router.yaml share."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from proberoute.probes.errors import ConfigError


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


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


def _is_a_label(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", name, re.ASCII):
        raise ValueError("give a name of up to 64 letters, digits and . _ - @")
    return name


Label = Annotated[str, AfterValidator(_is_a_label)]  # it fits a header, a metric and a log
KeyVariable = Annotated[str, AfterValidator(_is_not_the_key)]
