import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberoute.lab.grading import maths
from proberoute.lab.grading.claim import answer_field
from proberoute.lab.grading.rules import choose_grader, grade_choice, grade_exact, grade_number, grade_phrase

JUDGE = None  # no rule may decide


def score(grade):
    return grade and grade.score


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("So there are 42 eggs in 7 boxes.", "42", 1),
        ("6 * 7 = 48. So there are 48 eggs.", "42", 0),
        ("**Answer:**\n\n42", "42", 1),
        ("The answer is 41. No, wait. The answer is 42.", "42", JUDGE),
        (r"So it is $\boxed{1{,}250}$.", "1250", 1),
        ("Six sevens.\n#### $42.00", "6 * 7\n#### 42", 1),
        ("It is −15.", "-15", 1),
        ("3.5", "3,5", 1),
        ("1.5e3", "$1,500", 1),
        (r"It is \frac{1}{2}", "0.5", 1),
        ("Perhaps 40.", "42", 0),
        *(
            (answer, "42", JUDGE)
            for answer in (
                "It is not 42.",
                "It isn't 42.",
                "The answer is 42 or 43.",
                "The answer is 41 or 42.",
                "More than 42.",
                "Some say 42, wrongly.",
                "Is it 42?",
                "The answer is 42 million.",
                "The answer is 42^2.",
                "The answer is 42!",
                "The answer is minus 42.",
                "The answer is 42. Actually, that is wrong.",
                "There are 40 eggs. A crate holds 42.",
                "There are 42 eggs. So a tray holds 30.",
                "Forty-two, in 3 rows.",
                "3.5 dozen",
                r"It is not $\boxed{42}$.",
                "I cannot say.",
            )
        ),
        ("0.333", "1/3", JUDGE),
        ("25%", "0.25", JUDGE),
        ("2 hours", "120", JUDGE),
    ],
)
def test_a_number_is_graded_only_where_it_is_plainly_the_result(answer, reference, expected):
    question = "A box holds 6 eggs. How many eggs are in 7 boxes?"
    assert score(grade_number(answer, reference, question)) == expected


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from(["{}", "It is {:,}.", "Answer: {:,}.00", r"\boxed{{{}}}"]),
)
def test_a_number_is_right_however_it_is_written_and_its_neighbour_is_not(number, form):
    right, neighbour = (score(grade_number(form.format(number), str(number + off))) for off in (0, 1))
    assert right == 1 and not neighbour


@pytest.mark.parametrize(
    ("answer", "claim"),
    [
        ("B", "B"),
        ("b)", "B"),
        ("C. Mitochondria", "C"),
        ("A cell needs energy. So the answer is (C).", "C"),
        ("Option A is wrong. **Answer:** **D**", "D"),
        (r"\boxed{\text{J}}", "J"),
        ("C. Ribosomes", JUDGE),
        ("C is wrong", JUDGE),
        ("Not (C).", JUDGE),
        ("The answer is C or D.", JUDGE),
        ("The answer is (C). No, on reflection it is D.", JUDGE),
        ("Some think that the answer is C.", JUDGE),
        ("Mitochondria", JUDGE),
    ],
)
def test_a_choice_is_graded_only_where_one_option_is_settled_on(answer, claim):
    question = "What makes energy?\nA. Walls\nB. Ribosomes\nC. Mitochondria"
    assert grade_choice(answer, "(c)", question) == (claim and (claim == "C", claim))


@pytest.mark.parametrize(
    ("answer", "reference", "exact", "phrase"),
    [
        (' "CANBERRA". ', "Canberra", 1, 1),
        ("The capital of Australia is **Canberra**.", "Canberra", 0, 1),
        ("Sydney is larger. So the answer is Canberra.", "Canberra", 0, 1),
        ("Kiev", "Kyiv|Kiev", 1, 1),
        ("True", "yes", 0, 1),
        ("It has no other divisor. **Answer:** Yes", "no", 0, 0),
        ("Canberra is not the capital; Sydney is", "Canberra", 0, JUDGE),
        ("A common wrong guess is Canberra.", "Canberra", 0, JUDGE),
        ("It is Sydney or Canberra.", "Canberra", 0, JUDGE),
        ("Canberra?", "Canberra", 0, JUDGE),
        ("West Virginia", "Virginia", 0, JUDGE),
        ("O+", "O-", 0, JUDGE),
        ("no doubt that it is", "no", 0, JUDGE),
        ("Yes and no.", "yes", 0, JUDGE),
        ("The United States", "USA", 0, JUDGE),
        ("", "?", 0, JUDGE),
    ],
)
def test_a_phrase_is_graded_only_where_it_is_the_whole_claim(answer, reference, exact, phrase):
    by_phrase = grade_phrase(answer, reference, "What is the capital of Australia?")
    assert (grade_exact(answer, reference).score, score(by_phrase)) == (exact, phrase)


