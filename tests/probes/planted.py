"""A real probe on the real encoder, trained on a rule that the tests know."""

import functools
import itertools
import random

import numpy as np

from proberoute.learn.examples import Examples
from proberoute.learn.fit import fit_probe
from proberoute.probes.checkpoint import DEFAULT_ENCODER, DEFAULT_REVISION
from proberoute.probes.encoder import Encoder
from proberoute.probes.folder import save_probe
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.spec import EncoderSpec

# Two layers keep the tests quick.
SPEC = EncoderSpec(
    model=DEFAULT_ENCODER,
    revision=DEFAULT_REVISION,
    layers=(1, 2),
    token_budget=256,
    opening=(1, 4093, 198),
    closing=(2, 198, 1, 520, 9531, 198),
)
_PAIRS = random.Random(0).sample(list(itertools.permutations(range(2, 30), 2)), 230)
_EASY = [f"What is {a} plus {b}?" for a, b in _PAIRS]
_HARD = [f"Prove that no group of order {a * b} acts freely on the {b}-sphere." for a, b in _PAIRS]
TRAINING_EASY, TRAINING_HARD = _EASY[30:], _HARD[30:]
# None of these was trained on.
EASY, HARD = _EASY[:8], _HARD[:8]


def examples_of(models, texts, score, output_tokens):
    hashes = prompt_hashes(texts)
    order = hashes.argsort()
    return Examples(
        models=tuple(models),
        hashes=hashes[order],
        texts=[texts[row] for row in order],
        input_tokens=np.array([4 + len(texts[row]) // 4 for row in order], float),
        score=np.array(score, float)[order],
        billed_input_tokens=np.full(np.shape(score), np.nan),
        billed_output_tokens=np.array(output_tokens, float)[order],
        is_binary=True,
    )


@functools.cache
def planted(heads=("cheap", "strong")):
    """Every head gets the easy prompts, and only the last gets the hard ones, whose answers are long."""
    texts = [*TRAINING_EASY, *dict.fromkeys(TRAINING_HARD)]
    is_easy = [text in TRAINING_EASY for text in texts]
    score = [[easy or head == heads[-1] for head in heads] for easy in is_easy]
    output_tokens = [[20 if easy else 200] * len(heads) for easy in is_easy]
    return fit_probe(examples_of(heads, texts, score, output_tokens), Encoder(SPEC))


def planted_probe(folder, heads=("cheap", "strong")):
    save_probe(planted(tuple(heads)), folder)
    return folder
