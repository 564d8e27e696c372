"""What follows a held step: deliver an answer, or ask on."""

from dataclasses import dataclass

from proberoute.router.plan import Move, Plan


@dataclass(frozen=True, slots=True)
class Seen:
    """What the drafts so far have shown. `Router.read` makes it."""

    p_right: float | None  # None: the draft was not whole


def next_move(plan: Plan, seen: Seen) -> Move:
    if seen.p_right is not None and seen.p_right >= (plan.accept_from or 0):
        return Move(0, delivers=True, p_right=seen.p_right)
    return Move(1, delivers=False, p_right=seen.p_right)
