"""One request's decision, with what it was based on."""

from dataclasses import dataclass

from proberoute.router.plan import Candidate


@dataclass(frozen=True)
class Decision:
    backend: str
    reason: str  # one word from a bounded set, so that it can be a header and a metric's label
    candidates: tuple[Candidate, ...] = ()  # in the config's order; empty when the encoder did not run
    accept_from: float | None = None  # the answer is a draft, kept if it is at least this likely to be right
