"""A recipe is the menu of steps from which each prompt's plan is drawn. A policy weighs those steps.

Stage 0 is before any call, and stage N is after N drafts. At each, a regression says what every step that
could come next would lose, win and cost against the reference.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from proberoute.probes.heads import logit, sigmoid
from proberoute.probes.prediction import Floats
from proberoute.router.policies import Forecast
from proberoute.router.regression import Regression

_TOLL, _TOLL_SHARE = 0.002, 0.01  # of accuracy, and of the reference's cost
_VOID_LOG_ODDS = -3.0
_CAPPED_UPSETS = 0.02


@dataclass(frozen=True)
class Recipe:
    """Backends are given by their place in the router.

    Its steps are numbered: each draft, the capped reference, the stand-in, the reference, and then each
    of the `members` asked plainly.
    """

    reference: int
    drafters: tuple[int, ...] = ()  # in the order in which they are asked
    draft_caps: tuple[int | None, ...] = ()
    others: tuple[int, ...] = ()  # these are only ever asked plainly
    cap: int | None = None  # on the reference
    stand_in: int | None = None  # answers when the reference hits its cap, if no draft can

    @property
    def members(self) -> tuple[int, ...]:
        return self.drafters + self.others

    @property
    def capped_step(self) -> int:
        return len(self.drafters)

    @property
    def stand_in_step(self) -> int:
        return len(self.drafters) + 1

    @property
    def reference_step(self) -> int:
        return len(self.drafters) + 2

    @cached_property
    def backends(self) -> list[int]:
        """Of each step."""
        stand_in = self.reference if self.stand_in is None else self.stand_in
        return [*self.drafters, self.reference, stand_in, self.reference, *self.members]

    @property
    def caps(self) -> list[int | None]:
        return [*self.draft_caps, self.cap, *[None] * (len(self.members) + 2)]

    def endings(self, stage: int) -> list[int]:
        """The steps, other than the reference, that can end the plan at a stage."""
        plain = range(self.reference_step + 1, len(self.backends))
        return [*(range(stage) if stage else plain), *[self.capped_step] * bool(self.cap)]

    def calls(self, stage: int) -> list[int]:
        """The steps that could be paid for next."""
        drafts = [stage] * (stage < len(self.drafters))
        return [*drafts, self.reference_step, *(step for step in self.endings(stage) if step >= stage)]

    def prompt_features(self, forecast: Forecast) -> Floats:
        """Two for the reference, and two for each member."""
        columns = [self.reference, *self.members]
        pairs = logit(forecast.p_success[:, columns]), np.log(forecast.cost_usd[:, columns] + 1e-9)
        return np.dstack(pairs).reshape(len(forecast.p_success), -1)


@dataclass(frozen=True)
class Verdicts:
    """What the check made of one backend's drafts, for each prompt."""

    p_right: Floats  # zero: it may not be delivered
    output_tokens: Floats
    agreement: Mapping[int, Floats]  # with other backends' drafts, as (prompts, AGREEMENTS)


class StepOutlook(NamedTuple):
    """What is expected of each step at one stage, as (prompts, steps)."""

    lose: Floats  # the chance of failing where the reference would succeed; infinite if the step is ruled out
    win: Floats  # and the other way round
    cost_usd: Floats


def stage_features(recipe: Recipe, prompt_features: Floats, drafts: Sequence[Verdicts]) -> Floats:
    if not drafts:
        return prompt_features
    log_odds = [np.where(each.p_right > 0, logit(each.p_right), _VOID_LOG_ODDS) for each in drafts]
    columns = [prompt_features[:, : 2 * (len(drafts) + 1)], *log_odds]
    columns += [np.log1p(np.nan_to_num(each.output_tokens)) for each in drafts]
    for one, other in combinations(range(len(drafts)), 2):
        are_whole = (drafts[one].p_right > 0) & (drafts[other].p_right > 0)
        agreement = drafts[other].agreement[recipe.drafters[one]] * are_whole[:, None]
        # Which of two is the likelier to be right matters only where they differ.
        columns += [agreement, agreement.max(axis=1) * (log_odds[one] - log_odds[other])]
    return np.column_stack(columns)


