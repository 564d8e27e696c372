"""A prompt and an answer of any length, as one vector of fixed size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proberoute.probes.answers.workings import facts
from proberoute.probes.encoder import Encoder, unit_scales
from proberoute.probes.final_answer import final_answer_span, without_thinking
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import ANSWER_BUDGET
from proberoute.probes.tokens import ends_of

# Means over: the prompt, the answer, its last tokens, the tokens of its final answer, and its end.
POOLINGS = ("prompt", "answer", "tail", "exact", "end")
_TAIL_TOKENS = 16
_READ_CHARS = 4096
_BATCH = 8


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str


@dataclass(frozen=True)
class Layout:
    """An answer as the encoder reads it: after its prompt, where a model would have generated it."""

    ids: list[int]
    pools: Sequence[Sequence[int]]  # the positions of each of POOLINGS
    facts: list[float]


def describe(encoder: Encoder, answers: Sequence[Answer]) -> Floats:
    """A row for each answer: the deepest layer's POOLINGS, and then FACTS. Each token is read once."""
    rows = []
    for start in range(0, len(answers), _BATCH):
        layouts = [lay_out(encoder, answer) for answer in answers[start : start + _BATCH]]
        for layout, states in zip(layouts, encoder.token_states([each.ids for each in layouts]), strict=True):
            rows.append(descriptor_of(layout, states[-1]))
    return np.stack(rows)


def descriptor_of(layout: Layout, states: Floats) -> Floats:
    states = states * unit_scales(states[None])[0, :, None]
    pooled = [states[positions].mean(axis=0) for positions in layout.pools]
    # Half precision is what the feature cache keeps, so serving sees exactly what training saw.
    return np.concatenate([*pooled, layout.facts]).astype(np.float16)


def lay_out(encoder: Encoder, answer: Answer) -> Layout:
    spec, prompt = encoder.spec, encoder.tokenizer.encode(answer.prompt)
    question, text = (ends_of(each, _READ_CHARS) for each in (answer.prompt, without_thinking(answer.text)))
    tokens, offsets = encoder.tokenizer.with_offsets(text, ANSWER_BUDGET)
    before = [*spec.opening, *prompt, *spec.closing]
    ids = [*before, *tokens, *spec.closing[:1]]

    final, end = final_answer_span(text, question), [len(ids) - 1]
    written = range(len(before), len(before) + len(tokens))
    exact = [
        at
        for at, (start, stop) in zip(written, offsets, strict=True)
        if final and start < final[1] and stop > final[0]
    ]
    asked = range(len(spec.opening), len(spec.opening) + len(prompt))
    pools = [each or end for each in (asked, written, written[-_TAIL_TOKENS:], exact, end)]
    return Layout(ids, pools, facts(question, text, final))
