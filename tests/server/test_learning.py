"""`learn:` from the first request to a served version, a retreat and the way back."""

import json
import time

import pytest
from typer.testing import CliRunner

from proberoute.cli.app import app
from proberoute.lab.explain import print_decision
from proberoute.learn.labels import Label
from proberoute.learn.monitor import labelling, pace
from proberoute.learn.monitor.learner import Learner
from proberoute.learn.monitor.state import latest_states
from proberoute.learn.refit import refit
from proberoute.probes.errors import ConfigError
from proberoute.probes.folder import load_probe
from proberoute.store.learning import claim_fitting
from proberoute.store.retention import Retention
from proberoute.store.schema import labels, spot_check_days, spot_checks
from tests.probes.planted import TRAINING_EASY, TRAINING_HARD
from tests.server import replies
from tests.server.mock_backend import answer, failure
from tests.server.rig import EASY, HARD, eventually, route_of

PROMPTS = [*TRAINING_EASY[:70], *list(dict.fromkeys(TRAINING_HARD))[:30]]


@pytest.fixture
def judge(loop):
    """The strong backend is always right, and the cheap one on sums while `judge.cheap_can_add`."""
    backend = loop.backend("judge")
    backend.cheap_can_add = True

    def verdict(seen):
        shown = json.loads(seen.body["messages"][1]["content"])
        is_easy = backend.cheap_can_add and "plus" in json.dumps(shown["conversation"])
        right = [
            side
            for side in "ab"
            if shown[f"answer_{side}"] == "strong" or (is_easy and shown[f"answer_{side}"] == "cheap")
        ]
        return answer(
            replies.completion("VERDICT: " + ("BOTH" if right[1:] else "".join(right) or "NEITHER"))
        )

    backend._usual = verdict
    yield backend
    loop.run(backend.stop())


@pytest.fixture
def learning(start, judge, loop):
    own = {"name": "judge", "base_url": judge.url, "model": "judge-model", "price": {"input": 3, "output": 3}}
    usual = {"learn": {"daily_cap_usd": 1000, "rate": 1, "judge": own}, "policy": {"max_quality_loss": 0.2}}

    def learning(**settings):
        return start(**usual | settings)

    return learning


@pytest.fixture
def sync(loop):
    def sync(rig):
        eventually(lambda: not rig._service.gateway.gate.in_flight)
        monitor = rig._service.gateway.monitors["auto"]
        loop.run(monitor.settle())
        loop.run(monitor.learner.tick())
        return monitor

    return sync


def send(rig, sync, prompts):
    for at, prompt in enumerate(prompts):
        rig.ask(prompt)
        if at % 50 == 49:
            sync(rig)
    return sync(rig)


def state_of(rig):
    with rig.store.database.transaction() as connection:
        return latest_states(connection)["auto"]


def versions(rig, *arguments):
    return CliRunner().invoke(
        app, ["versions", "--store", str(rig.store.database.file), *map(str, arguments)]
    )


def explained(rig, capsys):
    """What `proberoute route` says of an easy prompt."""
    print_decision(rig._service.gateway.config, "auto", [{"role": "user", "content": EASY}])
    return capsys.readouterr().out


def test_a_model_that_is_always_wrong_gets_no_share_of_the_requests(learning, judge, sync, monkeypatch):
    monkeypatch.setattr(Learner, "_claim", lambda *_: _never())
    monkeypatch.setattr(pace, "label_rate", lambda _, rate: rate)
    rig, judge.cheap_can_add = learning(), False
    assert refit(send(rig, sync, PROMPTS).learner.job) == "100 labels prove a saving of 0%"
    assert state_of(rig).learning.version == 0


def test_it_starts_at_the_reference_then_serves_what_it_proved_and_retreats_and_returns(
    learning, judge, sync, tmp_path, capsys
):
    rig = learning()
    assert route_of(rig.ask(EASY)) == ("strong", "learning")
    assert "Backend: strong (learning" in explained(rig, capsys)
    send(rig, sync, PROMPTS)
    assert len(rig.strong.seen) == len(rig.cheap.seen) == 101  # what was served is not asked again
    replica = learning(beside=rig)
    eventually(lambda: sync(rig).learner.version or sync(replica).learner.version)  # by the real process
    restarted = learning(beside=rig, cheap={"price": {"input": 0.5, "output": 1}, "timeout_s": 30})
    for each in (rig, replica, restarted):
        assert sync(each).learner.version == each.metric("learning_version") == 1
        assert [route_of(each.ask(prompt))[0] for prompt in (EASY, HARD)].count("cheap") >= 1
        sync(each)
    findings, found = state_of(rig)
    assert [each.kind for each in found.events] == ["promoted"] and found.saving > 0.3
    assert (
        found.in_words(findings, time.time()).startswith("Version 1 is proven to save")
        and findings.checks >= 3
    )
    assert sum(row["spent_usd"] for row in rig.rows(spot_check_days)) == pytest.approx(
        sum(row["cost_usd"] for row in rig.rows(spot_checks))
    )

    said = explained(rig, capsys)
    assert "Backend: cheap (routed" in said and "Version 1 is proven" in said
    assert "Wrote version 1" in versions(rig, "--out", tmp_path / "probe").output
    assert load_probe(tmp_path / "probe").heads == ("strong", "cheap")
    assert "paused after a rollback" in versions(rig, "--roll-back", 0).output
    assert sync(replica).probabilities[0] == 0 and route_of(replica.ask(EASY)) == ("strong", "learning")
    assert "choose from 1 to 1" in str(versions(rig, "--roll-back", 2).exception)
    versions(rig, "--roll-back", 1)
    assert "next fit" in versions(rig, "--resume").output

    judge.cheap_can_add = False
    sync(rig).learner._fit_after = float("inf")
    eventually(lambda: send(rig, sync, [EASY] * 10).is_retreating)
    assert route_of(rig.ask(EASY)) == ("strong", "retreat")
    assert "Backend: strong" in explained(rig, capsys)
    assert state_of(rig).learning.labels < 15 and state_of(rig).learning.saving == 0
    judge.cheap_can_add = True
    eventually(lambda: not send(rig, sync, [EASY] * 10).is_retreating)
    assert route_of(rig.ask(EASY))[0] == "cheap" and state_of(rig).learning.saving == found.saving


