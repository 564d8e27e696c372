"""The planted probe, with an answer head for `cheap` that has learned to distrust a hedge."""

import functools

import numpy as np

from proberoute.learn.answers import Graded, with_answer_heads
from proberoute.probes.answers.descriptor import Answer
from tests.probes.planted import TRAINING_EASY, planted

SURE, UNSURE = "The sum is 4.", "Hmm, no idea, maybe 5?"


@functools.cache
def with_planted_answer_head():
    answers = [Answer(text, [UNSURE, SURE][at % 2]) for at, text in enumerate(TRAINING_EASY[:20])]
    rows = np.arange(len(answers))
    return with_answer_heads(planted(), {0: Graded(answers, rows, rows % 2.0)}, rows % 5)
