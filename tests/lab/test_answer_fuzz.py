"""Whatever a model writes, reading its answer gives a span that fits, and never crashes or hangs."""

import math
import random

import pytest

from proberoute.lab.grading.claim import answer_field
from proberoute.lab.grading.rules import choose_grader, grade_choice, grade_exact, grade_number, grade_phrase
from proberoute.probes.answers.workings import facts
from proberoute.probes.final_answer import final_answer, words_of
from proberoute.probes.final_number import final_number

NUMBERS = r"0 1 12 007 ٣ ² ５ ,000 .5 e9 e-99 /0 <<2>> \frac{1}{2} \frac{1}{0}"
MARKS = r""", . - − + * x ÷ / ^ % $ = << >> #### ** _ | ' " ( ) [ ] { } {,} \, \$ \boxed{ \text{"""
WORDS = "answer: is not yes ten twenty -one million ſix fİve ß A) B <think> </think> Paris 北"
ODD = ("1" * 45, "3." + "1" * 35, "\u0301", "\u202f", "\ud800", "\x00", "\r\n")
PIECES = [*f"{NUMBERS} {MARKS} {WORDS}".split(), *ODD]


def texts(count):
    draw = random.Random(0)
    for _ in range(count):
        yield [
            "".join(
                draw.choice(PIECES) + draw.choice(["", "", " ", "\n"]) for _ in range(draw.randrange(most))
            )
            for most in (9, 4, 4)
        ]


def test_a_claim_stands_within_its_text_and_gives_finite_facts():
    for text, question, _ in texts(1500):
        found = final_answer(text, question)
        assert not found or (found.claim and 0 <= found.span[0] < found.span[1] <= len(text)), text
        assert all(map(math.isfinite, facts(question, text, found and found.span))), text


def test_a_numbers_span_holds_that_number_alone():
    for text, question, _ in texts(1500):
        if found := final_number(text, question):
            marked = text[slice(*found[1])]
            assert final_number(marked) == (found[0], (0, len(marked))), text


def test_any_answer_and_reference_get_a_grade_or_go_to_the_judge():
    for text, question, reference in texts(1000):
        assert choose_grader("auto", question, reference)
        for grade in (grade_number, grade_choice, grade_exact, grade_phrase):
            found = grade(answer_field(text), reference)
            assert found is None or found.score in (0, 1)


@pytest.mark.parametrize("unit", ["1", "\u0f73\u05b0"], ids=["digits", "accents"])
def test_a_long_run_does_not_hang(unit):
    """In quadratic time, each of these would take minutes."""
    text = "(" + unit * 200_000 + "?"
    assert choose_grader("auto", "Why?", text) == "judge"
    assert len(words_of(text)) <= len(text)
    assert grade_exact(text, "Paris").score == 0
