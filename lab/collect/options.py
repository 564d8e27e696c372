"""The settings of one run of `collect`."""

import math
from dataclasses import dataclass
from typing import Literal

from proberoute.lab.grading.choose import GRADERS
from proberoute.probes.errors import ConfigError

Label = Literal["success_rate", "greedy", "maj_at_k", "pass_at_k"]


@dataclass(frozen=True)
class Options:
    samples: int = 1
    max_cost_usd: float | None = None
    grader: str = "auto"
    judge: str | None = None  # None: the reference backend
    label: Label = "success_rate"
    backends: tuple[str, ...] = ()  # empty: all
    temperature: float | None = None
    max_tokens: int | None = None
    concurrency: int = 100
    requests_per_minute: float | None = None

    def __post_init__(self) -> None:
        if not all(math.isfinite(value) for value in vars(self).values() if isinstance(value, float)):
            raise ConfigError("--max-cost, --temperature and --requests-per-minute need finite numbers")
        if self.grader not in ("auto", *GRADERS) and not self.has_custom_grader:
            raise ConfigError(f"--grader is one of auto, {', '.join(GRADERS)}, or FILE.py:FUNCTION")

    @property
    def has_custom_grader(self) -> bool:
        return ".py" in self.grader
