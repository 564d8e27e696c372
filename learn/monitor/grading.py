"""Grade cheaper answers against the reference's, with as few verdicts as honesty allows.

Answers that agree are mostly graded alike, but not always: on some traffic that hides points of loss. So
they are judged less often, never skipped, and each verdict stands for those that were not asked.
"""

import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

from proberoute.learn.labels import Gap
from proberoute.learn.monitor.findings import Grades
from proberoute.probes.final_answer import after_thinking, final_answer, final_choice
from proberoute.probes.tokens import ends_of

Verdict = Callable[[str, str], Awaitable[tuple[bool, bool]]]

REPEAT_CHANCE = 0.06  # that a label judges twice, which measures the judge's noise
_READ_CHARS = 4096


@dataclass
class Grading:
    verdict: Verdict
    question: str
    is_structured: bool  # tool calls and JSON agree only when they are the same
    audit_chance: float
    judges_twice: bool  # the first pair, in both orders
    gaps: dict[str, Gap] = field(default_factory=dict)
    audits: list[bool] = field(default_factory=list)
    repeats: list[tuple[Grades, Grades]] = field(default_factory=list)
    verdicts: Counter[str] = field(default_factory=Counter)  # that were asked for, by backend

    async def grade(self, reference: str, answers: Mapping[str, str]) -> None:
        reference = after_thinking(reference).strip()
        known = [(_content(reference), self._claim(reference), 0.0)]
        for name, answer in answers.items():
            text = after_thinking(answer).strip()
            content, claim = _content(text), self._claim(text)
            alike = [
                (other == content, gap)
                for other, its, gap in known
                if other == content or (claim and claim == its)
            ]
            is_identical, guess = max(alike, key=lambda each: each[0], default=(False, 0))
            gap = Gap(guess, self.audit_chance if alike else 1, bool(alike), is_identical)
            if random.random() < gap.judge_chance:
                gap = gap._replace(scores=await self._scores(name, text, reference))
                if alike:
                    self.audits.append(gap.likeliest != guess)
            self.gaps[name] = gap
            if not alike:
                known.append((content, claim, gap.likeliest))

    async def _scores(self, name: str, answer: str, reference: str) -> tuple[float, float]:
        """Judges favour a position, so the order is drawn."""

        async def judged(answer_first: bool) -> tuple[bool, ...]:
            self.verdicts[name] += 1
            if answer_first:
                return await self.verdict(answer, reference)
            return (await self.verdict(reference, answer))[::-1]

        if self.verdicts or not self.judges_twice:
            own, theirs = await judged(random.random() < 0.5)
            return float(own), float(theirs)
        ahead, behind = await judged(True), await judged(False)
        grades = Grades(ahead[0], behind[0]), Grades(behind[1], ahead[1])
        self.repeats.append(grades)
        return fmean(grades[0]), fmean(grades[1])

    def _claim(self, text: str) -> str | None:
        """None: it agrees with no other answer. One that changes its choice may well not mean the last."""
        if self.is_structured:
            return None
        text = ends_of(text, _READ_CHARS)
        if (final := final_answer(text, ends_of(self.question, _READ_CHARS))) is None:
            return None
        earlier = final_choice(text[: final.span[0]], explicit_only=True)
        return None if earlier and earlier.claim != final.claim else final.claim


def _content(text: str) -> str:
    """The same for JSON, or lines of it, that differs only in its spacing and the order of its keys."""
    for parts in ([text], text.splitlines()):
        with suppress(ValueError, RecursionError):
            return json.dumps([json.loads(part) for part in parts], sort_keys=True)
    return json.dumps(text)