def test_a_hopeless_backend_is_dropped_and_can_still_be_pinned(learning, sync, monkeypatch):
    monkeypatch.setattr(Learner, "_claim", lambda *_: _never())
    monkeypatch.setattr(pace, "label_rate", lambda _, rate: rate)
    rig = learning(spare={"price": {"input": 8, "output": 16}}, probe=None, predict=lambda *_: 1 / 0)
    monitor = send(rig, sync, TRAINING_EASY[:100])
    assert monitor.ledger.learning.dropped == ["spare"]
    rig.ask(EASY)
    sync(rig)
    assert len(rig.spare.seen) == 100 < len(rig.cheap.seen)

    assert "as version 1" in refit(monitor.learner.job)  # though the cheap backend is never wrong
    assert refit(monitor.learner.job) == "no fit was due"
    sync(rig)
    assert route_of(rig.ask(EASY))[0] == "cheap" and route_of(rig.ask(model="spare")) == ("spare", "pinned")
    rig.cheap.will(failure(500))
    assert route_of(rig.ask(EASY)) == ("strong", "fallback")


async def _never():
    return False


def test_a_failing_judge_leaves_no_labels_of_the_answers_that_agree(learning, judge, sync, monkeypatch):
    rig = learning()
    judge._usual = lambda _: failure(500)
    monitor = sync(rig)
    monkeypatch.setattr(type(monitor), "probabilities", (1, 1))
    send(rig, sync, [EASY] * 60)
    assert "the last 60 labels were not made: a backend or the judge fails" in versions(rig).output
    rig.cheap._usual = lambda _: answer(replies.completion("strong"))
    assert send(rig, sync, [EASY] * 20).ledger.learning.labels <= 1


def test_labels_keep_no_field_that_may_name_a_person_and_expire(learning, sync, monkeypatch):
    monkeypatch.setattr(labelling, "REPEAT_CHANCE", 0)
    rig = learning(capture={"keep_days": 2})
    rig.ask(EASY, user="ada", stream=True, response_format={"type": "text"})
    sync(rig)
    (row,) = rig.rows(labels)
    label = Label.from_json(row["label"])
    assert (label.text, label.params) == (EASY, {"response_format": {"type": "text"}})
    assert {name: each.text for name, each in label.answers.items()} == {"strong": None, "cheap": "cheap"}
    assert row["expires"] - row["time"] == pytest.approx(2 * 86_400)
    Retention(rig.store.database).sweep(capture_days=-1)
    assert not rig.rows(labels)


def test_labels_stop_at_the_total_cap(learning, sync):
    rig = learning(caps={"total": {"day_usd": 0.0014}})  # one answer's price
    assert rig.ask(EASY).status_code == 200
    sync(rig)
    assert [row["result"] for row in rig.rows(spot_checks)] == ["over_cap"] and not rig.cheap.seen


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 32_000}])
def test_a_small_daily_cap_is_mostly_spent_though_the_reference_is_dear_and_thinks(
    learning, sync, monkeypatch, limit
):
    monkeypatch.setattr(labelling, "REPEAT_CHANCE", 0)
    monkeypatch.setattr(pace, "label_rate", lambda _, rate: rate)
    monkeypatch.setattr(pace, "paced_probability", lambda rate, left_usd, *_: rate * (left_usd > 0))
    models = {
        "cheap": {"model": "gpt-5.4-mini", "price": {"input": 0.75, "output": 4.5}},
        "strong": {"model": "gpt-5.5", "price": {"input": 5, "output": 30}},
    }
    rig = learning(learn={"daily_cap_usd": 1, "rate": 1}, **models)
    usage = {"prompt_tokens": 100, "completion_tokens": 3000}
    rig.strong._usual = lambda _: answer(replies.completion("VERDICT: BOTH", usage))
    for _ in range(12):
        rig.ask(EASY, **limit)
        sync(rig)
    assert 0.6 < sum(row["cost_usd"] for row in rig.rows(spot_checks)) <= 1


def test_a_dead_fitters_claim_runs_out(learning, sync):
    rig, now = learning(), time.time()
    evidence = sync(rig).ledger.evidence
    with rig.store.database.transaction() as connection:
        claims = [("one", 0), ("other", 5), ("one", 8), ("other", 12), ("other", 19)]
        granted = [claim_fitting(connection, evidence, name, now + at, now + at + 10) for name, at in claims]
    assert granted == [True, False, True, False, True]


def test_a_fit_that_fails_is_logged_and_waits(learning, sync, loop, monkeypatch):
    logged = []
    monkeypatch.setattr("proberoute.learn.monitor.learner.FITTER", ("false",))
    monkeypatch.setattr("proberoute.learn.monitor.learner.log", lambda event, **_: logged.append(event))
    rig = learning()
    learner = sync(rig).learner
    loop.run(learner._fit())
    assert logged == ["fit_failed"] and learner._fit_after > time.monotonic()
    assert route_of(rig.ask(EASY)) == ("strong", "learning")


def test_it_needs_a_loss_limit_to_prove(learning):
    with pytest.raises(ConfigError, match="learn needs the policy max_quality_loss"):
        learning(policy={"threshold": 0.5})
