"""A user's own grading function. We only hand it text: running a model's code, safely, is up to it."""

import asyncio
import inspect
import runpy
import sys
from pathlib import Path
from typing import Any

from proberoute.lab.grading import Grade, Ungraded
from proberoute.probes.errors import ConfigError


class CustomGrader:
    """FILE.py:FUNCTION, called as function(answer, row). It returns a score from 0 to 1, a bool, or None."""

    def __init__(self, location: str) -> None:
        file, _, name = (f"{location}:grade" if location.endswith(".py") else location).rpartition(":")
        sys.path.append(str(Path(file).resolve().parent))  # so that it can import the files beside it
        try:
            self._function = runpy.run_path(file, run_name=Path(file).stem)[name]
            inspect.signature(self._function).bind("answer", {})
        except Exception as error:  # the user's file can raise anything
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"cannot load {name}(answer, row) from {file}: {cause}") from error

    async def grade(self, answer: str, row: dict[str, Any]) -> Grade:
        try:
            score = await asyncio.to_thread(self._function, answer, row)
            score = await score if inspect.isawaitable(score) else score
            if score is not None and not 0 <= score <= 1:
                raise ValueError("the score is not from 0 to 1")
        except (Exception, SystemExit) as error:
            raise Ungraded(f"your grader raised {type(error).__name__}: {str(error)[:100]}") from error
        if score is None:
            raise Ungraded("your grader returned None")
        return Grade(float(score), "wrong")
