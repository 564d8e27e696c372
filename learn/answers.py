"""Fit the answer heads, which read an answer with the encoder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from proberoute.learn.examples import MIN_PROMPTS, Examples
from proberoute.learn.features import cached_descriptors
from proberoute.learn.fitting.answers import fit_answer_head
from proberoute.learn.progress import Progress, quiet
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.answers.heads import AnswerHeads
from proberoute.probes.prediction import Floats, Ints
from proberoute.probes.probe import Probe


@dataclass(frozen=True)
class Graded:
    """One model's answers to training prompts."""

    answers: list[Answer]
    rows: Ints  # each one's prompt among the examples
    score: Floats


def graded_answers(examples: Examples) -> dict[int, Graded]:
    """By head, for the models that have enough."""
    if not (responses := examples.responses):
        return {}
    is_fair = np.isfinite(examples.fair_score) & np.isfinite(responses.score)
    graded = {}
    for head, texts in enumerate(responses.text.T):
        rows = np.flatnonzero(is_fair[:, head] & [text is not None for text in texts])
        if len(rows) >= MIN_PROMPTS:
            answers = [Answer(examples.texts[row], texts[row]) for row in rows]
            graded[head] = Graded(answers, rows, responses.score[rows, head])
    return graded


def with_answer_heads(
    probe: Probe, graded: Mapping[int, Graded], folds: Ints, progress: Progress = quiet
) -> Probe:
    fits = {
        head: fit_answer_head(
            cached_descriptors(probe.encoder, each.answers, progress), each.score, folds[each.rows]
        )
        for head, each in graded.items()
    }
    models, features = len(probe.heads), len(next(iter(fits.values())).weights)
    weights, bias = np.zeros((models, 1, features), np.float32), np.full((models, 1), np.nan)
    blind = np.zeros((models, folds.max() + 1, features), np.float32)
    score, p_whole = np.full((2, *probe.held_out.score.shape), np.nan)
    for head, fit in fits.items():
        rows = graded[head].rows
        weights[head], bias[head], blind[head] = fit.weights, fit.bias, fit.weights
        blind[head, np.unique(folds[rows])] = fit.by_fold
        score[rows, head], p_whole[rows, head] = graded[head].score, fit.held_out
    return replace(probe, answer_heads=AnswerHeads(weights, bias, score, p_whole, blind))
