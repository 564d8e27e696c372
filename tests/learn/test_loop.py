"""The learning loop's statistics and its pace, with no gateway."""

import math
import random
import time

import numpy as np
import pytest

from benchmarks.learning_simulation import Watched, lifetime
from benchmarks.replay_judge import FLAWLESS
from proberoute.learn.monitor import pace
from proberoute.learn.monitor.findings import Check, Findings, RoutedRequest, ServedPolicy
from proberoute.learn.monitor.grading import Grading
from proberoute.learn.monitor.learning import FITS, Learning, Trial, z_for
from proberoute.learn.monitor.state import MonitorState
from proberoute.router.promise import Outlook, is_within

DAY_S = 86_400


def graded(reference, answers, audit_chance=1e-9, is_structured=False):
    """The judge fails an answer that says "oops". Also returns the pairs that it was shown."""
    shown = []

    async def verdict(*pair):
        shown.append(pair)
        return tuple("oops" not in each for each in pair)

    grading = Grading(verdict, "What is 2 plus 2?", is_structured, audit_chance, False)
    with pytest.raises(StopIteration):  # nothing in it waits, so no event loop is needed
        grading.grade(reference, answers).send(None)
    return grading.gaps, shown


def test_all_fits_together_are_wrong_at_most_one_time_in_twenty():
    steps = np.random.default_rng(0).normal(size=(40_000, len(FITS))) * np.diff(FITS, prepend=0) ** 0.5
    luck = steps.cumsum(axis=1) / np.sqrt(FITS)
    assert 0.04 < (luck > [z_for(labels) for labels in FITS]).any(axis=1).mean() <= 0.05


def test_a_loss_that_agreement_hides_breaks_a_plain_promise_and_not_ours():
    ours, plain = (
        [lifetime(seed, FLAWLESS, 0.08, careful, (500, 2000)) for seed in range(8)]
        for careful in (True, False)
    )
    assert not any(broke for broke, _ in ours) and all(saving for _, saving in ours)
    assert sum(broke for broke, _ in plain) >= 6


def test_few_verdicts_on_agreeing_answers_cannot_prove_a_small_loss():
    none = np.zeros(1)
    assert is_within(0.01, none, none, 1000, 2.5) and not is_within(0.01, none, none, 1000, 2.5, 7)
    assert is_within(0.01, none, none, 3000, 2.5, 7)


def test_agreeing_answers_are_judged_less_often_and_their_loss_is_still_seen(monkeypatch):
    monkeypatch.setattr("proberoute.learn.monitor.grading.random", random.Random(0))
    found = [graded("It is 4.", {"cheap": "oops, 4" if at % 5 == 0 else "So 4."}, 0.25) for at in range(1000)]
    assert np.mean([len(shown) for _, shown in found]) == pytest.approx(0.25, abs=0.03)
    assert np.mean([gaps["cheap"].fair for gaps, _ in found]) == pytest.approx(0.2, abs=0.05)
    assert np.mean([shown[0][0] == "It is 4." for _, shown in found if shown]) == pytest.approx(0.5, abs=0.07)


def test_answers_that_agree_with_each_other_share_a_verdict():
    gaps, shown = graded("It is 4.", {"one": "oops, 5", "other": "So 5."})
    assert len(shown) == 1 and [gap.fair for gap in gaps.values()] == [1, 1]


def test_an_answer_that_wavers_or_is_structured_agrees_only_with_its_copy():
    assert graded("The answer is (A). The answer is (B).", {"cheap": "The answer is (B)."})[1]
    assert graded('{"sum": 4}', {"cheap": '{"total": 4}'}, is_structured=True)[1]
    assert not graded('{"a": 1, "b": 2}', {"cheap": '{"b":2,"a":1}'}, is_structured=True)[1]


def test_watching_is_cheap_and_retreats_soon_after_a_change():
    runs = [Watched(0.35, FLAWLESS, random.Random(seed)) for seed in range(8)]
    assert all(run.until_alarm(0, 10_000) == math.inf for run in runs)
    assert np.mean([run.cost for run in runs]) < 0.05 * 10_000
    assert np.median([run.until_alarm(0.2, 20_000) for run in runs]) < 5000


def test_drafts_that_fail_more_often_call_for_a_burst_that_ends():
    findings, chance = Findings(limit=0.01), random.Random(0)
    for share, requests, is_burst in [(0.3, 5000, False), (0.42, 700, True)]:
        for _ in range(requests):
            findings.add_request(RoutedRequest(True, is_escalated=chance.random() < share))
        assert (pace.watch_rate(findings, 0.4) == 0.4) == is_burst
    for _ in range(200):
        findings.add_check(Check(0, 0.4))
    assert pace.watch_rate(findings, 0.4) < 0.05


