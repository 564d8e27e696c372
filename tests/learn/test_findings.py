"""The spot checks' statistics, in worlds where the true loss is known."""

import random

import numpy as np
import pytest

from benchmarks.replay_judge import FLAWLESS, NoisyJudge
from proberoute.learn.monitor.bounds import ChangeDetector, RunningMean
from proberoute.learn.monitor.findings import Check, Findings, Grades, RoutedRequest
from proberoute.learn.monitor.pace import paced_probability


def fresh(limit=0.01):
    return Findings(limit=limit, usual_unfamiliar=0.02)


def serve(findings, requests, gap, chance, judge=FLAWLESS, cheap_share=0.5, probability=1):
    """The reference is right on 90%, and the cheap backend on `gap` less. Yields after each check."""
    for _ in range(requests):
        findings.add_request(RoutedRequest(is_cheap := chance.random() < cheap_share))
        if is_cheap and chance.random() < probability:
            answers = chance.random() < 0.9 - gap, chance.random() < 0.9
            ahead, behind = judge.verdict(*answers, chance), judge.verdict(*answers[::-1], chance)[::-1]
            if chance.random() < 0.5:
                findings.add_repeat(Grades(ahead[0], behind[0]), Grades(behind[1], ahead[1]))
            cheap, reference = chance.choice([ahead, behind])
            findings.add_check(Check(reference - cheap, probability))
            yield findings.is_broken


def test_bounds_seldom_miss_a_drifting_mean_however_often_they_are_read():
    chance, runs, missed = random.Random(0), 40, 0
    for _ in range(runs):
        mean, true_total, has_missed = RunningMean(), 0, False
        for step in range(200):
            truth, weight = (0.5, 20) if step < 100 else (-0.2, 50)
            mean.add(1 if chance.random() < (1 + truth) / 2 else -1, weight)
            true_total += weight * truth
            if step % 20 == 19:
                low, high = mean.bounds(0.2)
                has_missed |= not low <= true_total / mean.weight <= high
        missed += has_missed
        assert high - low < 0.6
    assert missed <= 0.2 * runs


def test_a_few_checks_without_a_loss_prove_nothing():
    mean = RunningMean()
    for _ in range(50):
        mean.add(0, 20)
    assert mean.bounds(0.05)[1] > 0.1


def test_detector_keeps_its_false_alarm_rate_at_the_very_limit():
    values, alarms = np.random.default_rng(0).choice([-1, 1], (300, 100)).tolist(), 0
    for run in values:
        detector = ChangeDetector()
        alarms += any(detector.add(value) or detector.evidence >= 1000 for value in run)
    assert 0 < alarms <= 300 * 100 / 1000


def test_loss_is_over_all_routed_requests_and_weighted_by_probability():
    findings, chance = fresh(), random.Random(0)
    list(serve(findings, 10_000, 0, chance, cheap_share=0.25, probability=1))
    list(serve(findings, 10_000, 0.8, chance, cheap_share=0.25, probability=0.1))
    loss = findings.status.loss
    assert loss.estimate == pytest.approx(0.25 * 0.4, abs=0.015)  # unweighted, it would be 0.02
    assert 0.03 < loss.low < 0.1 < loss.high < 0.17


@pytest.mark.parametrize("judge", [NoisyJudge(0.15, 0.15, 0), NoisyJudge(0, 0, picks_first=0.3)])
@pytest.mark.parametrize("gap", [0, 0.4])
def test_a_noisy_or_leaning_judge_neither_makes_nor_shrinks_a_loss(judge, gap):
    findings = fresh()
    list(serve(findings, 5000, gap, random.Random(0), judge, cheap_share=1))
    status = findings.status
    assert status.loss.estimate == pytest.approx(gap, abs=0.04)
    assert status.reliability == pytest.approx(0.7, abs=0.03)
    assert status.position_bias == pytest.approx(judge.picks_first, abs=0.03)


def test_a_judge_that_guesses_gives_no_alarm_and_no_certainty():
    findings = fresh()
    assert not any(serve(findings, 2000, 0, random.Random(0), NoisyJudge(0.5, 0.5, 0)))
    assert findings.status.loss.high - findings.status.loss.low > 0.4


def test_a_break_after_a_long_good_stretch_is_caught_quickly_and_ends_after_a_repair():
    findings, chance = fresh(), random.Random(0)
    assert not any(serve(findings, 10_000, -0.02, chance))
    assert any(serve(findings, 400, 0.4, chance))
    assert findings.status.loss.estimate < 0.01  # the mean since the start would not have shown it
    assert all(serve(findings, 1000, 0.4, chance))
    assert not all(serve(findings, 10_000, 0, chance))


def test_a_wide_gap_on_few_requests_keeps_the_promise():
    findings = fresh(limit=0.05)
    assert not any(serve(findings, 10_000, 0.4, random.Random(0), cheap_share=0.05))


def test_a_policy_without_a_limit_is_measured_but_never_broken():
    findings = fresh(limit=None)
    assert not any(serve(findings, 500, 0.8, random.Random(0)))
    assert findings.status.loss.low > 0.2


def test_unfamiliar_prompts_alert_only_while_they_are_many():
    findings, chance = fresh(), random.Random(0)
    for share, is_alert in [(0.04, False), (0.3, True), (0.02, False)]:
        for _ in range(1500):
            findings.add_request(RoutedRequest(False, chance.random() < share))
        assert findings.unfamiliar_has_risen == is_alert


def test_pacing_spreads_the_cap_over_the_day():
    left_usd, chances = 1.0, []
    for hours_left in range(24, 0, -1):
        chances.append(paced_probability(0.05, left_usd, 10, hours_left))
        left_usd -= 10 * chances[-1]
    assert chances == pytest.approx([1 / 240] * 24)
    assert paced_probability(0.05, 100, 10, 24) == 0.05
    assert paced_probability(0.05, -0.01, 0, 24) == 0
