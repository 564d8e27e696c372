"""An evaluation for a terminal or a pipe."""

import re

import orjson
from pydantic import BaseModel

from proberoute.lab.evaluation.evaluation import Evaluation

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # a model's name must not drive the terminal


def as_verdict(evaluation: Evaluation) -> str:
    scope = f"Measured on {evaluation.prompts.routed:,} prompts. Ranges are 95% intervals."
    lines = [
        evaluation.verdict.headline,
        "",
        *(f"- {detail}" for detail in evaluation.verdict.details),
        "",
        scope,
        *evaluation.notes,
    ]
    return "\n".join(_CONTROLS.sub(" ", line) for line in lines)


def as_json(evaluation: Evaluation) -> bytes:
    return orjson.dumps(evaluation, default=BaseModel.model_dump, option=orjson.OPT_INDENT_2)
