"""`proberoute report`, on a store whose sums are known."""

import json

import pytest

from proberoute.probes.errors import ProberouteError
from proberoute.store.reading import utc
from tests.lab.traffic_cases import NOW, Traffic, request

SHOP, BOT = "a" * 16, "b" * 16


def known_traffic(folder, url=None):
    cheap = {"client": SHOP, "cost_usd": 1, "reference_cost_usd": 10, "p_success": 0.8, "predicted_loss": 0.1}
    dear = {"cost_usd": 10, "reference_cost_usd": 10}
    would_be = {"shadow_backend": "cheap", "shadow_reason": "routed", "shadow_cost_usd": 2}
    return Traffic(folder, url).add(
        request(**cheap, score=1, check=(1, 1, 0.5, 2)),
        request(**cheap, score=0, check=(0, 1, 0.5, 3)),
        request(**cheap),
        request("strong", "unfamiliar", client=SHOP, **dear),
        request("strong", "tool_loop", client=BOT, **dear),
        request("strong", "passthrough", client=BOT),  # no price
        request(status=None, score=1),  # feedback that came before its request ended
        request("strong", "shadow", time=NOW - 3 * 86_400, **dear, **would_be),
    )


def assert_the_known_sums(traffic):
    report = json.loads(traffic.run("report", "--json"))
    live, shadow = report["live"], report["shadow"]
    assert (live["total"]["requests"], live["unpriced"], live["spent_usd"]) == (6, 1, 28)
    assert (live["total"]["saving_usd"], live["total"]["saving"]) == (50 - 23 - 5, 22 / 50)
    costs = {name: line["cost_usd"] for name, line in live["by_reason"].items()}
    assert costs == {"routed": 3, "unfamiliar": 10, "tool_loop": 10, "passthrough": 0}
    shop, bot = live["by_client"]["aaaaaaaa"], live["by_client"]["bbbbbbbb"]
    assert (shop["saving_usd"], shop["left_reference"], bot["saving_usd"], bot["predicted_loss"]) == (
        22,
        3,
        0,
        0,
    )
    assert shop["predicted_loss"] == pytest.approx(0.3 / 4)
    assert shop["spot_checks"] == {"cost_usd": 5, "judged": 2, "worse": 1, "better": 0}
    assert (shadow["spent_usd"], shadow["total"]["saving_usd"], list(shadow["by_backend"])) == (
        10,
        8,
        ["cheap"],
    )
    observed = {"answered": 3, "scored": 2, "accuracy": 0.5, "low": 0.0945, "high": 0.9055, "predicted": 0.8}
    assert report["feedback"] == {"cheap": pytest.approx(observed, abs=1e-4)}


def test_the_saving_is_net_of_spot_checks_and_shadow_traffic_stands_apart(tmp_path):
    traffic = known_traffic(tmp_path)
    assert_the_known_sums(traffic)
    text = traffic.run("report")
    assert "Routing saved $22.00 (44.0%)" in text and "Routing would have saved $8.00 (80.0%)" in text


def test_a_backend_that_the_client_chose_is_no_saving_of_routing(tmp_path):
    bill = {"cost_usd": 1, "reference_cost_usd": 10}
    traffic = Traffic(tmp_path).add(request(**bill), request(reason="pinned", **bill))
    live = json.loads(traffic.run("report", "--json"))["live"]
    assert (live["total"]["saving_usd"], live["total"]["left_reference"], live["spent_usd"]) == (9, 1, 2)
    assert live["by_reason"]["pinned"]["saving_usd"] == 0


def test_a_month_is_thirty_such_days_but_labels_stop_at_their_daily_cap(tmp_path):
    bill = {"time": NOW - 2 * 3600, "cost_usd": 1, "reference_cost_usd": 3}
    traffic = Traffic(tmp_path).add(request(**bill, check=(1, 1, 1, 1)))

    def month_usd():
        return json.loads(traffic.run("report", "--json", "--until", utc(NOW)))["live"]["month"]["saving_usd"]

    assert month_usd() == pytest.approx(360 * (2 - 1), rel=1e-3)
    settings = json.loads(traffic.config.read_text()) | {"reference": "strong", "learn": {"daily_cap_usd": 5}}
    traffic.config.write_text(json.dumps(settings))
    assert month_usd() == pytest.approx(360 * 2 - 30 * 5, rel=1e-3)


def test_postgresql_gives_the_same_report_and_exports(tmp_path, postgres):
    traffic = known_traffic(tmp_path, postgres.new_database())
    assert_the_known_sums(traffic)
    traffic.add(request(prompt="=1", score=1, check=(0, 1, 0.5, 0)))
    assert "Drew 1 of 1" in traffic.run("export", "prompts", "--out", tmp_path / "prompts.csv")
    traffic.run("export", "results", "--raw", "--out", tmp_path / "raw.csv")
    assert len((tmp_path / "raw.csv").read_text().splitlines()) == 1 + 3


def test_a_time_or_a_client_narrows_it(tmp_path):
    traffic = known_traffic(tmp_path)
    assert "Shadow" not in traffic.run("report", "--since", "2d")
    assert "Live" not in traffic.run("report", "--until", "48h")
    assert "Live traffic: 2 requests" in traffic.run("report", "--client", "BBBBBBBB")
    traffic.add(request(key_name="faq-bot", route="support", cost_usd=1, reference_cost_usd=4))
    named = traffic.run("report", "--client", "faq-bot")
    assert "Routing saved $3.00" in named and "\nsupport " in named and "\nfaq-bot " in named
    assert "no requests" in traffic.run("report", "--until", "2020-01-31")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--since", "last week"], "such as 12h or 7d"),
        (["--since", "1d", "--until", "2d"], "before --until"),
        (["--client", "sk-secret"], "fingerprint"),
        (["--store", "mysql://me:secret@host/db"], "postgresql://"),
        (["--store", "missing.db"], "there is no store at"),
    ],
)
def test_a_mistake_is_named_and_no_secret_or_new_store_comes_of_it(tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ProberouteError, match=words) as raised:
        Traffic(tmp_path).run("report", *options)
    assert "secret" not in str(raised.value) and not list(tmp_path.glob("*.db"))
