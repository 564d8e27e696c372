import asyncio
import random
import string
from types import SimpleNamespace

import numpy as np
import pytest

from proberoute.backends.picking import Picker, majority
from proberoute.learn.answers import Graded, with_answer_heads
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.error_types import Sampling
from proberoute.probes.hashing import prompt_hashes
from tests.probes.planted import TRAINING_EASY, planted


@pytest.mark.parametrize(
    ("texts", "picked"),
    [
        (["7", "It is 1,200.", "1200.0"], 1),
        (["7", "8", "8", "7"], 0),
        (["", "", "7"], 2),
        (["7...", "7...", "The answer is 8..."], 2),
        (["The answer is 8 and...", "8"], 1),
        (["", "So we...", "..."], 1),
        (['{"a": 2, "b": 2}', '{"a": 1, "b": 2}', '{"b":2,"a":1}'], 1),
        (["[" * 100_000, "7", "7"], 1),
    ],
    ids=["wording", "tie", "empty", "cut off", "finished first", "no claims", "json", "deep"],
)
def test_the_vote(texts, picked):
    answers = [SimpleNamespace(text=text, cut_off=text.endswith("...")) for text in texts]
    assert majority("What is 3 + 4?", answers) == picked


def test_the_answer_head_does_not_pick_from_memory_on_a_prompt_that_it_was_trained_on():
    """Each prompt's right answer is a word drawn at random, so only a leak can find it."""
    rng, probe = random.Random(0), planted()
    texts = dict(zip(prompt_hashes(TRAINING_EASY), TRAINING_EASY, strict=True))
    rows = np.flatnonzero(np.isin(probe.held_out.hashes, list(texts)))[:40]
    prompts = [texts[key] for key in probe.held_out.hashes[rows]]
    pairs = [["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(2)] for _ in rows]
    answers = [Answer(prompt, text) for prompt, pair in zip(prompts, pairs, strict=True) for text in pair]
    graded = Graded(answers, rows.repeat(2), np.tile([0.0, 1.0], len(rows)))
    probe = with_answer_heads(probe, {0: graded}, np.arange(len(probe.held_out.hashes)) % 5)
    picker = Picker("best", Sampling(of="cheap", count=2, pick="answer_head"), probe)

    async def picks():
        return [
            await picker.pick(
                [{"role": "user", "content": prompt}], [SimpleNamespace(text=text) for text in pair]
            )
            for prompt, pair in zip(prompts, pairs, strict=True)
        ]

    from_memory = probe.check_answers(answers, ["cheap"] * len(answers)).reshape(-1, 2).argmax(axis=1).mean()
    assert abs(np.mean(asyncio.run(picks())) - 0.5) < 0.25 < abs(from_memory - 0.5)
