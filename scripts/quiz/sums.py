"""Arithmetic and word problems, from single digits to sums that neither embedded model can do."""

from random import Random

from scripts.quiz import Question

_ASK = (
    "What is {}?",
    "What is {}?",
    "What's {}?",
    "Calculate {}.",
    "How much is {}?",
    "What does {} equal?",
    "Compute {}.",
)
_NAMES = ("Tom", "Sara", "Ali", "Maria", "Chen", "Priya", "Jack", "Emma", "Omar", "Lucy", "Sam", "Nina")
_THINGS = (
    "apples",
    "books",
    "pencils",
    "cookies",
    "marbles",
    "stickers",
    "oranges",
    "coins",
    "cards",
    "balloons",
)


def arithmetic_question(rng: Random) -> Question:
    a, b = (
        rng.randint(2, top)
        for top in rng.choices([(9, 9), (20, 12), (99, 9), (99, 99), (999, 999)], [4, 4, 3, 2, 1])[0]
    )
    small, percent = rng.randint(2, 15), rng.choice([5, 10, 20, 25, 50, 75])
    plus, times = (
        ["{} + {}", "{}+{}", "{} plus {}", "the sum of {} and {}"],
        ["{} * {}", "{} x {}", "{} times {}", "{} multiplied by {}"],
    )
    kinds: list[tuple[int, str, list[str], tuple[int, ...], int]] = [
        (5, "add", plus, (a, b), a + b),
        (4, "subtract", ["{} - {}", "{} minus {}"], (a + b, b), a),
        (6, "multiply", times, (a, b), a * b),
        (4, "divide", ["{} / {}", "{} divided by {}"], (a * small, small), a),
        (1, "square", ["{} squared", "the square of {}"], (a,), a * a),
        (1, "root", ["the square root of {}"], (a * a,), a),
        (1, "half", ["half of {}"], (2 * a,), a),
        (1, "double", ["twice {}", "double {}"], (a,), 2 * a),
        (2, "percent", ["{}% of {}", "{} percent of {}"], (percent, 20 * small), percent * small // 5),
        (1, "add three", ["{} + {} + {}"], (a, b, small), a + b + small),
        (1, "two steps", ["{} * {} + {}"], (small, b, a), small * b + a),
    ]
    _, kind, wordings, numbers, answer = rng.choices(kinds, [kind[0] for kind in kinds])[0]
    prompt = rng.choice(_ASK).format(rng.choice(wordings).format(*numbers))
    return Question(prompt, str(answer), "arithmetic", f"{kind} {sorted(numbers)}", "number")


def word_problem(rng: Random) -> Question:
    top = rng.choice([6, 10, 10, 20, 50, 200])
    a, b, n = rng.randint(2, top), rng.randint(2, top), rng.randint(2, 9)
    (name, friend), things = rng.sample(_NAMES, 2), rng.choice(_THINGS)
    problems = [
        (f"{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?", a + b),
        (f"{name} has {a} {things} and {friend} has {b}. How many do they have together?", a + b),
        (f"There are {a} boys and {b} girls in a club. How many children are in the club?", a + b),
        (f"{name} had {a + b} {things} and gave {b} to {friend}. How many are left?", a),
        (f"I have {a + b} {things} and lose {b}. How many do I have left?", a),
        (f"A bus carries {a + b} people. {b} get off. How many are still on the bus?", a),
        (f"{name} has ${a + b} and spends ${b}. How much money is left?", a),
        (f"A box holds {a} {things}. How many {things} are in {n} boxes?", a * n),
        (f"A ticket costs ${a}. How much do {n} tickets cost?", a * n),
        (f"{name} reads {a} pages a day. How many pages does {name} read in {n} days?", a * n),
        (
            f"A car drives at {10 * n} miles per hour for {n % 4 + 2} hours. How far does it go?",
            10 * n * (n % 4 + 2),
        ),
        (f"{a * n} {things} are shared equally among {n} children. How many does each child get?", a),
        (f"{n} shirts cost ${a * n}. How much does one shirt cost?", a),
        (f"{name} is {a + 5} years old. How old will {name} be in {n} years?", a + 5 + n),
        (f"{name} has {a} {things}. {friend} has twice as many. How many does {friend} have?", 2 * a),
        (f"What is the area of a rectangle that is {a} m long and {n} m wide?", a * n),
        (f"How many minutes are in {n} hours?", 60 * n),
        (f"How many days are in {n} weeks?", 7 * n),
        (f"{name} has {a + n} {things}, gets {b} more, then gives away {n}. How many are left?", a + b),
        (
            f"{name} buys {n} packs of {a + 2} {things} and gives {a} away. How many are left?",
            n * (a + 2) - a,
        ),
        (f"If x + {b} = {a + b}, what is x?", a),
    ]
    kind = rng.randrange(len(problems))
    prompt, answer = problems[kind]
    return Question(prompt, str(answer), "word problem", f"problem {kind} {answer}", "number")
