import operator
import re

import polars as pl

from scripts.quiz.facts import all_facts
from scripts.quiz.generate import generate_prompts
from scripts.quiz.grade import grade, mentions

QUIZ = generate_prompts(2000)


def test_a_seed_fixes_the_prompts_and_a_smaller_quiz_is_the_start_of_a_larger():
    assert generate_prompts(50).equals(QUIZ.head(50))
    assert not generate_prompts(50, seed=1).equals(QUIZ.head(50))
    assert QUIZ["prompt"].is_unique().all()


def test_a_quarter_is_held_out_and_rewordings_stay_together():
    assert 0.2 < (QUIZ["split"] == "test").mean() < 0.3
    subjects = QUIZ.group_by("subject").agg(pl.len(), pl.col("split").n_unique())
    assert subjects["len"].max() > 1
    assert subjects["split"].max() == 1


def test_repeating_a_question_never_answers_it():
    for _, wordings, subject, reference in all_facts():
        assert reference
        assert not any(mentions(wording.format(subject), reference) for wording in wordings), subject


def test_plain_sums_have_the_right_reference():
    operations = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
    checked = 0
    for prompt, reference in QUIZ.filter(task="arithmetic").select("prompt", "reference").rows():
        if sum_ := re.fullmatch(r"\D+(\d+) ?([-+*/]) ?(\d+)\D*", prompt):
            assert operations[sum_[2]](int(sum_[1]), int(sum_[3])) == int(reference)
            checked += 1
    assert checked > 100


def test_the_quizs_own_grader_passes_each_reference_and_fails_a_shrug():
    for row in generate_prompts(100).iter_rows(named=True):
        assert grade(f"It is {row['reference'].split('|')[0]}.", row) and not grade("Hmm.", row), row
