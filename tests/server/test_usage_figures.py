"""`GET /v1/usage`: what it counts, and who may see it."""

import json

import pytest
from typer.testing import CliRunner

from proberoute.cli.app import app
from proberoute.store.schema import requests
from tests.server import replies
from tests.server.mock_backend import answer, failure
from tests.server.rig import EASY, HARD

ADMIN, OTHER, BOT, SHOP = ({"x-api-key": key} for key in ("admin", "other", "bot-secret", "shop-secret"))
CAPTURE = {"sample_rate": 1}


def usage(rig, headers=None, **params):
    rig.rows(requests)
    reply = rig.get("/v1/usage", headers=headers, params=params)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.fixture
def company(start, monkeypatch):
    monkeypatch.setenv("BOT_KEY", "bot-secret")
    monkeypatch.setenv("SHOP_KEY", "shop-secret")
    keys = {
        "bot": {"key_env": "BOT_KEY", "route": "support", "caps": {"day_usd": 5}, "requests_per_minute": 2},
        "shop": {"key_env": "SHOP_KEY", "caps": {"day_usd": 7}},
    }
    settings = {"routes": {"support": {}}, "caps": {"total": {"day_usd": 9}}, "passthrough": "strong"}
    rig = start(keys=["admin", "other"], named_keys=keys, capture=CAPTURE, **settings)
    for headers, prompt in ((BOT, EASY), (SHOP, HARD), (OTHER, "the other key's secret")):
        assert rig.ask(prompt, headers=headers).status_code == 200
    assert rig.ask("shop's own", headers=SHOP, model="gpt-4o").status_code == 200
    return rig


def test_replicas_and_the_report_command_give_the_sums_of_the_replies(start):
    rig = start()
    replica = start(beside=rig)
    rig.cheap.will(failure(500))
    sent = [rig.ask(EASY), rig.ask(EASY), rig.ask(HARD), replica.ask(EASY)]
    replica.rows(requests)
    found = usage(rig)
    records = [rig.record(each) for each in sent]
    saving_usd = sum(each["reference_cost_usd"] - each["cost_usd"] for each in records)
    live = found["live"]
    assert live["total"]["saving_usd"] == pytest.approx(saving_usd) and saving_usd > 0
    assert sum(each["saving_usd"] for each in live["timeline"]) == pytest.approx(saving_usd)
    assert {name: each["requests"] for name, each in live["to_reference"].items()} == {
        "routed": 1,
        "fallback": 1,
    }
    assert {name: each["requests"] for name, each in found["failing"].items()} == {"cheap": 1}
    assert [each["id"] for each in found["recent"]] == [each["id"] for each in reversed(records)]
    printed = CliRunner().invoke(app, ["report", "--store", str(rig.store.database.file), "--json"]).stdout
    for other in (usage(replica), json.loads(printed)):
        assert other["live"] | {"month": None} == live | {"month": None}
    assert usage(rig, until="1h")["live"] is None


def test_a_background_response_counts_its_real_cost_once_that_is_seen(rig):
    done = replies.PLAIN["/responses"]("strong") | {"id": "resp_1"}
    rig.strong.will(
        answer({"id": "resp_1", "object": "response", "status": "queued", "output": []}), answer(done)
    )
    reply = rig.ask(path="/responses", model="strong", background=True, max_output_tokens=5000)
    guess_usd = usage(rig)["live"]["spent_usd"]
    assert rig.get("/v1/responses/resp_1").status_code == 200
    assert usage(rig)["live"]["spent_usd"] == pytest.approx(rig.record(reply)["cost_usd"]) != guess_usd


def test_a_named_key_sees_nothing_of_any_other(company):
    found = usage(company, BOT)
    assert (found["live"]["total"]["requests"], list(found["routes"])) == (1, ["support"])
    assert [(each["key"], each["usd"]) for each in found["caps"]] == [("bot", 5)]
    assert [each["prompt"] for each in found["recent"]] == [EASY]
    assert "shop" not in json.dumps(found) and not found["passed_through"]
    assert company.get("/v1/usage").status_code == 401


def test_a_plain_key_sees_all_sums_but_no_other_plain_keys_records_and_only_its_own_prompts(company):
    found = usage(company, ADMIN)
    assert found["live"]["total"]["requests"] == 4 and {"bot", "shop"} < set(found["live"]["by_client"])
    assert {name: line["requests"] for name, line in found["live"]["by_route"].items()} == {
        "auto": 3,
        "support": 1,
    }
    assert [(each["key"], each["prompt"]) for each in found["recent"]] == [("shop", None)] * 2 + [
        ("bot", None)
    ]
    assert [each["config_line"] for each in found["passed_through"]] == ['models: ["gpt-4o"]']


def test_a_model_that_passed_through_is_named_until_a_route_lists_it(start):
    rig = start(passthrough="strong")
    rig.ask(model="claude-opus-4-6")
    rig.rows(requests)
    printed = CliRunner().invoke(app, ["report", "--store", str(rig.store.database.file)]).stdout
    assert 'add to router.yaml: models: ["claude-opus-4-6"]' in printed
    rig.reload(passthrough="strong", models=["claude-opus-*"])
    assert [each["config_line"] for each in usage(rig)["passed_through"]] == [None]


def test_a_trained_probe_says_what_other_limits_would_save(start):
    rig = start(policy={"max_quality_loss": 0.02})
    found = {each["limit"]: each["saving"] for each in usage(rig)["routes"]["auto"]["saving_by_limit"]}
    assert list(found) == [0.005, 0.01, 0.02, 0.05] and found[0.005] < found[0.05]
    assert found[0.02] == pytest.approx(rig.router.promise.saving)


def test_an_open_page_leaves_its_keys_rate_to_the_application(company):
    for _ in range(3):
        usage(company, BOT)
    assert [company.ask(headers=BOT).status_code for _ in range(2)] == [200, 429]


def test_without_keys_prompts_are_not_shown_through_a_proxy(start):
    rig = start(capture=CAPTURE)
    rig.ask(EASY)
    assert usage(rig)["recent"][0]["prompt"] == EASY
    assert usage(rig, {"x-forwarded-for": "10.0.0.1"})["recent"][0]["prompt"] is None


def test_another_site_may_link_to_the_page_but_not_frame_or_read_it(rig):
    def from_another_site(path, kind):
        return rig.get(path, headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": kind})

    page = from_another_site("/", "document")
    assert page.status_code == 200 and "frame-ancestors 'none'" in page.headers["content-security-policy"]
    for path, kind in (
        ("/", "iframe"),
        ("/v1/usage", "document"),
        ("/v1/usage", "script"),
        ("/v1/usage", "empty"),
    ):
        assert from_another_site(path, kind).status_code == 403
    assert rig.get("/page/..%2Fendpoints.py").status_code == 404


@pytest.mark.parametrize("params", [{"since": "last week"}, {"since": "1d", "until": "2d"}])
def test_a_bad_period_is_named(rig, params):
    refusal = rig.get("/v1/usage", params=params)
    assert refusal.status_code == 400 and refusal.json()["error"]["message"].startswith("since")
