"""What the gateway would really do with each prompt: with one call a request, and with its plans."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from proberoute.lab.evaluation.frontier import Outcome
from proberoute.lab.evaluation.lineup import Delivered, Lineup
from proberoute.lab.predict import check_unseen
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Figure, figure, interval
from proberoute.probes.answers.checks import Checks
from proberoute.probes.errors import ConfigError
from proberoute.probes.prediction import Bools
from proberoute.router.plans.replay import PlanEvidence, StepUse, replay
from proberoute.router.router import Router


@dataclass(frozen=True)
class CheckSkill:
    """How well one model's answers are told right from wrong."""

    name: str
    answers: int
    auroc: Figure | None
    auroc_over_prompt_alone: Figure | None  # paired, on the same answers
    ece: Figure


@dataclass(frozen=True)
class Cascade:
    promise: Outcome  # with every call paid for
    saves_more_by: Figure  # than routing by the prompt alone; paired, as is the next
    loses_more_by: Figure
    checked_share: Figure
    escalated_share: Figure  # the first backend's answer was not the one delivered
    added_wait_s: Figure
    models: list[CheckSkill]


@dataclass(frozen=True)
class Verify:
    prompts: int  # with a score for every model, and all the answers that a plan could need
    is_default: bool  # False: the probe is of format 1, and needs `verify: true`
    prompt_alone: Outcome
    whole: Cascade
    streamed: Cascade  # the same plans, but a held answer must end before its first word is sent
    steps: list[StepUse]  # of the served policy


@dataclass(frozen=True)
class Served:
    delivered: Delivered  # with plans, where the probe serves them and the table can replay them
    single_calls: Delivered
    verify: Verify | None


def as_served(lineup: Lineup) -> Served:
    routers = blind_routers(lineup)
    chosen = np.zeros(len(lineup.results), int)
    for rows, router in routers:
        chosen[rows] = router.decide(lineup.forecast)[rows]
    single_calls = lineup.single_calls(chosen)
    planned, verify = _replay_plans(lineup, routers, single_calls)
    return Served(planned if lineup.router.has_plans else single_calls, single_calls, verify)


def blind_routers(lineup: Lineup) -> list[tuple[Bools, Router]]:
    """Routers, the served one first, each with the prompts whose labels had no part in its policy.

    The served policy was chosen on the training prompts, where its loss is within the limit by construction.
    So for those it is chosen again from the other folds.
    """
    router, probe = lineup.router, lineup.probe
    # A policy from fewer prompts is more cautious, so small tables give up only a tenth of theirs.
    folds = 10 if len(probe.held_out.hashes) < 20_000 else 4
    routers = [(~lineup.trained_on, router)]
    for fold in np.unique(lineup.hashes[lineup.trained_on] % folds):
        rest = probe.resting_on(probe.held_out.hashes % folds != fold)
        blind = Router(rest, router.offers, router.names[router.reference], router.asked)
        routers.append((lineup.trained_on & (lineup.hashes % folds == fold), blind))
    return routers


def _replay_plans(
    lineup: Lineup, routers: list[tuple[Bools, Router]], single_calls: Delivered
) -> tuple[Delivered, Verify | None]:
    """It leaves the single calls as they are if the probe has no plans, or the table lacks their answers."""
    served = _with_plans(lineup.router)
    if not (served.plans and served.checks and lineup.results.responses is not None):
        return single_calls, None
    blind = [(own, plans) for own, router in routers[1:] if (plans := _with_plans(router).plans)]
    blind.append((routers[0][0], served.plans))
    drafters = sorted({backend for _, plans in blind for backend in plans.menu.drafters})
    checks = check_unseen(served, lineup.results, lineup.forecast.p_success, drafters)
    recorded = PlanEvidence.of(lineup.evidence, checks, served.heads, served.prices, drafters)
    needed = [each.p_right for each in recorded.drafts.values()]
    if any(plans.menu.cap for _, plans in blind):
        needed.append(recorded.output_tokens[:, served.reference])
    if not (rows := lineup.complete & np.all(np.isfinite(needed), axis=0)).any():
        return single_calls, None

    planned = replace(deepcopy(single_calls), rows=rows)  # a router with no plans makes single calls
    checked, escalated, waits = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros((2, len(rows)))
    for own, plans in blind:
        if (own := own & rows).any():
            run = replay(plans.policy, recorded.take(own))
            planned.score[own], planned.cost_usd[own] = run.score, run.cost_usd
            planned.backend[own] = np.array(plans.menu.backends)[run.delivered]
            checked[own] = run.asked[:, : plans.menu.capped_step].any(axis=1)
            escalated[own] = run.asked.argmax(axis=1) != run.delivered
            waits[:, own] = run.waits_s

    both, bootstrap = lineup.measure(rows, single_calls, planned), lineup.bootstrap.take(rows)
    (prompt_alone, promise), skills = both.outcomes(), list(_check_skills(lineup, checks))
    whole, streamed = (
        Cascade(
            promise,
            saves_more_by=interval(both.saving[:, 2] - both.saving[:, 1]),
            loses_more_by=interval(both.loss[:, 2] - both.loss[:, 1]),
            checked_share=interval(bootstrap.mean(checked[rows])),
            escalated_share=interval(bootstrap.mean(escalated[rows])),
            added_wait_s=interval(bootstrap.mean(wait_s[rows])),
            models=skills,
        )
        for wait_s in waits
    )
    steps = replay(served.plans.policy, recorded.take(rows)).steps(served.names)
    return planned, Verify(int(rows.sum()), lineup.router.has_plans, prompt_alone, whole, streamed, steps)


def _with_plans(router: Router) -> Router:
    """A probe of format 1 is shown as it would be with `verify: true`."""
    probe = router.probe
    if probe.checks or not probe.answer_heads:
        return router
    checking = Router(probe, router.offers, router.names[router.reference], router.asked, verify=True)
    try:
        return checking if checking.has_plans else router
    except ConfigError:
        return router


def _check_skills(lineup: Lineup, checks: Checks) -> Iterator[CheckSkill]:
    for at, (name, head) in enumerate(zip(lineup.router.names, lineup.router.heads, strict=True)):
        if not checks.drafts[head]:
            continue
        p_right, score = checks.p_right[:, checks.place(head)].clip(min=0), checks.score[:, head]
        if (rows := np.isfinite(p_right + score)).any():
            truth = score[rows], lineup.bootstrap.take(rows)
            auroc, ece = metrics.auroc(p_right[rows], *truth), metrics.ece(p_right[rows], *truth)
            by_prompt = metrics.auroc(lineup.forecast.p_success[rows, at], *truth)
            yield CheckSkill(name, int(rows.sum()), figure(auroc), figure(auroc - by_prompt), interval(ece))
