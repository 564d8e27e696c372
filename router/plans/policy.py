"""The steps that a plan may take, and the policy that chooses the next one.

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
from proberoute.probes.prediction import Floats, Ints
from proberoute.router.plans.regression import Regression
from proberoute.router.policies import Forecast

# The client waits for a held answer, so holding it must gain this much accuracy and this share of the cost.
_LEAST_GAIN, _LEAST_SAVING = 0.002, 0.01
_UNUSABLE_LOG_ODDS = -3.0  # stands for a draft that may not be delivered
_CAPPED_UPSETS = 0.02  # a first guess at how often a cap loses an answer, and how often it wins one


@dataclass(frozen=True)
class StepMenu:
    """The steps from which each prompt's plan is drawn. Backends are given by their place in the router.

    Steps are numbered: each draft, the capped reference, the stand-in, the reference, and then each of the
    `cheaper` backends asked with no check.
    """

    reference: int
    drafters: tuple[int, ...] = ()  # in the order in which they are asked
    draft_caps: tuple[int, ...] = ()
    unchecked: tuple[int, ...] = ()  # cheaper backends whose answers cannot be checked
    cap: int | None = None  # on the reference
    stand_in: int | None = None  # answers when the reference hits its cap, if no draft can

    @property
    def cheaper(self) -> tuple[int, ...]:
        return self.drafters + self.unchecked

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
        return [*self.drafters, self.reference, stand_in, self.reference, *self.cheaper]

    @property
    def caps(self) -> list[int | None]:
        return [*self.draft_caps, self.cap, *[None] * (len(self.cheaper) + 2)]

    def endings(self, stage: int) -> list[int]:
        """The steps, other than the reference, that can end the plan at a stage."""
        plain = range(self.reference_step + 1, len(self.backends))
        return [*(range(stage) if stage else plain), *[self.capped_step] * bool(self.cap)]

    def calls(self, stage: int) -> list[int]:
        """The steps that could be paid for next."""
        drafts = [stage] * (stage < len(self.drafters))
        return [*drafts, self.reference_step, *(step for step in self.endings(stage) if step >= stage)]

    def prompt_features(self, forecast: Forecast) -> Floats:
        """The log-odds of success and the log of the cost: at the reference, then at each cheaper backend."""
        columns = [self.reference, *self.cheaper]
        pairs = logit(forecast.p_success[:, columns]), np.log(forecast.cost_usd[:, columns] + 1e-9)
        return np.dstack(pairs).reshape(len(forecast.p_success), -1)


class CheckedDrafts(NamedTuple):
    """What the check made of one backend's draft, for each prompt."""

    p_right: Floats  # zero: it may not be delivered
    output_tokens: Floats
    agreement: Mapping[int, Floats]  # with other backends' drafts, as (prompts, AGREEMENTS)


class StepForecast(NamedTuple):
    """What is expected of each step at one stage, as (prompts, steps)."""

    lose: Floats  # the chance of failing where the reference would succeed; infinite if the step is ruled out
    win: Floats  # and the other way round
    cost_usd: Floats


