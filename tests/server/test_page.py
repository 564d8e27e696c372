"""The page at `/`, in Chromium, against a gateway with traffic."""

import re
import time

import pytest
from playwright.sync_api import expect

from proberoute.learn.monitor.findings import Check, Findings
from proberoute.learn.monitor.learning import Learning
from proberoute.learn.monitor.state import MonitorState, changing
from proberoute.router.promise import Outlook
from proberoute.store.schema import requests
from tests.server.rig import EASY, HARD

MARKUP = '<img src=x onerror="window.hacked=1"></pre><script>window.hacked=1</script>'


@pytest.fixture
def visit(browser):
    """Opens a gateway's page. At the end, it must have had no error and have called no one else."""
    context, errors, called, roots = browser.new_context(viewport={"width": 375, "height": 700}), [], [], []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
    context.on("request", lambda request: called.append(request.url))
    context.clock.install()

    def visit(rig):
        roots.append(rig.root)
        (page := context.new_page()).goto(rig.root)
        return page

    yield visit
    context.close()
    assert not errors and all(url.startswith(tuple(roots)) for url in called)


def test_it_shows_how_to_start_then_updates_itself_and_keeps_users_text_as_text(start, visit):
    rig = start(capture={"sample_rate": 1}, passthrough="strong")
    page = visit(rig)
    expect(page.locator("#first-request pre")).to_contain_text(f"curl {rig.root}/v1/chat/completions")

    for prompt, model in ((EASY, "auto"), (HARD, "auto"), (MARKUP, MARKUP)):
        rig.ask(prompt, model=model)
    saving_usd = sum(
        row["reference_cost_usd"] - row["cost_usd"] for row in rig.rows(requests) if row["cost_usd"]
    )
    page.clock.fast_forward(60_000)
    expect(page.locator("#headlines .figure").first).to_have_text(f"${saving_usd:.2g}")
    expect(page.locator("#headlines")).to_contain_text("Not measured")
    expect(page.locator("#first-request")).to_be_hidden()
    expect(page.locator("#causes")).to_contain_text(MARKUP)

    page.locator("summary").first.press("Enter")
    expect(page.locator("details[open] pre")).to_have_text(MARKUP)
    rig.ask(EASY)
    rig.rows(requests)
    page.clock.fast_forward(60_000)
    expect(page.locator("#headlines")).to_contain_text("4 requests")
    expect(page.locator("details[open] summary")).to_be_focused()  # what is being read holds still

    calls = len(rig.cheap.seen + rig.strong.seen)
    page.get_by_label("Prompt").fill(f"{HARD} {MARKUP}")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#tried pre")).to_contain_text(MARKUP)
    expect(page.locator("#tried tbody th")).to_have_text(["cheap", "strong"])
    assert len(rig.cheap.seen + rig.strong.seen) == calls
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 375

    rig.close()
    page.clock.fast_forward(60_000)
    expect(page.locator("#problem")).to_contain_text("the gateway does not answer")


def test_with_keys_it_asks_for_one_and_works_by_keyboard(start, visit, monkeypatch):
    monkeypatch.setenv("BOT_KEY", "bot-secret")
    rig = start(keys=["admin"], named_keys={"bot": {"key_env": "BOT_KEY"}})
    for key in ("admin", "admin", "bot-secret"):
        rig.ask(EASY, headers={"x-api-key": key})
    rig.rows(requests)
    page = visit(rig)
    for key, place, words in (
        ("wrong", "#refused", "does not know"),
        ("bot-secret", "#headlines", "for 1 request."),
    ):
        expect(page.get_by_label("Client key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        expect(page.locator(place)).to_contain_text(words)

    with page.expect_request("**/v1/usage"):  # with no `since`
        page.get_by_label("30 days").press("ArrowRight")
    page.locator("#timeline .chart").press("Home")
    expect(page.locator("#timeline .readout")).to_contain_text("0 requests")
    page.get_by_text("Sign out").press("Enter")
    expect(page.get_by_label("Client key")).to_be_focused()
    assert "bot" not in page.inner_text("body")


def test_a_retreat_comes_first_with_its_loss_and_a_named_key_is_not_told_the_volume(
    start, visit, monkeypatch
):
    monkeypatch.setenv("BOT_KEY", "bot-secret")
    learning = {"policy": {"max_quality_loss": 0.01}, "learn": {"daily_cap_usd": 1e-9}}
    rig = start(keys=["admin"], named_keys={"bot": {"key_env": "BOT_KEY"}}, **learning)
    rig.ask(headers={"x-api-key": "bot-secret"})
    rig.rows(requests)
    now = time.time()
    blank = MonitorState(
        Findings(since=now, limit=0.01, requests=987, cheap_requests=987), Learning(started=now, labels=987)
    )
    with rig.store.database.transaction() as store, changing(store, "", "auto", blank, now + 60) as watch:
        watch.learning.add_fit(987, Outlook(prompts=987, saving=0.4), now - 60)
        watch.learning.retreat(now)
        for number in range(987):
            watch.findings.add_check(Check(gap=number % 7 == 0, probability=1))
        watch.learning.labels, watch.findings.is_broken = 987, True
    page = visit(rig)
    page.get_by_label("Client key").fill("admin")
    page.keyboard.press("Enter")
    expect(page.locator("#notices")).to_contain_text("It has retreated: strong answers")
    expect(page.locator("#headlines .figure").last).to_have_text("14.3 points")
    expect(page.locator(".events li")).to_contain_text(["Retreat: version 1", "saves 40%"])
    expect(page.locator("#quality")).to_contain_text("987 labels")
    named = rig.get("/v1/usage", headers={"x-api-key": "bot-secret"})
    assert named.json()["routes"]["auto"]["is_retreating"] and not re.search(r"\b987\b", named.text)
