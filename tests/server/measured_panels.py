"""Known traffic for the panels on shadow mode, feedback, spot checks, caps and the store."""

import math

import pytest

from tests.server import replies
from tests.server.mock_backend import answer
from tests.server.rig import EASY, HARD, eventually

JOB, REQUESTS = "measured", 4
LEARNING = {"labels": 120, "proven_saving_ratio": 0.4, "version": 3}


def start_measured(start, judge):
    """In shadow mode, with a judge that always calls both answers right."""
    judge._usual = lambda _: answer(replies.completion("VERDICT: BOTH"))
    own = {"name": "judge", "base_url": judge.url, "model": "judge-model", "price": {"input": 3, "output": 3}}
    rig = start(
        shadow=True,
        policy={"max_quality_loss": 0.05},
        spot_checks={"rate": 1, "daily_cap_usd": 1000, "judge": own},
        caps={"total": {"day_usd": 1}},
    )
    rig.judge = judge
    return rig


def send_measured_traffic(rig, loop):
    """Returns what each panel should show as a function of the counters' stretch."""
    asked = [rig.ask(prompt) for prompt in (EASY, EASY, EASY, HARD)]
    for reply, score in zip(asked[:2], (1, 0.5), strict=True):
        rig.post("/feedback", json={"id": reply.headers["x-proberoute-request-id"], "score": score})
    eventually(lambda: not rig._service.gateway.gate.in_flight)
    loop.run(rig._service.gateway.monitors["auto"].settle())
    eventually(lambda: rig.metric("feedback_total") == 2 and not rig.metric("store_backlog_rows"))
    # These counts are set by hand; other tests show that the gateway keeps them.
    metrics = rig._service.metrics
    metrics.refresh_gauges()
    metrics.spot_checks.show = lambda *_: None
    for result, count in (("accepted", 3), ("rejected", 1)):
        metrics.checks.labels("auto", "cheap", result).inc(count)
    metrics.draft_cost.labels("auto", "cheap").inc(0.25)
    metrics.check_time.labels("auto").observe(0.02)
    metrics.added_wait.labels("auto").observe(2)
    for result in ("capped", "botched"):
        metrics.attempts.labels("auto", "cheap", result).inc()
    metrics.attempts.labels("another", "cheap", "capped").inc()
    for name, value in LEARNING.items():
        metrics.spot_checks._gauges[f"learning_{name}"].labels("auto").set(value)
    metrics.store.dropped("captures", 7)
    metrics.refusals.labels("spend_cap_reached").inc(2)

    chance = rig.router.route(EASY).candidates[1].p_success
    reference, would_cost = rig.metric("reference_cost_usd_total"), rig.metric("shadow_cost_usd_total")
    assert 0.25 < would_cost / reference < 0.5
    checks_usd = rig.metric("cost_usd_total", basis="spot_check")
    assert checks_usd == pytest.approx(
        3 * 140e-6 + len(rig.judge.seen) * 360e-6
    )  # cheap answers, and verdicts
    loss = [
        {"auto": 100 * rig.metric("measured_loss_ratio", bound=each)} for each in ("estimate", "low", "high")
    ]
    assert loss[1]["auto"] < loss[0]["auto"] == 0 < loss[2]["auto"]
    cap_used, instance = rig.metric("cap_spent_usd"), f"127.0.0.1:{rig.port}"
    assert cap_used >= reference

    def expected(times, each_s):
        return {
            "Routing would have saved": [{"": times * (reference - would_cost)}],
            "Share it would have saved": [{"": 1 - would_cost / reference}],
            "Where it would have sent them": [{"cheap routed": 3 * times, "strong routed": times}],
            "Share of each cap used": [{"day total": cap_used}],
            "Refused at a cap": [{"": 2 * times}],
            "Spent on spot checks": [{"": checks_usd * times}],
            "Promise broken": [{"auto": 0}],
            "Retreating": [{"auto": 0}],
            "Points lost, measured": [*loss, {"auto": 5}],
            "Points lost, measured over time": [*loss, {"auto": 5}],
            "Unfamiliar prompts, lately": [{"auto": 0}],
            "The judge": [{"auto": 1}, {}, {"auto": 0}],
            "Spot checks by result": [{"judged": 3 * each_s}],
            "Chance of a spot check": [{"auto": 1}],
            "Spot checks' spend today": [{"auto": checks_usd}, {"auto": 1000}],
            "Observed accuracy": [{"strong": 0.75}],
            "Answers with feedback": [{"strong": 0.5}],
            "Observed and predicted": [{"strong": 0.75}, {"strong": chance}],
            "Calibration": [{f"strong {math.ceil(chance * 10) / 10}": 0.75 - chance}],
            "Drafts by result": [{"cheap accepted": 3 * each_s, "cheap rejected": each_s}],
            "Drafts rejected": [{"cheap": 0.25}],
            "Spent on rejected drafts": [{"": 0.25 * times}],
            "To check a draft": [{"": 0.01 + share * 0.015} for share in (0.5, 0.99)],
            "Answers thrown away": [{"cheap botched auto": each_s, "cheap capped auto": each_s}],
            "Wait that plans add": [{"auto": 1 + share * 1.5} for share in (0.5, 0.99)],
            "Labels": [{"auto": 120}],
            "Proven saving": [{"auto": 0.4}],
            "Learned version": [{"auto": 3}],
            "Store up": [{instance: 1}],
            "Rows waiting": [{instance: 0}],
            "Rows dropped": [{"captures": 7 * each_s}],
        }

    return expected
