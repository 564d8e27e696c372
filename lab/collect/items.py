"""Each prompt as a request with a grader. Whatever is wrong with a row is found here, before any call."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from proberoute.lab.collect.journal import KeptAnswer
from proberoute.lab.collect.options import Options
from proberoute.lab.grading import Grade
from proberoute.lab.grading.choose import choose_grader
from proberoute.lab.grading.claim import answer_field
from proberoute.lab.grading.maths import stated_expression
from proberoute.lab.grading.number import grade_number
from proberoute.lab.grading.text import grade_choice, grade_exact, grade_phrase
from proberoute.lab.tables import Prompts, read_prompts
from proberoute.lab.tables.cells import ROW
from proberoute.lab.tables.prompts import SERVED_COLUMNS
from proberoute.probes.conversation import message_text
from proberoute.probes.errors import TableError

_NOT_SENT = ("stream", "stream_options", "n")
_RULES = {"number": grade_number, "choice": grade_choice, "phrase": grade_phrase}


@dataclass(frozen=True)
class Item:
    """One prompt."""

    question: str  # the instructions and the last turn
    reference: str | None
    grader: str
    body: dict[str, Any]
    cached_tokens: int = 0  # in the traffic that it came from
    served: tuple[str, KeptAnswer] | None = None  # the backend that answered it in the gateway, and how

    def grade_by_rule(self, answer: str, cut_off: bool) -> Grade | None:
        """None: there is doubt, so math-verify or the judge must settle it."""
        if self.reference is None:
            return None
        if self.grader == "exact" or not answer.strip():
            return grade_exact(answer, self.reference)
        if cut_off or self.grader not in _RULES:  # what was cut off may have gone on to say otherwise
            return None
        return _RULES[self.grader](answer_field(answer), self.reference, self.question)

    def expression_in(self, answer: str, cut_off: bool) -> str | None:
        """What math-verify is to check, if anything."""
        if cut_off or self.grader != "math":
            return None
        return stated_expression(answer_field(answer), self.question)


def read_items(path: Path, options: Options) -> tuple[list[Item], pl.DataFrame]:
    """The items, and their columns as the results will hold them."""
    prompts, items = read_prompts(path), []
    rows = prompts.columns.iter_rows(named=True)
    details = prompts.messages, prompts.references, prompts.cached_tokens
    for row, messages, reference, cached_tokens in zip(rows, *details, strict=True):
        instructions = [turn for turn in messages[:-1] if turn["role"] in ("system", "developer")]
        question = "\n".join(map(message_text, [messages[-1], *instructions]))
        asked = options.grader if options.grader != "auto" else str(row.get("grader") or "auto")
        try:
            grader = (
                asked
                if options.has_custom_grader
                else choose_grader(asked.strip().lower(), question, reference)
            )
            params, served = _params(row.get("params"), options), _served(row)
        except ValueError as error:
            raise TableError(f"{path} row {row[ROW]}: {error}") from error
        items.append(
            Item(question, reference, grader, params | {"messages": messages}, int(cached_tokens), served)
        )
    return items, _prompt_columns(prompts)


def _served(row: dict[str, Any]) -> tuple[str, KeptAnswer] | None:
    name, text, input_tokens, output_tokens = map(row.get, SERVED_COLUMNS)
    if not (name and text and input_tokens and output_tokens):
        return None
    return str(name), KeptAnswer(
        str(text), False, int(float(input_tokens)), int(float(output_tokens)), cost_usd=0
    )


def _params(cell: Any, options: Options) -> dict[str, Any]:
    try:
        params = {name: value for name, value in json.loads(cell or "{}").items() if name not in _NOT_SENT}
    except (ValueError, TypeError, AttributeError):
        raise ValueError('params is not a JSON object; write it as {"max_tokens": 200}') from None
    limit = "max_completion_tokens" if "max_completion_tokens" in params else "max_tokens"
    given = {"temperature": options.temperature, limit: options.max_tokens}
    return params | {name: value for name, value in given.items() if value is not None}


def _prompt_columns(prompts: Prompts) -> pl.DataFrame:
    columns, texts = prompts.columns.drop(ROW, *SERVED_COLUMNS, strict=False), pl.Series(prompts.texts)
    if "messages" in columns:
        conversations = [json.dumps(messages, ensure_ascii=False) for messages in prompts.messages]
        columns = columns.with_columns(messages=pl.Series(conversations))
    return columns.with_columns(
        prompt=columns.get_column("prompt", default=texts).cast(pl.String).fill_null(texts),
        reference=pl.Series(prompts.references, dtype=pl.String),
    )
