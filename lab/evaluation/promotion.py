"""The few sentences that say whether a new probe should replace the serving one."""

from dataclasses import dataclass
from typing import Literal

from proberoute.lab.evaluation.lineup import FEW_PROMPTS
from proberoute.lab.evaluation.promised import Outcome, in_words
from proberoute.lab.statistics.wording import allowance, decimal, negated, percent, points, ranged
from proberoute.learn.fitting.bootstrap import Figure

Advice = Literal["promote", "keep", "no_clear_difference", "neither"]


@dataclass(frozen=True)
class Gains:
    """Paired differences. Above zero, each is in the new probe's favour."""

    saving: Figure
    accuracy: Figure
    mean_auroc: Figure | None
    brier: Figure


@dataclass(frozen=True)
class Promotion:
    advice: Advice
    headline: str
    details: list[str]


def advise(new: Outcome, serving: Outcome, gains: Gains, limit: float, prompts: int) -> Promotion:
    saving, saves = (gains.saving, "more") if gains.saving.value >= 0 else (negated(gains.saving), "less")
    lead, is_ = (gains.accuracy, "more") if gains.accuracy.value >= 0 else (negated(gains.accuracy), "less")
    details = [
        f"The new probe {in_words(new)}.",
        f"The serving probe {in_words(serving)}.",
        f"Prompt for prompt, the new one saves {ranged(saving, percent)} of the bill {saves}, "
        f"and is {ranged(lead, points, ' points')} {is_} accurate.",
    ]
    if gains.mean_auroc:
        details.append(f"Its lead in AUROC is {ranged(gains.mean_auroc, decimal)}.")
    return Promotion(*_advice(new.loss, serving.loss, gains, limit, prompts), details)


def _advice(new: Figure, serving: Figure, gains: Gains, limit: float, prompts: int) -> tuple[Advice, str]:
    """The limit comes first and the bill second: accuracy within the limit is there to be spent."""
    allowed = f"the {allowance(limit)} allowed"
    saves_more, saves_less = gains.saving.low > 0, gains.saving.high < 0
    more_accurate, less_accurate = gains.accuracy.low > 0, gains.accuracy.high < 0
    if prompts < FEW_PROMPTS:
        return (
            "no_clear_difference",
            f"Keep the serving probe for now: {prompts} prompts are too few to tell.",
        )
    if new.low > limit and serving.low > limit:
        return "neither", f"Serve neither probe: both lose more than {allowed}."
    if new.low > limit:
        return "keep", f"Keep the serving probe: the new one loses more than {allowed}."
    if more_accurate and (serving.low > limit or new.value <= limit < serving.value):
        return "promote", f"Promote the new probe: the serving one loses more than {allowed}."
    if saves_more and new.value <= limit:
        return "promote", f"Promote the new probe: it saves more, and loses no more than {allowed}."
    if more_accurate and not saves_less:
        return "promote", "Promote the new probe: it is more accurate, and not clearly dearer."
    if saves_less and serving.value <= limit:
        return "keep", f"Keep the serving probe: it saves more, and loses no more than {allowed}."
    if less_accurate and (not saves_more or serving.value <= limit):
        reason = (
            f"seems to lose more than {allowed}"
            if saves_more
            else "is less accurate, and not clearly cheaper"
        )
        return "keep", f"Keep the serving probe: the new one {reason}."
    return "no_clear_difference", "Keep the serving probe for now: these prompts show no clear winner."
