"""How often plans break the promise, the choice among them included, in worlds where the true loss is known.

python -m benchmarks.plan_simulation RUNS PROMPTS...
"""

import sys
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.public_sets import print_row, share
from proberoute.probes.heads import logit, sigmoid
from proberoute.router.plans.planner import Plans
from proberoute.router.plans.policy import CheckedDrafts
from proberoute.router.plans.replay import PlanEvidence, replay
from proberoute.router.plans.search import MenuSearch
from proberoute.router.policies import Forecast, PolicyConfig
from proberoute.router.promise import Evidence


@dataclass(frozen=True)
class World:
    drafters: int = 1
    gap: float = 1  # between the reference's log-odds of success and each drafter's
    check: float = 1.5  # how far a check moves the log-odds, on average, in the right direction
    agreement: float = 0.8  # the chance that two wrong answers differ
    flattery: float = 0  # added to the log-odds of every prediction about a drafter
    runaways: float = 0  # the share of the reference's answers that are thirty times as long
    runaway_gap: float = 0  # the reference's gap on those, beyond what all models lose there


WORLDS = {
    "one drafter, a good check": World(),
    "five drafters, good checks and agreement": World(drafters=5),
    "five equal drafters, useless checks": World(drafters=5, gap=0.25, check=0, agreement=0),
    "five drafters, each just over the limit": World(drafters=5, gap=0.09, check=0, agreement=0),
    "checks that flatter the drafts": World(drafters=3, check=0.5, flattery=1.5),
    "long thinking that seldom helps": World(drafters=3, check=0.5, runaways=0.12, runaway_gap=0.2),
    "long thinking that helps": World(drafters=3, check=0.5, runaways=0.12, runaway_gap=1.5),
}


def draw(world: World, prompts: int, random: np.random.Generator) -> tuple[PlanEvidence, PlanEvidence]:
    """What was recorded, and the same with as little noise in its scores as can be. The reference is last."""
    shape, count = (prompts, world.drafters + 1), world.drafters
    seen, unseen = random.normal(0, 1, (2, prompts, 1))
    runs_away = random.random((prompts, 1)) < world.runaways
    is_drafter = np.arange(count + 1) < count
    gaps = is_drafter * np.where(runs_away, world.runaway_gap, world.gap)
    chances = sigmoid(1.8 + seen + unseen - 2.5 * runs_away - gaps)
    right = random.random(shape) < chances
    p_success = sigmoid(
        1.5 + 0.8 * seen + random.normal(0, 0.1, shape) + is_drafter * (world.flattery - world.gap)
    )
    hints = world.check * (2 * right - 1) + np.sqrt(2 * world.check + 0.01) * random.normal(0, 1, shape)
    p_right = sigmoid(logit(p_success) + hints)
    # Right answers are alike, as are some wrong ones. With no agreement to learn from, all differ.
    claims = np.where(random.random(shape) < world.agreement, 2 + np.arange(count + 1), 1) * ~right
    claims = claims if world.agreement else np.broadcast_to(np.arange(count + 1), shape)
    tokens = np.exp(random.normal(5.5, 0.3, shape)) * np.where(runs_away & ~is_drafter, 30, 1)
    rates = np.where(is_drafter, 1e-6, 2e-5)
    expected = np.broadcast_to(256 * (1 + 29 * world.runaways * ~is_drafter), shape)
    forecast = Forecast(
        p_success, expected, expected * rates, np.ones(shape, bool), np.ones(prompts, bool), count
    )
    drafts = {
        one: CheckedDrafts(
            p_right[:, one],
            tokens[:, one],
            {other: 1.0 * (claims[:, [one]] == claims[:, [other]]) for other in range(count)},
        )
        for one in range(count)
    }
    # Nothing that a plan sees depends on whether the reference is right.
    is_hidden = ~is_drafter | (not world.check and not world.agreement)
    scores = right.astype(float), np.where(is_hidden, chances, right)
    recorded, truth = (
        PlanEvidence(Evidence(forecast, each, tokens * rates), each, tokens, rates, drafts) for each in scores
    )
    return recorded, truth


def simulate(world: World, prompts: int, runs: int, max_loss: float = 0.01) -> tuple[np.ndarray, np.ndarray]:
    """Each run's true loss and saving."""
    truth, found = draw(world, 25_000, np.random.default_rng(0))[1], np.zeros((2, runs))
    names = [str(backend) for backend in range(world.drafters + 1)]
    for run in range(runs):
        recorded = draw(world, prompts, np.random.default_rng([prompts, run]))[0]
        search = MenuSearch(
            recorded, list(range(world.drafters)), [world.drafters] * bool(world.runaways), max_wait_s=30
        )
        plans = Plans.settle(search, names, PolicyConfig(max_quality_loss=max_loss), is_required=True)
        assert plans
        whole = replay(replace(plans.policy, share=1), truth)
        loss = whole.loss.mean()
        saving = 1 - whole.cost_usd.mean() / truth.evidence.cost_usd[:, -1].mean()
        found[:, run] = plans.policy.share * loss, plans.policy.share * saving
    return found[0], found[1]


def main(runs: int, *sizes: int) -> None:
    print_row("world", *(f"{size:,} prompts" for size in sizes), heading=True)
    for name, world in WORLDS.items():
        results = (simulate(world, size, runs) for size in sizes)
        print_row(name, *(f"{share(loss > 0.01)}, saves {saving.mean():.0%}" for loss, saving in results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