def stage_guesses(recipe: Recipe, prompt_features: Floats, drafts: Sequence[Verdicts]) -> Floats:
    """What a stage's regression starts from: that each backend is right or wrong on its own."""
    stage, places = len(drafts), [recipe.reference, *recipe.members]
    p_success, log_costs = sigmoid(prompt_features[:, ::2]), prompt_features[:, 1::2]
    lose, win = np.full((2, len(recipe.endings(stage)), len(p_success)), _CAPPED_UPSETS)
    for at, step in enumerate(recipe.endings(stage)):
        if step != recipe.capped_step:
            own = drafts[step].p_right if stage else p_success[:, places.index(recipe.backends[step])]
            lose[at], win[at] = p_success[:, 0] * (1 - own), own * (1 - p_success[:, 0])
    costs = [log_costs[:, places.index(recipe.backends[step])] for step in recipe.calls(stage)]
    return np.vstack([logit(lose), logit(win), costs]).T


def outlook_of(recipe: Recipe, predicted: Floats, drafts: Sequence[Verdicts]) -> StepOutlook:
    """From a stage's regression, which predicts each ending's loss, then its win, then each call's cost."""
    endings, calls = recipe.endings(len(drafts)), recipe.calls(len(drafts))
    lose, win, cost_usd = np.zeros((3, len(recipe.backends), len(predicted))).transpose(0, 2, 1)
    lose[:], lose[:, recipe.reference_step] = np.inf, 0
    lose[:, endings], win[:, endings], cost_usd[:, calls] = np.split(
        predicted, [len(endings), 2 * len(endings)], axis=1
    )
    for step, each in enumerate(drafts):
        lose[each.p_right <= 0, step] = np.inf
    return StepOutlook(lose, win, cost_usd)


@dataclass(frozen=True)
class PlanPolicy:
    recipe: Recipe
    regressions: tuple[Regression, ...]  # one for each stage
    cost_weight: float  # as in UtilityPolicy, as are the next two
    risk_weight: float
    share: float
    # For each draft: from `grounds_for_draft` to the utility that asking for it leads to.
    draft_utility: Mapping[int, Floats]

    def outlook(self, prompt_features: Floats, drafts: Sequence[Verdicts]) -> StepOutlook:
        known = self.recipe, prompt_features, drafts
        predicted = self.regressions[len(drafts)](stage_features(*known), stage_guesses(*known))
        return outlook_of(self.recipe, predicted, drafts)

    def utility(self, stage: int, outlook: StepOutlook, prompt_features: Floats) -> Floats:
        """Of each step, as (prompts, steps). Minus infinity where it cannot be taken."""
        utility = self.utility_of_endings(outlook)
        if stage < len(self.recipe.drafters):
            grounds = self.grounds_for_draft(stage, utility, outlook, prompt_features)
            utility[:, stage] = np.einsum("gn,g->n", grounds, self.draft_utility[stage]) - self._toll(outlook)
        return utility

    def utility_of_endings(self, outlook: StepOutlook) -> Floats:
        lose, win, cost_usd = outlook
        utility: Floats = win * (1 - self.risk_weight) - lose * (1 + self.risk_weight)
        utility -= self.cost_weight * cost_usd
        utility[:, self.recipe.capped_step] -= self._toll(outlook)
        return utility

    def _toll(self, outlook: StepOutlook) -> Floats:
        """What holding an answer back must be expected to gain, since the client waits for it."""
        return _TOLL + _TOLL_SHARE * self.cost_weight * outlook.cost_usd[:, self.recipe.reference_step]

    def grounds_for_draft(
        self, stage: int, utility: Floats, outlook: StepOutlook, prompt_features: Floats
    ) -> Floats:
        """A draft is worth most where settling for a cheap answer and paying for the reference are close."""
        recipe = self.recipe
        pay = np.maximum(utility[:, recipe.reference_step], utility[:, recipe.capped_step])
        settle = np.maximum(
            utility[:, :stage].max(axis=1) if stage else utility[:, recipe.reference_step + 1], -1
        )
        price = self.cost_weight * outlook.cost_usd[:, stage]
        chances = prompt_features[:, 0], prompt_features[:, 2 * stage + 2]
        return np.array(
            [np.ones(len(pay)), pay, settle, np.maximum(pay, settle), (pay - settle) ** 2, price, *chances]
        )