class Stage(NamedTuple):
    """All that is known of each prompt after some drafts, and how a regression reads it."""

    menu: StepMenu
    prompt_features: Floats
    drafts: Sequence[CheckedDrafts] = ()

    def features(self) -> Floats:
        if not (drafts := self.drafts):
            return self.prompt_features
        log_odds = [np.where(each.p_right > 0, logit(each.p_right), _UNUSABLE_LOG_ODDS) for each in drafts]
        columns = [self.prompt_features[:, : 2 * (len(drafts) + 1)], *log_odds]
        columns += [np.log1p(np.nan_to_num(each.output_tokens)) for each in drafts]
        for one, other in combinations(range(len(drafts)), 2):
            are_usable = (drafts[one].p_right > 0) & (drafts[other].p_right > 0)
            agreement = drafts[other].agreement[self.menu.drafters[one]] * are_usable[:, None]
            # Which of two is the likelier to be right matters only where they differ.
            columns += [agreement, agreement.max(axis=1) * (log_odds[one] - log_odds[other])]
        return np.column_stack(columns)

    def guesses(self) -> Floats:
        """What the regression starts from: that each backend is right or wrong on its own."""
        menu, prompt_features, drafts = self
        endings, places = menu.endings(len(drafts)), [menu.reference, *menu.cheaper]
        p_success, log_costs = sigmoid(prompt_features[:, ::2]), prompt_features[:, 1::2]
        lose, win = np.full((2, len(endings), len(p_success)), _CAPPED_UPSETS)
        for at, step in enumerate(endings):
            if step != menu.capped_step:
                own = drafts[step].p_right if drafts else p_success[:, places.index(menu.backends[step])]
                lose[at], win[at] = p_success[:, 0] * (1 - own), own * (1 - p_success[:, 0])
        costs = [log_costs[:, places.index(menu.backends[step])] for step in menu.calls(len(drafts))]
        return np.vstack([logit(lose), logit(win), costs]).T

    def forecast(self, predicted: Floats) -> StepForecast:
        """The regression predicts each ending's loss, then its win, and then each call's cost."""
        menu, _, drafts = self
        endings, calls = menu.endings(len(drafts)), menu.calls(len(drafts))
        lose, win, cost_usd = np.zeros((3, len(menu.backends), len(predicted))).transpose(0, 2, 1)
        lose[:], lose[:, menu.reference_step] = np.inf, 0
        lose[:, endings], win[:, endings], cost_usd[:, calls] = np.split(
            predicted, [len(endings), 2 * len(endings)], axis=1
        )
        for step, each in enumerate(drafts):
            lose[each.p_right <= 0, step] = np.inf
        return StepForecast(lose, win, cost_usd)

    def step_after_cap(self, stand_in_step: int) -> Ints:
        """Once the reference has hit its cap: the likeliest draft, or else the stand-in."""
        chances = [np.zeros(len(self.prompt_features)), *(each.p_right for each in self.drafts)]
        likeliest = np.argmax(chances, axis=0)
        return np.where(likeliest, likeliest - 1, stand_in_step)


@dataclass(frozen=True)
class PlanPolicy:
    menu: StepMenu
    regressions: Sequence[Regression]  # one for each stage
    cost_weight: float  # as in UtilityPolicy, as are the next two
    risk_weight: float
    share: float
    draft_slopes: Mapping[int, Floats]  # by stage: from `draft_features` to the utility of one more draft

    def forecast(self, stage: Stage) -> StepForecast:
        return stage.forecast(self.regressions[len(stage.drafts)](stage.features(), stage.guesses()))

    def next_step(self, stage: Stage, forecast: StepForecast | None = None) -> Ints:
        """Each prompt's best step, to ask or to deliver. The gateway and `replay` both decide here."""
        steps: Ints = self.utility(stage, forecast or self.forecast(stage)).argmax(axis=1)
        return steps

    def utility(self, stage: Stage, forecast: StepForecast) -> Floats:
        """Of each step, as (prompts, steps). Minus infinity where it cannot be taken."""
        utility, step = self.utility_of_endings(forecast), len(stage.drafts)
        if step < len(self.menu.drafters):
            features = self.draft_features(stage, utility, forecast)
            gain = np.einsum("fn,f->n", features, self.draft_slopes[step])
            utility[:, step] = gain - self._charge_for_holding(forecast)
        return utility

    def utility_of_endings(self, forecast: StepForecast) -> Floats:
        utility: Floats = forecast.win * (1 - self.risk_weight) - forecast.lose * (1 + self.risk_weight)
        utility -= self.cost_weight * forecast.cost_usd
        utility[:, self.menu.capped_step] -= self._charge_for_holding(forecast)
        return utility

    def draft_features(self, stage: Stage, utility: Floats, forecast: StepForecast) -> Floats:
        """A draft is worth most where settling for a cheap answer and paying for the reference are close."""
        menu, step = self.menu, len(stage.drafts)
        pay = np.maximum(utility[:, menu.reference_step], utility[:, menu.capped_step])
        cheap = utility[:, :step].max(axis=1) if step else utility[:, menu.reference_step + 1]
        settle, price = np.maximum(cheap, -1), self.cost_weight * forecast.cost_usd[:, step]
        log_odds = stage.prompt_features[:, 0], stage.prompt_features[:, 2 * step + 2]
        return np.array(
            [np.ones(len(pay)), pay, settle, np.maximum(pay, settle), (pay - settle) ** 2, price, *log_odds]
        )

    def _charge_for_holding(self, forecast: StepForecast) -> Floats:
        return _LEAST_GAIN + _LEAST_SAVING * self.cost_weight * forecast.cost_usd[:, self.menu.reference_step]
