"""A plan: which backends one request may ask, in what order, and under which limits. It is plain data."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Candidate:
    """What the probe expects of one backend."""

    name: str
    p_success: float
    output_tokens: float
    cost_usd: float
    utility: float


@dataclass(frozen=True, slots=True)
class Step:
    """Ask one backend. With neither a cap nor a check, its answer goes straight to the client."""

    backend: str
    max_output_tokens: int | None = None  # our own cap: an answer that hits it is thrown away
    check: Literal["whole"] | None = None  # the answer is a draft, which is read before it is delivered

    @property
    def is_held(self) -> bool:
        return bool(self.check or self.max_output_tokens)


@dataclass(frozen=True, slots=True)
class UsualEnd:
    """What plans that began with the same held step came to, on the labelled prompts."""

    calls: tuple[tuple[str, float], ...]  # each backend's cost, in whole answers of its own
    loss: float


@dataclass(frozen=True, slots=True)
class Plan:
    """The first step always runs. After a step that is held, `Router.next_move` says what follows."""

    steps: tuple[Step, ...]
    reason: str  # one word from a bounded set, so that it can be a header and a metric's label
    fallbacks: tuple[str, ...] = ()  # asked in turn, with no cap and no check, once a step has failed
    candidates: tuple[Candidate, ...] = ()  # in the config's order; empty when the encoder did not run
    accept_from: float | None = None  # the least chance that keeps a first draft; `Router.explained` sets it
    prompt_features: tuple[float, ...] = ()  # with the next, what `Router.next_move` needs of the request
    loss_limit: float | None = None
    usual_end: UsualEnd | None = None  # None: it is one call
    proposed: "Plan | None" = None  # routing's own plan, where this one took its place

    @property
    def backend(self) -> str:
        return self.steps[0].backend


@dataclass(frozen=True, slots=True)
class Draft:
    """What a held step showed."""

    step: int  # its place in the plan
    prompt: str  # the text that the probe scored
    params: dict[str, Any]  # the request's body, for its tools and schema
    text: str  # without reasoning, and with a line of JSON for each tool call
    output_tokens: int  # as billed, reasoning included
    mean_logprob: float | None = None
    cut_off: bool = False  # by a limit of tokens that is not ours
    hit_cap: bool = False


@dataclass(frozen=True, slots=True)
class Move:
    """Deliver the answer of a step that has run, or else ask that step."""

    step: int
    delivers: bool
    p_right: float | None = None  # of the draft that is delivered, or else of the first one


@lru_cache(maxsize=4096)
def direct(backend: str, reason: str) -> Plan:
    return Plan((Step(backend),), reason)
