"""What an answer gives away for free, with no encoder: alone, and beside another model's answer."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from proberoute.probes.answers.structure import fit_to_request, leaves, parsed, tool_calls
from proberoute.probes.answers.workings import FACTS, facts
from proberoute.probes.final_answer import after_thinking, final_answer, words_of
from proberoute.probes.tokens import ends_of

SIGNS = (
    "billed tokens",  # beside the length of the text, which is among FACTS, this shows hidden reasoning
    "mean log-probability",
    "misfits its schema",
    "calls a tool",
    "tool calls",
    "values",
    "values that the prompt lacks",
    *FACTS,
)
AGREEMENTS = ("same claim", "same ending", "shared parts")
_READ_CHARS = 4096
_MARKS = str.maketrans("", "", "\"'\\*$")


@dataclass(frozen=True)
class Gist:
    """What a check needs of an answer."""

    text: str  # without its reasoning
    signs: list[float]  # one for each of SIGNS; NaN where the backend did not say
    is_broken: bool  # no client could use it
    claim: object  # its tool calls, or its final answer. None: it makes none
    ending: str  # its last line or, in JSON, its last value
    parts: frozenset[object]  # the values of its JSON, or else the words that it adds to the prompt's

    @classmethod
    def of(
        cls, prompt: str, params: Mapping[str, Any], text: str, output_tokens: float, mean_logprob: float
    ) -> Self:
        text = after_thinking(text)
        question, shown = ends_of(prompt, _READ_CHARS), ends_of(text, _READ_CHARS)
        calls, final, fit = tool_calls(text), final_answer(shown, question), fit_to_request(text, params)
        data = [{str(call["name"]): call["arguments"] or None} for call in calls] or parsed(text)
        values = Counter((path, _plain(value)) for path, value in (leaves(data) if data else ()))
        asked = words_of(question)
        signs = [
            math.log1p(output_tokens),
            mean_logprob,
            fit != "fits",
            bool(calls),
            math.log1p(len(calls)),
            math.log1p(values.total()),
            sum(words_of(value[:200]) not in asked for _, value in values) / max(len(values), 1),
            *facts(question, shown, final.span if final else None),
        ]
        claim: object = final and final.claim
        if calls or params.get("tools"):
            claim = frozenset(values.items()) if calls else "no call"
        parts = frozenset(values or set(words_of(shown).split()) - set(asked.split()))
        return cls(text, signs, fit == "broken" or not text.strip(), claim, _ending(shown), parts)

    def agreement(self, other: Self) -> tuple[float, float, float]:
        """A value for each of AGREEMENTS."""
        shared = len(self.parts & other.parts)
        return (
            self.claim is not None and self.claim == other.claim,
            self.ending == other.ending,
            shared / max(len(self.parts) + len(other.parts) - shared, 1),
        )


def _ending(text: str) -> str:
    """Read as text, since models often write JSON that does not parse. Quotes and spaces are ignored."""
    last_line = text.rstrip("`} \n").rpartition("\n")[2].rpartition('":')[2]
    return "".join(last_line.translate(_MARKS).split()).rstrip(".")


def _plain(value: Any) -> str:
    """Equal for 2 and 2.0, and for texts that differ only in case or spacing."""
    is_whole = isinstance(value, float) and value.is_integer()
    return " ".join(str(int(value) if is_whole else value).casefold().split())
