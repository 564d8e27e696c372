"""How a model errs on a prompt when it is asked again and again, and so whether asking again can help."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from proberoute.probes.heads import Linear, sigmoid
from proberoute.probes.names import Name
from proberoute.probes.prediction import Floats, Ints

ERROR_TYPES = ("always_right", "sometimes_wrong", "consistently_wrong", "scattered")
Pick = Literal["majority", "answer_head"]
# A vote needs the right answer to be the commonest. The answer head can also find a rare one.
HELPED: dict[Pick, tuple[str, ...]] = {
    "majority": ("sometimes_wrong",),
    "answer_head": ("sometimes_wrong", "scattered"),
}


class Sampling(BaseModel):
    """So many answers from another backend, of which one is picked."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    of: Name  # in router.yaml, a backend's name; in results and in a probe, its head's
    count: int = Field(ge=2, le=64)
    pick: Pick = "majority"


@dataclass(frozen=True)
class TypeHeads(Linear):
    """Log-odds of each type, for each head that had them labelled."""

    heads: Ints  # those heads' places in the probe
    # Each head of several samples that is predicted from the types, and its base's place in `heads`.
    sampled: Ints  # (sampled heads,), as is the next
    bases: Ints
    gains: Floats  # (sampled heads, types): what it gains over one sample on a prompt of each type

    def chances(self, states: Floats, texts: Sequence[str]) -> Floats:
        return type_chances(self(states, texts))

    def with_gains(self, p_success: Floats, chances: Floats) -> Floats:
        """Several samples do as well as one, and better only as far as the prompt's likely type allows."""
        shaped = p_success.copy()
        gain = np.einsum("nst,st->ns", chances[:, self.bases], self.gains)
        shaped[:, self.sampled] = (p_success[:, self.heads[self.bases]] + gain).clip(0, 1)
        return shaped


def type_chances(log_odds: Floats) -> Floats:
    """As (prompts, heads, types). Each type was fitted against the rest, so they are scaled to sum to one."""
    chances = sigmoid(log_odds.astype(float)).reshape(len(log_odds), -1, len(ERROR_TYPES)) + 1e-9
    shares: Floats = chances / chances.sum(axis=2, keepdims=True)
    return shares
