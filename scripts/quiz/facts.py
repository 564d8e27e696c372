"""Short facts, from ones that everybody knows to obscure ones."""

import tomllib
from functools import cache
from pathlib import Path
from random import Random

from scripts.quiz import Question


def fact_question(rng: Random) -> Question:
    topic, wordings, subject, reference = rng.choice(all_facts())
    return Question(rng.choice(wordings).format(subject), reference, "fact", f"{topic} {subject}", "phrase")


@cache
def all_facts() -> list[tuple[str, list[str], str, str]]:
    topics = tomllib.loads(Path(__file__).with_name("facts.toml").read_text(encoding="utf-8"))
    pairs = (
        (topic, pair.strip().partition(": "))
        for topic in topics
        for pair in topics[topic]["facts"].split(";")
    )
    return [
        (topic, topics[topic]["wordings"], subject, reference) for topic, (subject, _, reference) in pairs
    ]
