"""Simulated lifetimes of the learning loop, in worlds whose true loss is known.

python -m benchmarks.learning_simulation [promise] [retreat]

The test, the schedule of fits, the choice of version, the pace and the alarm are the gateway's own. Prompts,
answers and verdicts are drawn, and a probe is the truth plus an error that shrinks as labels grow.
"""

import math
import random
import sys
from dataclasses import dataclass

import numpy as np

from benchmarks.public_sets import print_row, share
from benchmarks.replay_judge import FLAWLESS, NoisyJudge
from proberoute.learn.monitor import pace
from proberoute.learn.monitor.findings import Check, Findings, Grades
from proberoute.learn.monitor.grading import REPEAT_CHANCE
from proberoute.learn.monitor.learning import FITS, Learning, z_for
from proberoute.probes.heads import sigmoid
from proberoute.probes.probe import Proof
from proberoute.router.policies import Forecast, decide
from proberoute.router.promise import Evidence, keep_quality

LIMIT = 0.01
JUDGE_COST = 1.4  # in answers of the reference, as in the replay of MMLU-Pro
_POPULATION = 8000


def _verdicts(
    judge: NoisyJudge, first: np.ndarray, second: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """`NoisyJudge.verdict`, for many pairs at once."""
    truth = np.array([first, second])
    lots = rng.random(truth.shape)
    grades = np.where(truth, lots >= judge.fails_right, lots < judge.passes_wrong)
    return np.where(rng.random(len(first)) < judge.picks_first, [[1], [0]], grades).astype(float)


def _forecast(ease: np.ndarray, error: float, rng: np.random.Generator) -> Forecast:
    """Of a cheap backend and the reference, by a probe that is a little too hopeful."""
    differs = sigmoid(-1.5 - 1.15 * (ease + error * rng.normal(size=len(ease))))
    p_success = np.column_stack([0.85 - 0.6 * differs, 0.85 - 0.35 * differs])
    cost_usd = np.broadcast_to([0.1, 1], p_success.shape)
    return Forecast(p_success, cost_usd, cost_usd, cost_usd > 0, np.ones(len(ease), bool), reference=1)


def lifetime(
    seed: int, judge: NoisyJudge, hidden: float, is_careful: bool = True, fits: tuple[int, ...] = FITS
) -> tuple[bool, float]:
    """Whether any version that served broke the promise, and the last one's true saving.

    It never stops labelling, so it takes every look. `hidden` is the share of agreeing answers that are wrong
    where the reference's is right. If not `is_careful`, agreement is a tie, and each fit is tested at 95%.
    """
    rng, labels = np.random.default_rng(seed), fits[-1]
    ease = rng.normal(size=labels + _POPULATION)
    p_differs = sigmoid(
        -1.3 - 1.5 * ease
    )  # then the reference is right half the time, and the other a quarter
    true_loss = 0.25 * p_differs + hidden * (1 - p_differs)
    differs, lots = rng.random(labels) < p_differs[:labels], rng.random(labels)
    reference = lots < np.where(differs, 0.5, 0.85)
    cheap = np.where(differs, lots > 0.75, reference & (lots > hidden))

    ahead, behind = _verdicts(judge, cheap, reference, rng), _verdicts(judge, reference, cheap, rng)[::-1]
    own, theirs = np.where(rng.random(labels) < 0.5, ahead, behind)
    findings, learning, gap, is_judged = (
        Findings(),
        Learning(started=0),
        np.zeros(labels),
        np.zeros(labels, bool),
    )
    has_broken, saving = False, 0.0
    for start, end in zip((0, *fits), fits, strict=False):
        new = slice(start, end)
        chance = np.where(differs[new], 1, pace.audit_chance(findings) * is_careful)
        is_judged[new] = rng.random(end - start) < chance
        gap[new] = is_judged[new] * (theirs - own)[new] / np.maximum(chance, 1e-9)
        for at in start + np.flatnonzero(is_judged[new] & ~differs[new])[-200:]:
            findings.add_audit(bool(gap[at]))
        for at in start + np.flatnonzero(is_judged[new] & (rng.random(end - start) < REPEAT_CHANCE))[:50]:
            findings.add_repeat(Grades(ahead[0, at], behind[0, at]), Grades(behind[1, at], ahead[1, at]))

        reliability = findings.reliability if is_careful else 1
        weight = ((~differs[:end]).sum() + 1) / ((is_judged & ~differs)[:end].sum() + 1)
        proof = Proof(z=z_for(end), heaviest_weight=weight / reliability) if is_careful else None
        error = 0.4 + 15 / end**0.5
        score = np.column_stack([1 - gap[:end] / reliability, np.ones(end)])
        evidence = Evidence(forecast := _forecast(ease[:end], error, rng), score, forecast.cost_usd)
        promise = keep_quality(evidence, LIMIT, np.inf, proof)
        if learning.add_fit(end, promise, 0):
            goes_cheap = decide(promise.policy, _forecast(ease[labels:], error, rng)) == 0
            has_broken |= bool((goes_cheap * true_loss[labels:]).mean() > LIMIT)
            saving = 0.9 * goes_cheap.mean()
    return has_broken, saving


@dataclass
class Watched:
    """A route that is only watched. Of its cheap answers 85% agree with the reference's, and lose nothing."""

    cheap_share: float
    judge: NoisyJudge
    chance: random.Random
    cost: float = 0  # in answers of the reference

    def __post_init__(self) -> None:
        self.findings = Findings(
            limit=LIMIT, policy_requests=1, recent_cheap=self.cheap_share, usual_reference_usd=1
        )

    def loss(self, worse: float) -> float:
        return self.cheap_share * (0.15 * 0.05 + worse * (0.85 * 0.85 + 0.15 * 0.3))

    def until_alarm(self, worse: float, most: int) -> float:
        """How many requests pass. The cheap model loses the share `worse` of its right answers."""
        findings, chance, requests = self.findings, self.chance, 0.0
        while not findings.is_broken:
            probability = pace.watch_rate(findings, pace.MOST_RATE)
            if (requests := requests + chance.expovariate(probability * self.cheap_share)) > most:
                return math.inf
            agrees, lot = chance.random() < 0.85, chance.random()
            cheap, reference = (lot < 0.85,) * 2 if agrees else (lot > 0.7, lot < 0.35)
            if cheap and chance.random() < worse:
                cheap = agrees = False
            least = pace.audit_chance(findings)
            gap, verdicts = (
                self._judged(cheap, reference) if not agrees or chance.random() < least else (0, 0)
            )
            if agrees and verdicts:
                findings.add_audit(gap != 0)
            self.cost += (cost := 1 + JUDGE_COST * verdicts)
            findings.add_check(Check(gap, probability, least if agrees else 1, least, cost))
        return requests

    def _judged(self, cheap: bool, reference: bool) -> tuple[float, int]:
        ahead = self.judge.verdict(cheap, reference, self.chance)
        behind = self.judge.verdict(reference, cheap, self.chance)[::-1]
        gaps = [theirs - own for own, theirs in (ahead, behind)]
        if self.chance.random() >= REPEAT_CHANCE:
            return self.chance.choice(gaps), 1
        self.findings.add_repeat(Grades(ahead[0], behind[0]), Grades(behind[1], ahead[1]))
        return sum(gaps) / 2, 2


def promise() -> None:
    print_row(
        "judge", "hidden loss", "test", "% of 200 lifetimes that broke it", "% saved at last", heading=True
    )
    for judge, hidden, is_careful in [
        (NoisyJudge(), 0, True),
        (NoisyJudge(), 0.03, True),
        (NoisyJudge(), 0, False),
    ]:
        broken, savings = zip(
            *(lifetime(seed, judge, hidden, is_careful) for seed in range(200)), strict=True
        )
        names = (
            "flawless" if judge == FLAWLESS else "noisy",
            f"{hidden:.0%}",
            "ours" if is_careful else "plain",
        )
        print_row(*names, share(np.array(broken)), f"{100 * np.mean(savings):.0f}")


def retreat(first_seed: int = 0, steady: int = 30_000) -> None:
    print_row(
        "judge",
        "goes cheap",
        "true loss",
        "% of the bill",
        "% false alarms",
        "requests to retreat",
        "% within 5,000",
        heading=True,
    )
    for judge in (FLAWLESS, NoisyJudge()):
        for cheap_share in (0.35, 0.6):
            runs = [Watched(cheap_share, judge, random.Random(first_seed + seed)) for seed in range(100)]
            early = np.array([run.until_alarm(0, steady) < math.inf for run in runs])
            calm = [run for run in runs if not run.findings.is_broken]
            cost = np.mean([run.cost for run in calm]) / steady
            waits = np.array([run.until_alarm(0.2, 100_000) for run in calm])
            low, median, high = np.quantile(waits, [0.1, 0.5, 0.9], method="nearest")
            print_row(
                *("flawless" if judge == FLAWLESS else "noisy", f"{cheap_share:.0%}"),
                f"{100 * runs[0].loss(0):.1f} to {100 * runs[0].loss(0.2):.1f}",
                *(
                    f"{100 * cost:.1f}",
                    share(early),
                    f"{median:,.0f} ({low:,.0f} to {high:,.0f})",
                    share(waits <= 5000),
                ),
            )


if __name__ == "__main__":
    for part in (retreat, promise):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
