"""Choose a recipe, fit its policy at every cost weight, and say how much confidence the choice has spent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from proberoute.probes.prediction import Floats
from proberoute.router.promise import Z_95, Path, risk_weight_for
from proberoute.router.recipe import PlanPolicy, Recipe, outlook_of, stage_features, stage_guesses
from proberoute.router.recorded import Recorded
from proberoute.router.regression import Regression
from proberoute.router.replay import Replayed, Script, replay
from proberoute.router.shortlist import Shortlist

# In points of accuracy for the whole of the reference's mean cost.
_WEIGHTS = np.geomspace(0.008, 1.5, 80)
_SEARCH_WEIGHTS = np.geomspace(0.015, 1, 10)
_SEARCH_PROMPTS = 2000
_MOST_MEMBERS = 3
_CAP_QUANTILES = (0.85, 0.95)  # few, since each that is tried makes the test stricter
_WORTH_ADDING = 0.02  # of the bill
_CAUTION = 0.5  # standard errors
_NEAR_TIE = 1.5  # standard errors of the difference
_MARGIN = 1.3  # each recipe makes choices of its own too. Without this, ties broke 5.8% of simulated promises


class FittedRecipe:
    def __init__(self, recipe: Recipe, recorded: Recorded) -> None:
        self.script = script = Script(recipe, recorded)
        self.regressions, self.outlooks = [], []  # each prompt's outlook is from a fit without it
        self._served_outlooks = []
        for stage in range(len(recipe.drafters) + 1):
            drafts, prompts = script.drafts[:stage], len(script.score)
            scores = [script.ending(stage, step)[0] for step in recipe.endings(stage)]
            losses = script.reference_score - np.reshape(scores, (-1, prompts))
            known = recipe, script.prompt_features, drafts
            inputs = stage_features(*known), stage_guesses(*known)
            regression, held_out = Regression.fit(
                *inputs,
                np.vstack([losses, -losses]).clip(min=0).T,
                np.column_stack([script.ending(stage, step)[1] for step in recipe.calls(stage)]),
            )
            self.regressions.append(regression)
            self.outlooks.append(outlook_of(recipe, held_out, drafts))
            self._served_outlooks.append(outlook_of(recipe, regression(*inputs), drafts))

    def policy(self, cost_weight: float, risk_weight: float) -> PlanPolicy:
        """From the last stage back: a draft's utility is that of the best step after it, less its cost.

        That is fitted to the next stage's predictions, which are far less noisy than the scores. They are
        not the held-out ones: those differ from the rest by their own score, which a fit would find.
        """
        script, features = self.script, self.script.prompt_features
        slopes: dict[int, Floats] = {}
        policy = PlanPolicy(script.recipe, tuple(self.regressions), cost_weight, risk_weight, 1, slopes)
        best = policy.utility_of_endings(self._served_outlooks[-1]).max(axis=1)
        for stage in reversed(range(len(script.drafts))):
            outlook = self._served_outlooks[stage]
            grounds = policy.grounds_for_draft(stage, policy.utility_of_endings(outlook), outlook, features)
            slopes[stage] = _least_squares(grounds, best - cost_weight * script.cost_usd[:, stage])
            best = policy.utility(stage, outlook, features).max(axis=1)
        return policy

    def replay(self, policy: PlanPolicy) -> Replayed:
        return replay(policy, self.script, self.outlooks)

    def path(self, risk_weight: float, weights: Floats = _WEIGHTS) -> Path[PlanPolicy]:
        script = self.script
        reference_usd = script.cost_usd[:, script.recipe.reference_step].mean()
        policies = [self.policy(weight / reference_usd, risk_weight) for weight in weights.tolist()]
        policies.insert(0, replace(policies[0], share=0))
        runs = map(self.replay, policies)
        outcomes = (
            (script.reference_score - run.score, run.predicted_loss, run.upsets, run.cost_usd) for run in runs
        )
        return Path.of(policies, outcomes, len(script.score))


@dataclass(frozen=True)
class _Tried:
    recipe: Recipe
    path: Path[PlanPolicy]
    saving: float  # that the promise is likely to allow
    losses: Floats  # each prompt's, at that saving


def find_recipe(
    recorded: Recorded, shortlist: Shortlist, most_tokens: int, max_loss: float
) -> tuple[Recipe, float]:
    """Add whatever helps most, until nothing does. Also gives the z at which the promise must be tested."""
    prompts = len(recorded.score)
    sample = recorded.take(np.arange(min(prompts, _SEARCH_PROMPTS)))  # rows are in the order of their hashes

    def tried(recipe: Recipe) -> _Tried:
        fitted = FittedRecipe(recipe, sample)
        path = fitted.path(risk_weight_for(prompts), _SEARCH_WEIGHTS)
        # The seen loss is noisy, and the predicted one flatters a recipe with many choices.
        path = replace(path, prompts=prompts, predicted_loss=(path.predicted_loss + path.loss) / 2)
        savings = path.likely_savings(max_loss, _CAUTION)
        run = fitted.replay(path.policies[int(savings.argmax())])
        return _Tried(recipe, path, savings.max(), fitted.script.reference_score - run.score)

    recipe, chosen = Recipe(recorded.evidence.forecast.reference), None
    history: list[_Tried] = []
    while round_ := list(map(tried, _additions(recipe, recorded, shortlist, most_tokens))):
        history += round_
        best = max(round_, key=lambda each: each.saving)
        if not chosen or best.saving >= chosen.saving + _WORTH_ADDING:
            chosen = best
        elif recipe.drafters or not best.recipe.drafters:  # a first drafter may pay only beside a second
            break
        recipe = best.recipe
    return (chosen.recipe, _z_after_choosing(chosen, history, max_loss)) if chosen else (recipe, Z_95)


def _additions(
    recipe: Recipe, recorded: Recorded, shortlist: Shortlist, most_tokens: int
) -> Iterator[Recipe]:
    candidates = list(shortlist.backends)
    for backend in candidates if len(recipe.members) < _MOST_MEMBERS else ():
        if backend in recipe.members:
            continue
        if backend not in recorded.verdicts:
            yield replace(recipe, others=(*recipe.others, backend))
            continue
        cap = most_tokens if (recorded.output_tokens[:, backend] > most_tokens).any() else None
        yield replace(recipe, drafters=(*recipe.drafters, backend), draft_caps=(*recipe.draft_caps, cap))
    if recipe.cap or not shortlist.can_cap:
        return
    tokens, evidence = recorded.output_tokens[:, recipe.reference], recorded.evidence
    for cap in np.unique(np.quantile(tokens, _CAP_QUANTILES).clip(min=1).astype(int)).tolist():
        if 0 < (hit := tokens > cap).mean() < 0.5:
            # The stand-in is chosen by the predictions, so that the choice spends no confidence.
            cost = evidence.cost_usd[hit].mean(axis=0) / evidence.cost_usd[hit, recipe.reference].mean()
            merit = evidence.forecast.p_success[hit].mean(axis=0) - 0.2 * cost
            yield replace(recipe, cap=cap, stand_in=candidates[merit[candidates].argmax()])


def _z_after_choosing(chosen: _Tried, history: Sequence[_Tried], max_loss: float) -> float:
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


def _least_squares(grounds: Floats, target: Floats) -> Floats:
    """The first of the grounds is a constant. Others that hardly vary get no weight."""
    centre = grounds[1:].mean(axis=1)
    varying = grounds[1:] - centre[:, None]
    gram = varying @ varying.T
    gram += np.diag(1e-3 * gram.diagonal() + 1e-8 * len(target))
    slopes = np.linalg.solve(gram, varying @ target)
    return np.append(target.mean() - centre @ slopes, slopes)
