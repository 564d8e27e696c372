"""Choose a menu of steps, fit its policy at each cost weight, and say what confidence that has spent."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from proberoute.probes.answers.checks import Checks
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.router.plans.policy import PlanPolicy, StepMenu
from proberoute.router.plans.regression import Regression, least_squares
from proberoute.router.plans.replay import TOKENS_A_SECOND, PlanEvidence, Replayed, StepResults
from proberoute.router.promise import Z_95, PolicyPath, moments, risk_weight_for

# Cost weights, as the accuracy that the whole of the reference's mean cost is worth.
_WEIGHTS = tuple(np.geomspace(0.008, 1.5, 80).tolist())
_SEARCH_WEIGHTS = tuple(np.geomspace(0.015, 1, 10).tolist())
_FEWEST_PROMPTS, _SEARCH_PROMPTS, _MOST_PROMPTS = 30, 2000, 30_000
_MOST_TRIED, _MOST_IN_A_MENU = 5, 3  # cheaper backends
_CAP_QUANTILES = (0.85, 0.95)  # few, since each that is tried makes the test stricter
_LEAST_DRAFT_CAP = 1024  # tokens
_WORTH_ADDING = 0.02  # of the bill
_CAUTION = 0.5  # standard errors
_NEAR_TIE = 1.5  # standard errors of the difference
_MARGIN = 1.3  # each menu makes choices of its own too. Without this, ties broke 5.8% of simulated promises


class Usable(NamedTuple):
    """What plans may be made from."""

    cheaper: list[int]  # backends
    drafters: list[int]  # those of them whose answers can be checked
    can_cap: list[int]  # the backends whose recorded lengths can be trusted to set a cap
    rows: Ints  # the prompts that have all that a plan could need


def find_usable(
    checks: Checks, heads: list[int], reference: int, accuracy: Floats, cost_usd: Floats, is_one_call: Bools
) -> Usable | None:
    """All but `checks` are by backend. None if nothing can be drafted or capped."""
    cheapest = {heads[at]: at for at in np.argsort(-cost_usd).tolist()}  # of any that share a head
    cheaper = [
        at
        for at in best_buys(accuracy, cost_usd).tolist()
        if cost_usd[at] < cost_usd[reference] and cheapest[heads[at]] == at and heads[at] != heads[reference]
    ]
    answered = {
        at: np.isfinite(checks.p_right[:, checks.place(heads[at])])
        for at in cheaper
        if checks.drafts[heads[at]] and is_one_call[at]
    }
    # One model with few answers must not take the others' evidence away.
    enough = max(0.8 * max((each.sum() for each in answered.values()), default=0), _FEWEST_PROMPTS)
    drafters = [at for at, each in answered.items() if each.sum() >= enough][:_MOST_TRIED]
    cheaper = [*drafters, *(at for at in cheaper if at not in drafters)][:_MOST_TRIED]
    can_cap = [
        at for at in (reference, *cheaper) if cheaper and checks.can_cap[heads[at]] and is_one_call[at]
    ]
    has_length = np.isfinite(checks.output_tokens[:, heads[reference]]) | (reference not in can_cap)
    rows = np.flatnonzero(np.all([has_length, *(answered[at] for at in drafters)], axis=0))
    if len(rows) < _FEWEST_PROMPTS or not (drafters or reference in can_cap):
        return None
    return Usable(cheaper, drafters, can_cap, rows[:_MOST_PROMPTS])


def best_buys(accuracy: Floats, cost: Floats) -> Ints:
    """Models, beginning with those that fewest others beat in both accuracy and cost."""
    beaten = ((accuracy[:, None] <= accuracy) & (cost[:, None] >= cost)).sum(axis=1)
    return np.lexsort((-accuracy, beaten))


class FittedMenu:
    def __init__(self, menu: StepMenu, answers: PlanEvidence) -> None:
        self.results = results = StepResults(menu, answers)
        self._regressions, self._forecasts, self._held_out = [], [], []
        self._paths: dict[object, PolicyPath[PlanPolicy]] = {}
        for count, stage in enumerate(results.stages):
            losses = results.reference_score[:, None] - results.final_score[count][:, menu.endings(count)]
            features, guesses = stage.features(), stage.guesses()
            chances = np.hstack([losses, -losses]).clip(min=0)
            regression, held_out = Regression.fit(
                features, guesses, chances, results.further_usd[count][:, menu.calls(count)]
            )
            self._regressions.append(regression)
            self._forecasts.append(stage.forecast(regression(features, guesses)))
            self._held_out.append(stage.forecast(held_out))

    def policy(self, cost_weight: float, risk_weight: float) -> PlanPolicy:
        """From the last stage back: a draft's utility is that of the best step after it, less its cost.

        That is fitted to the next stage's predictions, which are far less noisy than the scores. They are
        not the held-out ones: those differ from the rest by their own score, which a fit would find.
        """
        results, slopes = self.results, dict[int, Floats]()
        policy = PlanPolicy(results.menu, self._regressions, cost_weight, risk_weight, 1, slopes)
        for step in reversed(range(len(results.menu.drafters))):
            best = policy.utility(results.stages[step + 1], self._forecasts[step + 1]).max(axis=1)
            forecast = self._forecasts[step]
            features = policy.draft_features(
                results.stages[step], policy.utility_of_endings(forecast), forecast
            )
            slopes[step] = least_squares(features, best - cost_weight * results.cost_usd[:, step])
        return policy

    def replay(self, policy: PlanPolicy) -> Replayed:
        """Each prompt is forecast by a fit without it."""
        return self.results.replay(policy, self._held_out)

    def path(self, risk_weight: float, weights: tuple[float, ...] = _WEIGHTS) -> PolicyPath[PlanPolicy]:
        if (risk_weight, weights) not in self._paths:
            reference_usd = self.results.cost_usd[:, self.results.menu.reference_step].mean()
            policies = [self.policy(weight / reference_usd, risk_weight) for weight in weights]
            policies.insert(0, replace(policies[0], share=0))
            runs = map(self.replay, policies)
            means = [
                moments(each.loss, each.predicted_loss, each.upsets, each.cost_usd).mean(1) for each in runs
            ]
            self._paths[risk_weight, weights] = PolicyPath.of(policies, means, len(self.results.cost_usd))
        return self._paths[risk_weight, weights]


class _TriedMenu(NamedTuple):
    menu: StepMenu
    path: PolicyPath[PlanPolicy]
    saving: float  # that the promise is likely to allow
    losses: Floats  # each prompt's, at that saving


class MenuSearch:
    """It keeps what it has fitted, so routes that differ only in their policy share nearly all the work."""

    def __init__(
        self, answers: PlanEvidence, cheaper: list[int], can_cap: list[int], max_wait_s: float
    ) -> None:
        self._answers, self._cheaper, self._can_cap = answers, cheaper, can_cap
        self.prompts = len(answers.score)
        self._tokens_in_time = max(int(max_wait_s * TOKENS_A_SECOND), 1)
        self.fitted = self._fitted_to_sample = cache(lambda menu: FittedMenu(menu, answers))
        if self.prompts > _SEARCH_PROMPTS:
            sample = answers.take(np.arange(_SEARCH_PROMPTS))  # rows are in the order of their hashes
            self._fitted_to_sample = cache(lambda menu: FittedMenu(menu, sample))

    def best_menu(self, max_loss: float) -> tuple[StepMenu, float]:
        """Add whatever helps most, until nothing does. Also gives the z at which to test the promise."""
        menu, chosen = StepMenu(self._answers.evidence.forecast.reference), None
        history: list[_TriedMenu] = []
        while tried := [self._try(each, max_loss) for each in self._with_one_more_step(menu)]:
            history += tried
            best = max(tried, key=lambda each: each.saving)
            if not chosen or best.saving >= chosen.saving + _WORTH_ADDING:
                chosen = best
            elif menu.drafters or not best.menu.drafters:  # a first drafter may pay only beside a second
                break
            menu = best.menu
        return (chosen.menu, _z_after_choosing(chosen, history, max_loss)) if chosen else (menu, Z_95)

    def _try(self, menu: StepMenu, max_loss: float) -> _TriedMenu:
        fitted = self._fitted_to_sample(menu)
        path = fitted.path(risk_weight_for(self.prompts), _SEARCH_WEIGHTS)
        # The seen loss is noisy, and the predicted one flatters a menu with many choices.
        path = replace(path, prompts=self.prompts, predicted_loss=(path.predicted_loss + path.loss) / 2)
        savings = path.likely_savings(max_loss, _CAUTION)
        best = int(savings.argmax())
        return _TriedMenu(menu, path, savings[best], fitted.replay(path.policies[best]).loss)

    def _with_one_more_step(self, menu: StepMenu) -> Iterator[StepMenu]:
        unused = [each for each in self._cheaper if each not in menu.cheaper]
        for backend in unused if len(menu.cheaper) < _MOST_IN_A_MENU else ():
            if backend in self._answers.drafts:
                caps = *menu.draft_caps, self._draft_cap(backend)
                yield replace(menu, drafters=(*menu.drafters, backend), draft_caps=caps)
            else:
                yield replace(menu, unchecked=(*menu.unchecked, backend))
        if menu.reference in self._can_cap and not menu.cap:
            yield from (
                replace(menu, cap=cap, stand_in=stand_in) for cap, stand_in in self._stand_ins.items()
            )

    def _draft_cap(self, backend: int) -> int:
        """A draft that is twice as long as any in the evidence has most likely run into a loop."""
        longest = np.nanmax(self._answers.output_tokens[:, backend]) if backend in self._can_cap else np.inf
        return int(min(max(2 * longest, _LEAST_DRAFT_CAP), self._tokens_in_time))

    @cached_property
    def _stand_ins(self) -> dict[int, int]:
        """For each cap on the reference that is worth trying. Predictions choose, to spend no confidence."""
        evidence, stand_ins = self._answers.evidence, {}
        reference = evidence.forecast.reference
        tokens = self._answers.output_tokens[:, reference]
        for cap in np.quantile(tokens, _CAP_QUANTILES).clip(min=1).astype(int).tolist():
            if 0 < (hit := tokens > cap).mean() < 0.5:
                cost = evidence.cost_usd[hit].mean(axis=0) / evidence.cost_usd[hit, reference].mean()
                merit = evidence.forecast.p_success[hit].mean(axis=0) - 0.2 * cost
                stand_ins[cap] = self._cheaper[merit[self._cheaper].argmax()]
        return stand_ins


def _z_after_choosing(chosen: _TriedMenu, history: Sequence[_TriedMenu], max_loss: float) -> float:
    """The best of several near ties is partly lucky, so the test must hold for all of them at once.

    That is the 95th percentile of the largest of their errors, which are correlated as their losses are.
    """
    rivals = [chosen.losses]
    for each in history:
        luck = _NEAR_TIE * (each.losses - chosen.losses).std() / np.sqrt(len(each.losses))
        luckier = replace(each.path, predicted_loss=each.path.predicted_loss - luck)
        if each is not chosen and luckier.likely_savings(max_loss, _CAUTION).max() > chosen.saving:
            rivals.append(each.losses)
    if len(rivals := [each for each in rivals if each.std()]) < 2:
        return Z_95
    random = np.random.default_rng(0)
    errors = random.multivariate_normal(np.zeros(len(rivals)), np.corrcoef(rivals), 10_000, method="eigh")
    return Z_95 + _MARGIN * max(float(np.quantile(errors.max(axis=1), 0.95)) - Z_95, 0)