def test_dear_labels_raise_the_bill_by_no_more_than_the_rate():
    findings = Findings()
    for _ in range(5000):
        findings.add_request(RoutedRequest(False, reference_usd=1, cost_usd=1))
        findings.spent_usd += 2.5 * pace.label_rate(findings, 0.4)
    assert 1.35 < findings.spent_usd / findings.reference_usd <= 1.4


def test_the_measured_loss_outlives_a_probe_and_its_retreat_returns_with_it():
    findings = Findings()
    findings.follow(ServedPolicy("old", 0.01))
    while not findings.is_broken:
        findings.add_request(RoutedRequest(True))
        findings.add_check(Check(1, 1))
    findings.follow(ServedPolicy("new", 0.01))
    assert not findings.is_broken and findings.status.loss.estimate == 1
    findings.follow(ServedPolicy("old", 0.01))
    assert findings.is_broken


@pytest.mark.parametrize(("second_usd", "dropped"), [(0.05, ["bad"]), (0.5, ["bad", "second"])])
def test_a_second_opinion_is_kept_only_if_labels_stay_cheap(second_usd, dropped):
    learning = Learning(started=0)
    trials = {
        "bad": Trial(1, 0.6, 0.01, 0.9, 1),
        "first": Trial(1, 0.05, 0.05, 0.4, 1),
        "second": Trial(1, 0.05, second_usd, 0.4, 1),
    }
    for _ in range(FITS[0]):
        learning.add_label({name: trial for name, trial in trials.items() if name not in learning.dropped})
    assert learning.dropped == dropped and learning.trials["bad"].asked < 30


def test_a_version_serves_only_if_it_saves_more():
    learning = Learning(started=0)
    promoted = [
        learning.add_fit(100, Outlook(prompts=100, saving=saving), 0) for saving in (0, 0.3, 0.2, 0.305, 0.4)
    ]
    assert promoted == [False, True, False, False, True] and (learning.version, learning.saving) == (2, 0.4)


def test_it_labels_only_while_that_pays_and_says_so():
    learning, traffic = Learning(started=0, labels=2000), Findings(limit=0.01, requests=1500)
    outlook = Outlook(
        prompts=2000, saving=0.5, more_prompts=2000, saving_with_more=0.56, savings_by_limit={0.02: 0.6}
    )
    learning.add_fit(2000, outlook, 0)
    learning.review(traffic, DAY_S)
    assert not learning.is_labelling
    traffic.requests = 20_000
    learning.review(traffic, DAY_S)
    assert learning.is_labelling
    traffic.since = time.time()
    assert learning.in_words(traffic, traffic.since) == (
        "Version 1 is proven to save 50% within 1 point; 2,000 labels so far, and the next fit is at 2,100. "
        "About 2,000 more labelled prompts might save 56%. A limit of 2 points would save 60%."
    )


def test_a_rollback_to_a_broken_version_claims_no_saving_and_blocks_no_new_one():
    learning = Learning(started=0)
    learning.add_fit(200, Outlook(prompts=200, saving=0.9), 0)
    learning.retreat(1)
    learning.add_fit(100, Outlook(prompts=100, saving=0.1), 2)
    learning.roll_back(1, 3)
    assert learning.in_words(Findings(), 3).startswith("Version 1 broke the promise")
    learning.is_paused = False
    assert learning.saving == 0 and learning.add_fit(200, Outlook(prompts=200, saving=0.2), 4)


def test_the_next_fit_is_never_said_to_be_at_a_count_already_passed():
    said = Learning(started=0, labels=233).in_words(Findings(), 0)
    assert said.endswith("233 labels so far, and the next fit is due.")


def test_one_unlucky_fit_does_not_end_the_learning():
    learning = Learning(started=0, labels=1400, saving=0.29)
    learning.add_fit(1400, Outlook(prompts=1400, saving=0.16, more_prompts=1400, saving_with_more=0.28), 0)
    learning.review(Findings(requests=3000), DAY_S)
    assert learning.is_labelling


def test_thin_traffic_stops_the_labelling():
    now = time.time()
    watch = MonitorState(Findings(limit=0.01, requests=200, since=now - 10 * DAY_S), Learning(started=0))
    watch.take_in([], [], now)
    assert not watch.learning.is_labelling and "20 requests a day are too few" in watch.learning.in_words(
        watch.findings, now
    )


def test_unfamiliar_traffic_starts_the_labels_again():
    learning = Learning(started=0, labels=3000, fitted_at=3000, saving=0.5, version=1, is_labelling=False)
    MonitorState(Findings(limit=0.01, since=time.time()), learning).take_in(
        [RoutedRequest(False, is_unfamiliar=True)] * 500,
        [],
        time.time(),
    )
    assert (learning.labels, learning.is_labelling, learning.version, learning.saving) == (0, True, 1, 0)
