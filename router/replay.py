"""What a policy's plans would have done with recorded answers. The promise and `evaluate` both use this."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from proberoute.probes.answers.checks import EMPTY
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.router.moves import best_steps, utility_after_cap
from proberoute.router.policies import is_drawn
from proberoute.router.recipe import PlanPolicy, Recipe, StepOutlook
from proberoute.router.recorded import Recorded


class Replayed(NamedTuple):
    """For each prompt."""

    score: Floats
    cost_usd: Floats
    delivered: Ints  # the step whose answer the client got
    asked: Bools  # (prompts, steps)
    predicted_loss: Floats
    upsets: Floats  # the predicted chance of faring otherwise than the reference


class Script:
    """What each of a recipe's steps would have given, as (prompts, steps)."""

    def __init__(self, recipe: Recipe, recorded: Recorded) -> None:
        self.recipe, self.forecast = recipe, recorded.evidence.forecast
        self.prompt_features = recipe.prompt_features(self.forecast)
        limits = np.array([cap or np.inf for cap in recipe.caps])
        self.hit_cap = recorded.output_tokens[:, recipe.backends] > limits
        self.output_tokens = np.minimum(recorded.output_tokens[:, recipe.backends], limits)
        self.cost_usd = np.column_stack(list(map(recorded.cost_usd, recipe.backends, recipe.caps)))
        self.score = recorded.evidence.score[:, recipe.backends]
        self.score[:, : recipe.capped_step] = recorded.score[:, recipe.drafters]
        self.reference_score = self.score[:, recipe.reference_step]
        # A score may be a mean over several answers, but a cap throws away one in particular.
        self._luck = np.nan_to_num(self.reference_score - recorded.score[:, recipe.reference])

        self.drafts, self.failed = [], []
        for step, backend in enumerate(recipe.drafters):
            verdicts, is_cut = recorded.verdicts[backend], self.hit_cap[:, step]
            p_right = np.where(is_cut, 0, np.fmax(verdicts.p_right, 0))
            self.drafts.append(replace(verdicts, p_right=p_right, output_tokens=self.output_tokens[:, step]))
            self.failed.append(~is_cut & ((verdicts.p_right == EMPTY) | np.isnan(verdicts.p_right)))
        # For each stage, the step that ends the plan if the reference then hits its cap.
        chances, shape = [each.p_right for each in self.drafts], self.score.shape
        self.after_cap = [
            best_steps(utility_after_cap(chances[:stage], recipe.stand_in_step, shape))
            for stage in range(len(chances) + 1)
        ]

    def ending(self, stage: int, step: int) -> tuple[Floats, Floats]:
        """Each prompt's score and further cost, if this step were chosen at this stage to end the plan."""
        if step != self.recipe.capped_step:
            return self.score[:, step], self.cost_usd[:, step] * (step >= stage)
        hit, then = self.hit_cap[:, step], self.after_cap[stage]
        picks = np.arange(len(then)), then
        stands_in = hit & (then == self.recipe.stand_in_step)
        score = np.where(hit, self.score[picks] + self._luck, self.reference_score)
        return score, self.cost_usd[:, step] + stands_in * self.cost_usd[picks]


def replay(policy: PlanPolicy, script: Script, outlooks: Sequence[StepOutlook] | None = None) -> Replayed:
    """On the evidence that the policy was fitted to, give the `outlooks` that never saw their own prompt."""
    recipe, features = policy.recipe, script.prompt_features
    asked = np.zeros(script.score.shape, bool)
    delivered = np.full(len(asked), recipe.reference_step)
    score, lose, win = script.reference_score.copy(), *np.zeros((2, len(asked)))
    is_open = script.forecast.familiar & is_drawn(script.forecast, policy.share)
    for stage in range(len(recipe.drafters) + 1):
        outlook = outlooks[stage] if outlooks else policy.outlook(features, script.drafts[:stage])
        chosen = best_steps(policy.utility(stage, outlook, features))
        for step in recipe.endings(stage):
            rows = np.flatnonzero(is_open & (chosen == step))
            asked[rows, step], delivered[rows] = True, step
            score[rows] = script.ending(stage, step)[0][rows]
            lose[rows], win[rows] = outlook.lose[rows, step], outlook.win[rows, step]
            if step == recipe.capped_step:
                cut = rows[script.hit_cap[rows, step]]
                delivered[cut] = script.after_cap[stage][cut]
        if stage < len(recipe.drafters):
            asked[:, stage] = is_open & (chosen == stage)
            is_open = asked[:, stage] & ~script.failed[stage]  # the gateway then asks the reference
    asked[np.arange(len(asked)), delivered] = True
    cost_usd = np.einsum("ns,ns->n", asked, script.cost_usd)
    return Replayed(score, cost_usd, delivered, asked, lose - win, lose + win)
