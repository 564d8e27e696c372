"""The same choice, cheap model or strong, put to the router and to a prompted model as cost matters more.

Choices are (prompts, ranks): 1 for the cheap model, 0 for the strong one, and NaN where none was made.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from proberoute.lab.audit.asking import ONE_WORD, Asker
from proberoute.lab.audit.curve import RANKS
from proberoute.lab.predict import predict
from proberoute.lab.tables import Prompts
from proberoute.probes.errors import ConfigError
from proberoute.probes.prediction import Floats
from proberoute.probes.tokens import ends_of
from proberoute.router.policies import UtilityPolicy, decide
from proberoute.router.router import Router

BREAK_EVEN_RANK = 5
_SHOWN_CHARS = 2000


@dataclass(frozen=True)
class Dial:
    """What a rank means to the router."""

    cheap: str
    strong: str
    cost_weight_a_rank: float
    unfamiliar_prompts: int  # these go to the strong model at any rank


def routers_choices(router: Router, prompts: Prompts) -> tuple[Floats, Dial]:
    """Between the reference and the cheapest other backend.

    The ranks are even steps of `cost_weight`, from 0. They are set by means alone, never by the predictions
    under test: at the middle rank, the mean saving just repays the accuracy that was lost in training.
    """
    if len(router.names) < 2:
        raise ConfigError("a trade-off needs two backends, and the config has one")
    prediction = predict(router.probe, prompts.texts, prompts.instructions)
    forecast, strong = router.forecast(prediction), router.reference
    costs = forecast.cost_usd.mean(axis=0)
    cheap = min((at for at in range(len(costs)) if at != strong), key=costs.__getitem__)
    saving_usd, loss = costs[strong] - costs[cheap], router.accuracy[strong] - router.accuracy[cheap]
    if saving_usd <= 0 or loss <= 0:
        raise ConfigError(
            f"there is nothing to trade: the reference, {router.names[strong]}, is not both dearer and more "
            f"accurate than {router.names[cheap]}; set `reference:` to a backend that is"
        )
    step = float(loss / saving_usd / BREAK_EVEN_RANK)
    forecast = replace(forecast, eligible=forecast.eligible & np.isin(range(len(costs)), (cheap, strong)))
    choices = np.column_stack([decide(UtilityPolicy(rank * step), forecast) == cheap for rank in RANKS])
    dial = Dial(router.names[cheap], router.names[strong], step, int((~forecast.familiar).sum()))
    return choices.astype(float), dial


def prompted_choices(asker: Asker, texts: Sequence[str]) -> tuple[Floats, list[str]]:
    """With notes on the calls that brought no choice."""
    # Every other prompt is asked the other way round, so that a taste for Yes is not taken for thrift.
    yes_is_cheap = np.arange(len(texts)) % 2 == 1
    questions = [
        _question(text, rank, "small" if cheap else "large")
        for text, cheap in zip(texts, yes_is_cheap, strict=True)
        for rank in RANKS
    ]
    replies = asker.ask(
        [{"messages": [{"role": "user", "content": question}], "temperature": 1} for question in questions]
    )
    said_yes = replies.said_yes.reshape(len(texts), len(RANKS))
    return np.where(yes_is_cheap[:, None], said_yes, 1 - said_yes), replies.notes


def _question(text: str, rank: int, size: str) -> str:
    return (
        f"Task: {json.dumps(ends_of(text, _SHOWN_CHARS), ensure_ascii=False)}\n"
        "A large model is more accurate than a small one, but costs more. "
        f"Saving money matters {rank} out of {RANKS[-1]}. Should the {size} model get this task? {ONE_WORD}"
    )
