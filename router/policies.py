"""The rules that pick a backend from a forecast. Each is pure and vectorised."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from proberoute.probes.prediction import Bools, Floats, Ints

DEFAULT_QUALITY_LOSS = 0.01


class PolicyConfig(BaseModel):
    """The `policy` section of router.yaml."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_quality_loss: float | None = Field(None, ge=0, le=1)
    max_mean_cost_usd: float | None = Field(None, ge=0)
    cost_weight: float | None = Field(None, ge=0)
    threshold: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if len(given := self.model_dump(exclude_none=True)) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        return self


@dataclass(frozen=True)
class Forecast:
    """What each backend would do with each prompt. Every array is (prompts, backends)."""

    p_success: Floats
    output_tokens: Floats
    cost_usd: Floats
    eligible: Bools
