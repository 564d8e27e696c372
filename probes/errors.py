"""The one tree of errors. A message says what was wrong, where, and what to do."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ProberouteError(Exception):
    """Something the user can fix. It is shown as one message, never as a traceback."""


class ConfigError(ProberouteError):
    """The config, a price or an option is wrong."""


class ProbeError(ProberouteError):
    """A probe folder is missing, damaged or does not fit."""


class EncoderError(ProberouteError):
    """The encoder cannot be fetched or loaded."""


class EncoderUnavailableError(EncoderError):
    """A remote encoder is down or overloaded. Unlike a wrong one, it may come back."""


class TableError(ProberouteError):
    """A table cannot be read or written, or holds too little to work with."""


def describe_invalid(error: "ValidationError") -> str:
    """Pydantic's findings on one line, without the offending values: one might be a key."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}".lstrip(": ")
        for problem in error.errors()
    )
