"""What plans would do: check drafts, ask for second opinions, and cap the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.promised import (
    Delivered,
    Outcome,
    blind_routers,
    evidence_of,
    in_words,
    points_of,
    promised_choices,
    single_calls,
)
from proberoute.lab.predict import check_unseen
from proberoute.lab.statistics.wording import percent, ranged
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, figure, interval
from proberoute.probes.answers.checks import Checks
from proberoute.probes.errors import ConfigError
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.router.plans.replay import TOKENS_A_SECOND, PlanEvidence, StepUse, replay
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
class Planned(Delivered):
    """What plans do with each prompt."""

    checked: Floats
    escalated: Floats
    waits_s: Floats  # (2, prompts): for whole replies, and for streams
    checks: Checks
    steps: list[StepUse]


def as_served(lineup: Lineup) -> Delivered:
    """With plans, where the probe serves them and the table can replay them."""
    chosen = promised_choices(lineup, routers := blind_routers(lineup))
    return (lineup.router.has_plans and replay_plans(lineup, routers, chosen)) or single_calls(lineup, chosen)


def replay_plans(lineup: Lineup, routers: Sequence[tuple[Bools, Router]], chosen: Ints) -> Planned | None:
    """None if the probe has no plans, or the table lacks their answers. `chosen` has the single calls."""
    served = _with_plans(lineup.router)
    if not (served.plans and served.checks and lineup.results.responses is not None):
        return None
    blind = [(own, _with_plans(router) if router is not lineup.router else served) for own, router in routers]
    menus = [each.plans.menu for each in (served, *(router for _, router in blind)) if each.plans]
    drafters = sorted({backend for menu in menus for backend in menu.drafters})
    checks = check_unseen(served, lineup.results, lineup.forecast.p_success, drafters)
    every = np.ones(len(chosen), bool)
    recorded = PlanEvidence.of(evidence_of(lineup, every), checks, served.heads, served.prices, drafters)
    needed = [each.p_right for each in recorded.drafts.values()]
    needed += [recorded.output_tokens[:, served.reference] for menu in menus if menu.cap]
    if not (rows := lineup.complete & np.isfinite(needed).all(axis=0)).any():
        return None

    picks = np.arange(len(chosen)), chosen
    score, cost_usd, backend = lineup.results.score[picks], lineup.cost_usd[picks], chosen.copy()
    checked, escalated, waits = *np.zeros((2, len(rows))), np.zeros((2, len(rows)))
    for own, router in blind:
        if router.plans and (own := own & rows).any():
            menu = router.plans.menu
            run = replay(router.plans.policy, recorded.take(own))
            score[own], cost_usd[own], waits[:, own] = run.score, run.cost_usd, run.waits_s
            backend[own] = np.array(menu.backends)[run.delivered]
            checked[own] = run.asked[:, : menu.capped_step].any(axis=1)
            escalated[own] = run.asked.argmax(axis=1) != run.delivered
    steps = replay(served.plans.policy, recorded.take(rows)).steps(served.names)
    return Planned(rows, score, cost_usd, backend, checked, escalated, waits, checks, steps)


def describe_verify(lineup: Lineup, planned: Planned, chosen: Ints, bootstrap: Bootstrap) -> Verify:
    rows, reference = planned.rows, lineup.router.reference
    routed, picks = bootstrap.take(rows), (np.flatnonzero(rows), chosen[rows])
    # Three points: the reference alone, routing by the prompt, the plans.
    scores, costs = (
        routed.mean(np.column_stack([real[rows, reference], real[picks], own[rows]]))
        for real, own in ((lineup.results.score, planned.score), (lineup.cost_usd, planned.cost_usd))
    )
    both, skills = Frontier(scores, costs), list(_skills(lineup, planned.checks, bootstrap))
    prompt_alone, promise = points_of(both, (1, 2))
    whole, streamed = (
        Cascade(
            promise,
            saves_more_by=interval(both.saving[:, 2] - both.saving[:, 1]),
            loses_more_by=interval(both.loss[:, 2] - both.loss[:, 1]),
            checked_share=interval(routed.mean(planned.checked[rows])),
            escalated_share=interval(routed.mean(planned.escalated[rows])),
            added_wait_s=interval(routed.mean(waits[rows])),
            models=skills,
        )
        for waits in planned.waits_s
    )
    return Verify(int(rows.sum()), lineup.router.has_plans, prompt_alone, whole, streamed, planned.steps)


def verify_in_words(verify: Verify) -> Iterator[str]:
    plans = verify.whole
    opening = "With plans" if verify.is_default else "With `verify: true`"
    yield (
        f"{opening} it {in_words(plans.promise)}, every call paid for. At {TOKENS_A_SECOND} tokens a second "
        f"that adds {plans.added_wait_s.value:.1f} s to the mean request, and "
        f"{verify.streamed.added_wait_s.value:.1f} s before a stream's first word."
    )
    yield (
        f"With one call a request it {in_words(verify.prompt_alone)}. Plans change the saving by "
        f"{ranged(plans.saves_more_by, percent)} of the bill."
    )
    yield (
        "These steps are those of the plans as served. On training prompts they can add up to another bill, "
        "since the saving above routes each prompt by plans that were chosen without it."
    )
    for step in verify.steps:
        cap = f", up to {step.max_output_tokens:,} tokens" if step.max_output_tokens else ""
        yield (
            f"Step: {step.backend} ({step.role}{cap}) is asked on {percent(step.asked_share)} of requests, "
            f"answers {percent(step.delivered_share)}, and costs ${1000 * step.cost_usd:.3g} in a thousand."
        )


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


def _skills(lineup: Lineup, checks: Checks, bootstrap: Bootstrap) -> Iterator[CheckSkill]:
    for at, (name, head) in enumerate(zip(lineup.router.names, lineup.router.heads, strict=True)):
        if not checks.drafts[head]:
            continue
        p_right, score = checks.p_right[:, checks.place(head)].clip(min=0), checks.score[:, head]
        if (rows := np.isfinite(p_right + score)).any():
            truth = score[rows], bootstrap.take(rows)
            auroc, before = (
                metrics.auroc(each[rows], *truth) for each in (p_right, lineup.forecast.p_success[:, at])
            )
            ece = metrics.ece(p_right[rows], *truth)
            yield CheckSkill(name, int(rows.sum()), figure(auroc), figure(auroc - before), interval(ece))
