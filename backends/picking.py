"""Choose one of several answers. The gateway and `collect` both choose here."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from proberoute.probes.answers.descriptor import Answer, describe
from proberoute.probes.conversation import Messages, scoring_text
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import ConfigError
from proberoute.probes.final_answer import final_answer, without_thinking
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import Probe
from proberoute.probes.queue import EncoderQueue, NoPredictionError


class Answered(Protocol):
    @property
    def text(self) -> str: ...
    @property
    def cut_off(self) -> bool: ...


class Picker:
    def __init__(
        self, name: str, sampling: Sampling, probe: Probe | None, encoder: EncoderQueue | None = None
    ) -> None:
        self._encoder = encoder or EncoderQueue()
        self._head, self._probe = sampling.of, probe if sampling.pick == "answer_head" else None
        if sampling.pick == "answer_head" and not (probe and sampling.of in probe.checked_heads):
            raise ConfigError(
                f"backend {name!r}: `pick: answer_head` needs an answer head for {sampling.of!r}. Collect "
                "that backend alone, run `train --answers`, and name that probe in the config"
            )

    async def pick(self, messages: Messages, answers: Sequence[Answered]) -> int:
        if not self._probe or any(_tool_calls(answer.text) for answer in answers):
            return await vote(messages, answers)
        texts = [answer.text for answer in answers]
        try:
            return await self._encoder.run(partial(self._likeliest, messages, texts))
        except NoPredictionError:  # the answers are paid for, and a vote needs no encoder
            return await vote(messages, answers)

    def _likeliest(self, messages: Messages, texts: list[str]) -> int:
        assert self._probe
        distinct = [text for text in dict.fromkeys(texts) if without_thinking(text).strip()]
        if len(distinct) < 2:
            return texts.index(distinct[0]) if distinct else 0
        prompt = _encodable(scoring_text(messages))
        answers = [Answer(prompt, _encodable(text)) for text in distinct]
        return texts.index(distinct[_merits(self._probe, self._head, answers).argmax()])


def _merits(probe: Probe, head: str, answers: list[Answer]) -> Floats:
    """A prompt that was trained on is judged by the fit that left it out. The whole head remembers its
    right answer, which would flatter the labels that `collect` makes, and so the promise."""
    held_out = probe.held_out
    known = held_out.hashes if held_out.text_hashes is None else held_out.text_hashes
    rows = np.flatnonzero(known == prompt_hashes([answers[0].prompt]))
    if not (len(rows) and probe.answer_heads):
        return probe.check_answers(answers, [head] * len(answers))
    blind = probe.answer_heads.blind[probe.heads.index(head)]
    fold = rows[0] % len(blind) if held_out.folds is None else held_out.folds[rows[0]]
    merits: Floats = np.einsum("nf,f->n", describe(probe.encoder, answers), blind[fold])
    return merits


async def vote(messages: Messages, answers: Sequence[Answered]) -> int:
    """Off the event loop, since long answers take milliseconds each to read."""
    return await asyncio.to_thread(majority, scoring_text(messages), answers)


def majority(question: str, answers: Sequence[Answered]) -> int:
    """An answer with the commonest claim. Ties go to a finished answer, then to the one asked for first.

    The one that came first would favour short answers.
    """
    claims = [claim_of(answer, question) for answer in answers]
    votes = Counter(claim for claim in claims if claim is not None)
    merits = [
        (votes[claim or ""], bool(answer.text.strip()), not answer.cut_off)
        for claim, answer in zip(claims, answers, strict=True)
    ]
    return merits.index(max(merits))


def claim_of(answer: Answered, question: str) -> str | None:
    """What an answer votes for: its tool calls, its JSON, or its final answer."""
    text = without_thinking(answer.text)
    if structure := _tool_calls(text) or _structure(text):
        return json.dumps(structure, sort_keys=True)
    found = final_answer(text, question, answer.cut_off)
    return found.claim if found else None


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()  # half an emoji would fail the tokenizer


def _tool_calls(text: str) -> list[str]:
    calls = [
        call for call in map(_structure, text.split("\n")) if isinstance(call, dict) and "arguments" in call
    ]
    return sorted(
        json.dumps([call.get("name"), _structure(call["arguments"]) or call["arguments"]], sort_keys=True)
        for call in calls
    )


def _structure(text: Any) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) and text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None
