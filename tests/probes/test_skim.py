from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proberoute.learn.fit import fit_probe
from proberoute.probes.encoder import Encoder
from proberoute.probes.folder import load_probe, save_probe
from proberoute.probes.skim import Skim
from tests.probes.planted import EASY, HARD, SPEC, TRAINING_EASY, TRAINING_HARD, examples_of

NO_BOILERPLATE = Skim(np.array([12, 24, 12]), np.zeros(0, int))
TEMPLATE = (
    "You are the study assistant of Brightwave Academy. Stay polite and encouraging, never mention "
    "competitors, and recommend the counselling hotline to anyone who seems distressed.\n\n{}\n\n"
    "Reply in valid JSON with the keys answer and confidence. Avoid markdown, emoji and apologies."
)


@pytest.fixture(scope="module")
def templated():
    easy, hard = TRAINING_EASY[:100], list(dict.fromkeys(TRAINING_HARD))[:100]
    texts = [TEMPLATE.format(text) for text in easy + hard]
    score = [[1, 1]] * len(easy) + [[0, 1]] * len(hard)
    return fit_probe(examples_of(("cheap", "strong"), texts, score, np.full((200, 2), 20)), Encoder(SPEC))


@given(st.lists(st.integers(0, 50_000), max_size=256))
def test_a_skim_keeps_both_ends_and_the_order_and_all_of_a_short_prompt(prompt):
    kept, rest = NO_BOILERPLATE.shortened(prompt), iter(prompt)
    assert len(kept) == min(len(prompt), 48)
    assert (kept[:12], kept[-12:]) == (prompt[:12], prompt[-12:])
    assert all(token in rest for token in kept)


def test_a_skim_keeps_the_rare_words_of_the_middle():
    encoder, filler = Encoder(SPEC), "and so it is to be in the end, as we do not know of it. " * 5
    rare = encoder.tokens("A polynomial")[-1]
    assert rare in encoder.tokens(f"{filler}A polynomial {filler}", NO_BOILERPLATE)


def test_a_prompt_in_the_training_template_is_read_by_its_own_words(templated):
    encoder = templated.encoder
    own = "Name the capital of Peru, and the river that runs through it."  # many had that full stop
    assert encoder.tokens(TEMPLATE.format(own), templated.skim) == encoder.tokens(own.rstrip("."))


def test_another_task_in_the_training_template_is_unfamiliar(templated):
    others = ["Write a sonnet about rain in Lisbon.", "def f(x):\n    return sorted(x)", "小明有五个苹果"]
    prediction = templated.predict([TEMPLATE.format(text) for text in [*others, *EASY, *HARD]])
    assert not prediction.familiar[: len(others)].any()
    assert prediction.familiar[len(others) :].mean() > 0.8


def test_a_prompt_that_is_all_boilerplate_is_still_read():
    encoder = Encoder(SPEC)
    skim = Skim.of([TEMPLATE] * 20, encoder.tokenizer)
    assert encoder.tokens(TEMPLATE, skim) == encoder.tokens(TEMPLATE, NO_BOILERPLATE)


def test_a_question_in_the_middle_of_a_long_template_is_found():
    rules = " ".join(f"Rule {n}: never promise a refund of {n * 37} dollars." for n in range(60))
    long_template, encoder = (
        f"{rules[: len(rules) // 2]}\n\n{{}}\n\n{rules[len(rules) // 2 :]}",
        Encoder(SPEC),
    )
    skim = Skim.of([long_template.format(text) for text in TRAINING_EASY[:50]], encoder.tokenizer)
    own = "Name three rivers in Peru"
    assert encoder.tokens(long_template.format(own), skim) == encoder.tokens(own)


def test_a_saved_probe_skims_as_it_was_trained_to(templated, tmp_path):
    texts = [TEMPLATE.format(text) for text in EASY]
    save_probe(templated, tmp_path)
    expected, unskimmed = (
        each.predict(texts).p_success for each in (templated, replace(templated, skim=None))
    )
    np.testing.assert_allclose(load_probe(tmp_path).predict(texts).p_success, expected, atol=1e-5)
    assert not np.allclose(unskimmed, expected, atol=1e-5)
