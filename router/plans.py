"""Plans of several calls: settle their promise, write one for a request, and read its drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from proberoute.probes.answers.checks import Checks
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.answers.signs import Gist
from proberoute.probes.errors import ConfigError
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import Probe, Proof
from proberoute.router.moves import Seen, best_steps, utility_after_cap
from proberoute.router.plan import Draft, Plan, Step
from proberoute.router.policies import Forecast, PolicyConfig, is_drawn
from proberoute.router.promise import Promise, risk_weight_for
from proberoute.router.recipe import PlanPolicy, Recipe, Verdicts
from proberoute.router.recorded import Recorded
from proberoute.router.search import FittedRecipe, find_recipe
from proberoute.router.shortlist import Shortlist
from proberoute.router.tally import TOKENS_A_SECOND, Tally

_WORTH_HOLDING = 0.02  # if fewer of the prompts than this would be held, single calls do as well
_CHANCES = np.linspace(0.01, 1, 100)


@dataclass(frozen=True)
class Plans:
    policy: PlanPolicy
    promise: Promise[PlanPolicy] | None  # None under a given cost weight
    tally: Tally  # on the evidence
    usual_tokens: float  # of the first draft

    @classmethod
    def settle(
        cls,
        recorded: Recorded,
        shortlist: Shortlist,
        asked: PolicyConfig,
        max_wait_s: float,
        is_required: bool,
        proof: Proof | None = None,
    ) -> Self | None:
        """None if plans are not expected to beat single calls. The test's result has no part in that."""
        most_tokens = max(int(max_wait_s * TOKENS_A_SECOND), 1)
        recipe, z = find_recipe(recorded, shortlist, most_tokens, asked.loss_limit)
        if not (recipe.drafters or recipe.cap):
            return None
        fitted, promise = FittedRecipe(recipe, recorded), None
        if asked.cost_weight is not None:
            policy = likely = fitted.policy(asked.cost_weight, risk_weight=0)
        elif asked.max_mean_cost_usd is not None:
            try:
                promise = fitted.path(risk_weight=0).keep_budget(asked.max_mean_cost_usd)
            except ConfigError:  # single calls, which may use any backend, can keep it
                if is_required:
                    raise
                return None
            policy = likely = promise.policy
        else:
            path = replace(fitted.path(risk_weight_for(len(recorded.score))), z=z).held_to(proof)
            first = 1 + int(path.expected_savings(asked.loss_limit)[1:].argmax())
            promise = path.from_shares_of(first).keep_quality(asked.loss_limit)
            policy, likely = promise.policy, path.policies[first]
        held = fitted.replay(likely).asked[:, : recipe.stand_in_step].any(axis=1)
        if held.mean() < _WORTH_HOLDING and not is_required:
            return None
        tally = Tally.of(fitted.script, fitted.replay(replace(policy, share=1)), policy.share)
        return cls(policy, promise, tally, float(np.median(np.nan_to_num(fitted.script.output_tokens[:, 0]))))

    @property
    def recipe(self) -> Recipe:
        return self.policy.recipe

    def policy_under(self, loss_limit: float | None) -> PlanPolicy:
        under = self.promise and self.promise.under
        return under(loss_limit) if under and loss_limit is not None else self.policy

    def plan(
        self, forecast: Forecast, names: Sequence[str], loss_limit: float | None, most_tokens: int | None
    ) -> Plan:
        """For one familiar prompt. `most_tokens` is the client's own limit."""
        policy, recipe = self.policy_under(loss_limit), self.recipe
        features, first = recipe.prompt_features(forecast), recipe.reference_step
        if is_drawn(forecast, policy.share)[0]:
            first = int(best_steps(policy.utility(0, policy.outlook(features, []), features))[0])
        is_capped = bool(recipe.cap) and _own_cap(recipe.cap, most_tokens) is not None
        if first > recipe.capped_step or (first == recipe.capped_step and not is_capped):
            return Plan((Step(names[recipe.backends[first]]),), "routed")

        drafts = zip(recipe.drafters[first:], recipe.draft_caps[first:], strict=True)
        steps = [Step(names[backend], _own_cap(cap, most_tokens), "whole") for backend, cap in drafts]
        reference, is_drafted = names[recipe.reference], bool(steps)
        if is_capped:
            steps += [Step(reference, recipe.cap), Step(names[recipe.backends[recipe.stand_in_step]])]
        if not is_drafted:
            return Plan(tuple(steps), "routed")
        return Plan(
            (*steps, Step(reference)),
            "routed",
            accept_from=self._accept_from(policy, features),
            prompt_features=tuple(features[0].tolist()),
            loss_limit=loss_limit,
        )

    def read(
        self, plan: Plan, drafts: Sequence[Draft], probe: Probe, checks: Checks, heads: Sequence[int]
    ) -> Seen:
        """`heads` has each backend's place in the probe."""
        recipe, verdicts = self.recipe, []
        gists: dict[int, Gist] = {}
        for draft in drafts:
            if plan.steps[draft.step].check:
                backend = recipe.drafters[draft.step]
                logprob = np.nan if draft.mean_logprob is None else draft.mean_logprob
                gist = Gist.of(draft.prompt, draft.params, draft.text, draft.output_tokens, logprob)
                p_right = _chance(
                    probe, checks, heads[backend], draft, gist, plan.candidates[backend].p_success
                )
                agreement = {other: np.array([gist.agreement(theirs)]) for other, theirs in gists.items()}
                tokens = (draft.hit_cap and plan.steps[draft.step].max_output_tokens) or draft.output_tokens
                verdicts.append(Verdicts(np.array([p_right]), np.array([tokens], float), agreement))
                gists[backend] = gist
        chances = [each.p_right for each in verdicts]
        if np.isnan(chances).any():  # when in doubt, pay
            return Seen((*[0.0] * (len(plan.steps) - 1), 1))
        if not plan.steps[drafts[-1].step].check:
            utility = utility_after_cap(chances, drafts[-1].step + 1, (1, len(plan.steps)))[0].tolist()
        else:
            policy, features = self.policy_under(plan.loss_limit), np.array([plan.prompt_features])
            utility = policy.utility(len(verdicts), policy.outlook(features, verdicts), features)[0].tolist()
            utility = utility[: recipe.reference_step + 1]
            if len(plan.steps) < len(utility):  # with no cap, the reference takes the capped step's place
                utility[recipe.capped_step :] = [max(utility[recipe.capped_step :])]
        return Seen(tuple(utility), tuple(float(each[0]) for each in chances))

    def _accept_from(self, policy: PlanPolicy, features: Floats) -> float:
        """The least chance at which a first draft of the usual length is delivered at once."""
        many = np.broadcast_to(features, (len(_CHANCES), features.shape[1]))
        verdicts = Verdicts(_CHANCES, np.full(len(_CHANCES), self.usual_tokens), {})
        is_kept = best_steps(policy.utility(1, policy.outlook(many, [verdicts]), many)) == 0
        return round(float(_CHANCES[is_kept].min(initial=1)), 2)


def _own_cap(cap: int | None, most_tokens: int | None) -> int | None:
    return None if cap and most_tokens and most_tokens <= cap else cap


def _chance(probe: Probe, checks: Checks, head: int, draft: Draft, gist: Gist, p_success: float) -> float:
    """NaN if it cannot be judged."""
    if draft.hit_cap:
        return 0
    if draft.cut_off or not gist.text.strip():
        return np.nan
    by_answer_head = np.full(1, np.nan)
    if checks.needs_encoder(head):
        by_answer_head = probe.check_answers([Answer(draft.prompt, draft.text)], [probe.heads[head]])
    return float(checks.chances(head, [gist], np.array([p_success]), by_answer_head)[0])