@pytest.mark.parametrize(
    ("question", "reference", "grader"),
    [
        ("How many?", "1,250", "number"),
        ("In what year did it end?", "1945", "number"),
        ("Which?", "B", "choice"),
        ("Who?", "A. Lincoln", "phrase"),
        ("Solve it", r"\frac{\pi}{2}", "math"),
        ("Solve it", "3x + 1", "math"),
        ("Where?", "[1, 2)", "math"),
        ("Where?", r"[1, 2) \cup [3, 4]", "math"),
        *(
            ("What does it return?", code, "judge")
            for code in ("[1, 1, 2]", "[1]", "[]", "'a+b'", "('1', 2)")
        ),
        ("When?", "2024-01-05", "phrase"),
        ("Is it positive or negative?", "negative", "phrase"),
        ("Yes or no?", "No", "phrase"),
        ("Why?", "Because air scatters blue light more.", "judge"),
        ("Write a poem", None, "comparison"),
    ],
)
def test_the_reference_chooses_the_grader(question, reference, grader):
    assert choose_grader("auto", question, reference) == grader


@pytest.mark.parametrize("unit", ["1", "1,", "answer is ", " ", "*", "(", "<<", "not "])
def test_a_model_stuck_in_a_loop_is_never_right(unit):
    answer = "The answer is " + unit * 20_000 + "?"
    for grade, reference in ((grade_number, "7"), (grade_choice, "B"), (grade_phrase, "Paris")):
        assert not score(grade(answer, reference))


@pytest.mark.parametrize(
    ("answer", "field"),
    [
        ('```json\n{"reasoning": "Not 0,\nso", "Answer": "None"}\n```', "None"),
        ('{"answer": 8.50, "confidence": 1}', "8.50"),
        ('{"final_answer": true}', "true"),
        *((other, other) for other in ('{"city": "Paris"}', '["answer"]', '"answer"', "4", "{", "[" * 5000)),
    ],
    ids=range(9),
)
def test_of_a_json_object_only_the_answer_is_graded(answer, field):
    assert answer_field(answer) == field


def test_maths_is_compared_by_value_and_never_run_and_doubt_is_left_to_the_judge(tmp_path, monkeypatch):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    cases = [
        (r"So it is $\boxed{\frac{\sqrt{2}}{2}}$.", r"\frac{1}{\sqrt2}", 1),
        (r"The answer is $(x+1)^2$", "x^2 + 2x + 1", 1),
        (r"\frac{\pi}{2}", r"$\pi/2$", 1),
        ("The answer is 3.", r"\frac{1}{3}", 0),
        (r"It cannot be $\frac{1}{3}$.", r"\frac{1}{3}", JUDGE),
        (r"The answer is $1$ or $x$.", "x", JUDGE),
        ("1.41", r"\sqrt{2}", JUDGE),
        (rf"$\boxed{{\text{{{code}}}}}$", r"\{1, 2\}", JUDGE),
    ]

    async def check(grader):
        for answer, reference, expected in cases:
            expression = maths.stated_expression(answer)
            assert score(expression and await grader.grade(expression, reference)) == expected, answer
        assert not score(await grader.grade(code, "1"))
        monkeypatch.setattr(maths, "TIMEOUT_S", 1)
        assert await grader.grade("9^{9^{9^9}}", "x + 1") is JUDGE

    grader = maths.MathGrader()
    try:
        asyncio.run(check(grader))
    finally:
        grader.close()
    assert not (tmp_path / "ran").exists()
