"""Settle the promise for plans, write one request's plan, and say what follows each of its held steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from proberoute.probes.answers.signs import Gist
from proberoute.probes.errors import ConfigError
from proberoute.probes.probe import Proof
from proberoute.router.plan import Draft, Move, Plan, Step, UsualEnd, direct
from proberoute.router.plans.policy import CheckedDrafts, PlanPolicy, Stage, StepMenu
from proberoute.router.plans.replay import StepUse
from proberoute.router.plans.search import MenuSearch
from proberoute.router.policies import Forecast, PolicyConfig, is_drawn
from proberoute.router.promise import Promise, risk_weight_for

# With fewer, choosing a menu spends more confidence than its checks repay, and single calls prove more.
_FEWEST_TO_PROVE = 150  # prompts
_WORTH_HOLDING = 0.02  # if fewer of the prompts than this would be held, single calls do as well
_CHANCES = np.linspace(0.01, 1, 100)


@dataclass(frozen=True)
class Plans:
    policy: PlanPolicy
    promise: Promise[PlanPolicy] | None  # None under a given cost weight
    names: Sequence[str]  # of the router's backends
    steps: list[StepUse]  # on the evidence, as are the rest
    added_wait_s: float
    stream_wait_s: float
    usual_draft_tokens: float
    usual_ends: dict[int, UsualEnd]  # by the first step

    @classmethod
    def settle(
        cls,
        search: MenuSearch,
        names: Sequence[str],
        asked: PolicyConfig,
        is_required: bool,
        proof: Proof | None = None,
    ) -> Self | None:
        """None if plans are not expected to beat single calls. The test's result has no part in that."""
        if asked.has_loss_limit and search.prompts < _FEWEST_TO_PROVE and not is_required:
            return None
        menu, z = search.best_menu(asked.loss_limit)
        if not (menu.drafters or menu.cap):
            return None
        fitted, promise = search.fitted(menu), None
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
            path = replace(fitted.path(risk_weight_for(search.prompts)), z=z).held_to(proof)
            first = 1 + int(path.expected_savings(asked.loss_limit)[1:].argmax())
            promise = path.from_shares_of(first).keep_quality(asked.loss_limit)
            policy, likely = promise.policy, path.policies[first]
        is_held = fitted.replay(likely).asked[:, : menu.stand_in_step].any(axis=1)
        if is_held.mean() < _WORTH_HOLDING and not is_required:
            return None
        run = fitted.replay(replace(policy, share=1))
        added_s, stream_s = (policy.share * float(each.mean()) for each in run.waits_s)
        usual_tokens = float(np.median(np.nan_to_num(fitted.results.output_tokens[:, 0])))
        steps = run.steps(names, policy.share)
        ends = {step: run.usual_end(names, step) for step in (0, menu.capped_step)}
        return cls(policy, promise, names, steps, added_s, stream_s, usual_tokens, ends)

    @property
    def menu(self) -> StepMenu:
        return self.policy.menu

    def policy_under(self, loss_limit: float | None) -> PlanPolicy:
        under = self.promise and self.promise.under
        return under(loss_limit) if under and loss_limit is not None else self.policy

    def plan(self, forecast: Forecast, loss_limit: float | None, clients_limit: int | None) -> Plan:
        """For one familiar prompt. A cap is left out where the client's own limit of tokens is as low."""
        policy, menu = self.policy_under(loss_limit), self.menu
        features, first = menu.prompt_features(forecast), menu.reference_step
        if is_drawn(forecast, policy.share)[0]:
            first = int(policy.next_step(Stage(menu, features))[0])

        def step_at(number: int) -> Step:
            cap, is_draft = menu.caps[number], number < menu.capped_step
            is_needless = cap and clients_limit and clients_limit <= cap
            name = self.names[menu.backends[number]]
            return Step(name, None if is_needless else cap, "whole" if is_draft else None)

        capped = step_at(menu.capped_step)
        with_cap = (capped, step_at(menu.stand_in_step)) if capped.is_held else ()
        if first == menu.capped_step and with_cap:
            return Plan(with_cap, "routed", usual_end=self.usual_ends[first])
        if first >= menu.capped_step:
            return direct(step_at(first).backend, "routed")
        steps = *map(step_at, range(menu.capped_step)), *with_cap, step_at(menu.reference_step)
        known, end = tuple(features[0].tolist()), self.usual_ends[first]
        return Plan(steps, "routed", prompt_features=known, loss_limit=loss_limit, usual_end=end)

    def next_move(
        self, plan: Plan, held: Sequence[Draft], check: Callable[[int, Draft, Gist], float]
    ) -> Move:
        """`check` gives the chance that a backend's draft is right, or NaN if it cannot tell."""
        drafts, gists = [], dict[int, Gist]()
        for draft in (each for each in held if plan.steps[each.step].check):
            backend, cap = self.menu.drafters[draft.step], plan.steps[draft.step].max_output_tokens
            logprob = np.nan if draft.mean_logprob is None else draft.mean_logprob
            gist = Gist.of(draft.prompt, draft.params, draft.text, draft.output_tokens, logprob)
            p_right = 0 if draft.hit_cap else check(backend, draft, gist)
            tokens = cap if cap and draft.hit_cap else draft.output_tokens
            agreement = {other: np.array([gist.agreement(theirs)]) for other, theirs in gists.items()}
            drafts.append(CheckedDrafts(np.array([p_right], float), np.array([tokens], float), agreement))
            gists[backend] = gist
        chances = [float(each.p_right[0]) for each in drafts]
        stage, last = Stage(self.menu, np.array([plan.prompt_features]), drafts), len(plan.steps) - 1
        if np.isnan(chances).any():  # when in doubt, pay
            return Move(last, delivers=False)
        if len(drafts) < len(held):  # the reference has hit its cap
            step = int(stage.step_after_cap(stand_in_step=held[-1].step + 1)[0])
        else:  # where the plan has no cap, the reference has the capped step's place
            step = min(int(self.policy_under(plan.loss_limit).next_step(stage)[0]), last)
        delivers = step < len(drafts)
        return Move(step, delivers, chances[step if delivers else 0] if chances else None)

    def accept_from(self, plan: Plan) -> float:
        """The least chance at which a first draft of the usual length is delivered at once."""
        many = np.tile(plan.prompt_features, (len(_CHANCES), 1))
        drafts = CheckedDrafts(_CHANCES, np.full(len(_CHANCES), self.usual_draft_tokens), {})
        is_kept = self.policy_under(plan.loss_limit).next_step(Stage(self.menu, many, [drafts])) == 0
        return round(float(_CHANCES[is_kept].min(initial=1)), 2)
