"""The generated files, the alert rules, and what the dashboards and rules ask of the gateway."""

import json
import re
from itertools import product
from types import SimpleNamespace

import yaml

from deploy.generate import generated_files
from proberoute.learn.monitor.findings import Loss, Status
from proberoute.learn.monitor.learning import Learning
from proberoute.router.config import SpotChecks
from proberoute.server.metrics import Metrics
from proberoute.store.learning import LabelSpend
from tests.deploy.programs import DEPLOY, output

ALERTS = DEPLOY / "prometheus/alerts.yml"


def test_the_dashboards_are_what_the_code_generates():
    for path, text in generated_files().items():
        assert path.read_text() == text, "run python -m deploy.generate"


def test_panels_fill_their_rows_and_never_overlap():
    for path in (DEPLOY / "grafana/dashboards").glob("*.json"):
        boxes = [panel["gridPos"] for panel in json.loads(path.read_text())["panels"]]
        cells = [
            cell
            for box in boxes
            for cell in product(range(box["y"], box["y"] + box["h"]), range(box["x"], box["x"] + box["w"]))
        ]
        assert sorted(cells) == list(product(range(len(cells) // 24), range(24)))


def test_each_alert_fires_past_its_limit_and_not_within_it():
    output("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    output("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml")


def test_each_alert_is_tested():
    tests = (DEPLOY / "prometheus/alerts_test.yml").read_text()
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        assert f'"{rule["alert"]}"' in tests


def test_alerts_read_only_series_that_a_new_gateway_has():
    metrics = Metrics(lambda: None)
    config = SimpleNamespace(labelling=True, shadow=False, verify=None)
    metrics.start_at_zero({"auto": SimpleNamespace(name="auto", backends=["cheap"], config=config)})
    metrics.spot_checks.of("auto")
    metrics.loss_limit.labels("auto")
    metrics.backend_up.labels("cheap")
    metrics.probe.labels("auto", "version", "trained")
    metrics.store.cap.labels("total", "day")
    metrics.store.cap_spent.labels("total", "day")
    status = Status(1, Loss(0, 0, 0), False, 1, 0, 0, False)
    ledger = SimpleNamespace(status=status, spending=LabelSpend(0, 0), reliability_by_feedback=None)
    ledger.learning = Learning(started=0)
    settings = SpotChecks(daily_cap_usd=1)
    metrics.spot_checks.show(
        "auto",
        SimpleNamespace(
            ledger=ledger,
            settings=settings,
            probabilities=(1, 1),
            learner=SimpleNamespace(version=0),
            is_retreating=False,
        ),
    )
    samples = [sample for family in metrics.collect() for sample in family.samples]
    for name, label, values in re.findall(r'(proberoute_\w+)(?:\{(\w+)=~?"(.*?)"\})?', ALERTS.read_text()):
        present = [sample.labels.get(label, "") for sample in samples if sample.name == name]
        for value in values.split("|"):
            assert any(re.fullmatch(value, each) for each in present), (name, value)
