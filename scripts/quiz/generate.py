"""Mix the kinds of question into a PROMPTS table."""

import random
from itertools import cycle

import polars as pl

from scripts.quiz import Question
from scripts.quiz.facts import fact_question
from scripts.quiz.sums import arithmetic_question, word_problem

TEST_SHARE = 0.25
_MIX = (
    fact_question,
    arithmetic_question,
    fact_question,
    word_problem,
    arithmetic_question,
    fact_question,
    word_problem,
)


def generate_prompts(count: int, seed: int = 0) -> pl.DataFrame:
    """Distinct prompts. With one seed, a smaller table is the start of a larger one."""
    rng = random.Random(seed)
    questions: dict[str, Question] = {}
    for make in cycle(_MIX):
        if len(questions) == count:
            break
        question = make(rng)
        prompt = _as_typed(question.prompt, rng)
        questions.setdefault(prompt, question._replace(prompt=prompt))
    is_test = [random.Random(f"{seed} {one.subject}").random() < TEST_SHARE for one in questions.values()]
    return pl.DataFrame(list(questions.values()), schema=Question._fields, orient="row").with_columns(
        id=pl.Series([f"quiz-{number}" for number in range(1, count + 1)]),
        split=pl.Series(["test" if test else "train" for test in is_test]),
    )


def _as_typed(prompt: str, rng: random.Random) -> str:
    """Most people type a tidy sentence. Some are hasty, and some ask for brevity."""
    hasty, brief = (
        prompt.lower().rstrip("?."),
        f"{prompt} {rng.choice(['Answer briefly.', 'Just the answer, please.'])}",
    )
    return rng.choices([prompt, hasty, brief], weights=[80, 12, 8])[0]
