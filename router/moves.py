"""What follows a held step: deliver an answer, or ask on. The gateway and `replay` both decide here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proberoute.probes.prediction import Floats, Ints
from proberoute.router.plan import Move, Plan


@dataclass(frozen=True, slots=True)
class Seen:
    """What the held steps so far have shown. `Router.read` makes it."""

    utility: tuple[
        float, ...
    ]  # of each step of the plan: of delivering it if it has run, or else of asking it
    p_right: tuple[float, ...] = ()  # of each draft so far. Drafts are a plan's first steps


def next_move(plan: Plan, seen: Seen) -> Move:
    step = int(best_steps(np.array([seen.utility]))[0])
    delivers = step < len(seen.p_right)
    return Move(step, delivers, seen.p_right[step if delivers else 0] if seen.p_right else None)


def best_steps(utility: Floats) -> Ints:
    """The same, for many prompts at once."""
    steps: Ints = utility.argmax(axis=1)
    return steps


def utility_after_cap(p_right: Sequence[Floats], stand_in_step: int, shape: tuple[int, int]) -> Floats:
    """Once the reference has hit its cap, deliver the likeliest draft, or else ask the stand-in."""
    utility = np.full(shape, -np.inf)
    utility[:, stand_in_step] = 1e-9
    for step, chances in enumerate(p_right):
        utility[:, step] = chances
    return utility
