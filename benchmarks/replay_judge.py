"""A judge that knows which answers are right, and errs on purpose."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class NoisyJudge:
    fails_right: float = 0.05  # how often it calls a right answer wrong
    passes_wrong: float = 0.1
    picks_first: float = 0.05  # how often it says "only the first" without reading

    def verdict(self, first: bool, second: bool, chance: random.Random) -> tuple[bool, bool]:
        if chance.random() < self.picks_first:
            return True, False
        return self._grade(first, chance), self._grade(second, chance)

    def _grade(self, is_right: bool, chance: random.Random) -> bool:
        return chance.random() >= self.fails_right if is_right else chance.random() < self.passes_wrong


FLAWLESS = NoisyJudge(0, 0, 0)
