"""A real probe with answer heads. On some prompts only the cheap model's answer shows whether it is right."""

import functools
import itertools
import random

import numpy as np

from proberoute.learn.answers import Graded, with_answer_heads
from proberoute.learn.fit import fit_probe
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.encoder import Encoder
from tests.probes import planted

_PAIRS = random.Random(1).sample(list(itertools.permutations(range(2, 30), 2)), 88)
_TOSS_UPS = [f"How many legs have {a} cats and {b} hens?" for a, b in _PAIRS]
TOSS_UP, TRAINING_TOSS_UPS = _TOSS_UPS[0], _TOSS_UPS[8:]
SURE, UNSURE = "Count them all up, and the total is clear. ", "Sorry, I really do not know, maybe not. "


@functools.cache
def planted_with_answers():
    rng = random.Random(2)
    is_right = dict.fromkeys(planted.TRAINING_EASY[:40], True) | dict.fromkeys(
        planted.TRAINING_HARD[:40], False
    )
    is_right |= {text: rng.random() < 0.6 for text in TRAINING_TOSS_UPS}
    score = [[right, True] for right in is_right.values()]
    examples = planted.examples_of(("cheap", "strong"), list(is_right), score, np.full(np.shape(score), 20))
    answers = [
        Answer(text, (SURE if is_right[text] else UNSURE) * rng.choice([1] * 6 + [2, 2, 2, 13]))
        for text in examples.texts
    ]
    graded = {0: Graded(answers, np.arange(len(answers)), examples.score[:, 0])}
    return with_answer_heads(fit_probe(examples, Encoder(planted.SPEC)), graded, examples.folds)
