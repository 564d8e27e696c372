"""Known traffic to two replicas, a real Prometheus, and the value of every panel's query."""

import json
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.programs import DEPLOY, output, program
from tests.server.measured_panels import JOB, REQUESTS, send_measured_traffic, start_measured
from tests.server.mock_backend import failure
from tests.server.rig import EASY, HARD, closed_port_url, eventually, route_of

STRANGE = "请用中文详细解释量子纠缠的原理，并举例说明。" * 8
WINDOW_S = 3600
CHEAP_USD, STRONG_USD = 140e-6, 1400e-6  # 100 tokens in and 20 out


def send_known_traffic(rig):
    """Eight requests. Returns the replies of those that were scored and answered, with their prompts."""
    scored = [(prompt, rig.ask(prompt)) for prompt in (EASY, EASY, HARD, STRANGE)]
    rig.cheap.will(failure(500))
    scored.append((EASY, rig.ask(EASY)))
    assert [route_of(reply) for _, reply in scored] == [
        *[("cheap", "routed")] * 2,
        *[("strong", "routed"), ("strong", "unfamiliar"), ("strong", "fallback")],
    ]
    rig.strong.will(failure(503))
    assert rig.ask(model="strong").status_code == 503
    rig.ask(model="strong", stream=True)
    rig.ask(model="unlisted")  # passed through, with no price
    assert rig.get("/v1/responses/gone").status_code == 404
    return scored


@contextmanager
def prometheus(folder, http, rigs, measured):
    targets = [f"127.0.0.1:{rig.port}" for rig in rigs]
    job = {"job_name": "proberoute", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    # Scraped twice, it stands for two replicas on one store: their counters add up and their gauges do not.
    twins = [{"targets": [f"127.0.0.1:{measured.port}"], "labels": {"twin": name}} for name in "ab"]
    jobs = [job, job | {"job_name": JOB, "static_configs": twins}]
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": jobs}))
    address = urlsplit(closed_port_url()).netloc
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(expression, at=""):
        """Values by their labels' values."""
        try:
            reply = http.post(f"http://{address}/api/v1/query", data={"query": expression, "time": at})
        except httpx.ConnectError:
            return {}
        assert reply.status_code in (200, 503), reply.text
        results = reply.json()["data"]["result"] if reply.is_success else []
        return {" ".join(each["metric"].values()): float(each["value"][1]) for each in results}

    with subprocess.Popen(
        [*command, f"--web.listen-address={address}"], cwd=folder, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield query
        finally:
            process.kill()


def panel_queries(job):
    for path in (DEPLOY / "grafana/dashboards").glob("*.json"):
        for panel in json.loads(path.read_text())["panels"]:
            queries = [target["expr"] for target in panel.get("targets", [])]
            for variable, value in (
                *[("$__range", f"{WINDOW_S}s"), ("$__rate_interval", f"{WINDOW_S}s")],
                *[("$job", job), ("$namespace", ".*"), ("$route", "auto")],
            ):
                queries = [query.replace(variable, value) for query in queries]
            if queries:
                yield panel["title"], queries


def quantiles(pages, weights, name, shares, backends):
    """From the gateways' own pages, by interpolation within a bucket."""

    def one(share, backend):
        counts = {0.0: 0.0}
        for page, weight in zip(pages, weights, strict=True):
            for family in text_string_to_metric_families(page):
                for sample in family.samples:
                    if (sample.name, sample.labels.get("backend", "")) == (
                        f"proberoute_{name}_bucket",
                        backend,
                    ):
                        edge = float(sample.labels["le"])
                        counts[edge] = counts.get(edge, 0) + weight * sample.value
        edges, below = np.array(sorted(counts.items())).T
        return np.interp(share * below[-1], below, edges) if below[-1] else np.nan

    return [{backend: one(share, backend) for backend in backends} for share in shares]


def test_every_panel_shows_the_traffic_that_two_replicas_served(start, http, loop, tmp_path):
    rigs = [start(passthrough="strong", policy={"max_quality_loss": 0.05}) for _ in range(2)]
    measured = start_measured(start, judge := loop.backend("judge"))
    with prometheus(tmp_path, http, rigs, measured) as query:
        eventually(lambda: query("count(proberoute_workers)") == {"": 4})
        scored, _ = [send_known_traffic(rig) for rig in rigs]
        measured_panels = send_measured_traffic(measured, loop)
        eventually(lambda: all(rig.metric("requests_in_flight") == 0 for rig in rigs))
        pages, sent = [rig.get("/metrics").text for rig in rigs], time.time()
        at = eventually(
            lambda: (
                query(f"count(timestamp(proberoute_workers) > {sent})", now := time.time()) == {"": 4} and now
            )
        )
        # Prometheus stretches a window's increase a little, by one factor for all of a replica's counters.
        stretch = query(f"sum by (instance) (increase(proberoute_scored_answers_total[{WINDOW_S}s])) / 5", at)
        instances = [f"127.0.0.1:{rig.port}" for rig in rigs]
        weights = [stretch[instance] for instance in instances]
        assert all(1 <= weight <= 2.1 for weight in weights)
        times = stretch[f"127.0.0.1:{measured.port}"] * 5 / REQUESTS
        of_measured = measured_panels(times, times / WINDOW_S)
        shown = {
            title: [query(each, at) for each in queries]
            for job in ("proberoute", JOB)
            for title, queries in panel_queries(job)
            if (title in of_measured) == (job == JOB)
        }
    loop.run(judge.stop())

    router = rigs[0].router
    chances = [
        {each.name: each.p_success for each in router.route(prompt).candidates} for prompt, _ in scored
    ]
    chosen = np.mean([chance[route_of(reply)[0]] for chance, (_, reply) in zip(chances, scored, strict=True)])
    reference = np.mean([chance["strong"] for chance in chances])
    lost = [{"auto": 100 * (reference - chosen)}, {"auto": 5}]
    both, each_s = sum(weights), sum(weights) / WINDOW_S
    spent = 2 * CHEAP_USD + 4 * STRONG_USD
    saved = sum(float(reply.headers["x-proberoute-saving-usd"]) for _, reply in scored)
    assert saved == pytest.approx(2 * (STRONG_USD - CHEAP_USD), rel=0.1)
    probe, backends = f"trained auto {router.probe.version}", ("cheap", "strong")

    def rates(**counts):
        return [{name.replace("__", " ").lstrip("_"): count * each_s for name, count in counts.items()}]

    def one(value):
        return [{"": value}]

    [memory], [cores, workers] = shown.pop("Memory"), shown.pop("CPU")  # of this very process
    assert set(memory) == set(instances) and all(5e7 < size < 2e10 for size in memory.values())
    assert (0 < cores[""] < 1, workers) == (True, {"": 2})
    expected = {
        "Saved today": one(both * saved),
        "Saved this month": one(both * saved),
        "Share of the bill saved": one(saved / (spent + saved)),
        "Bill": one(both * spent) + one(both * (spent + saved)),
        "Spend against the reference, an hour": one(3600 * each_s * spent)
        + one(3600 * each_s * (spent + saved)),
        "Requests by backend": [{"cheap": both * 2, "strong": both * 6}],
        "Spend by backend": [{"cheap": both * 2 * CHEAP_USD, "strong": both * 4 * STRONG_USD}],
        "Predicted accuracy": one(chosen) + one(reference),
        "Points of accuracy lost": lost,
        "Points lost, over time": lost,
        "Probe": [{probe: 1}],
        "Unfamiliar prompts": one(1 / 8),
        "Spend that is estimated": one(0),
        "Calls with no price": one(both),
        "Requests": one(8 * each_s),
        "Failing": one(1 / 8),
        "Backends up": [{"cheap": 1, "strong": 1}],
        "Last reload accepted": one(1),
        "Saved by route": [{"auto": both * saved}],
        "Requests by route": [{"auto": both * 8}],
        "Spend by route": [{"auto": both * spent}],
        "By route": rates(auto=8),
        "By backend": rates(cheap=2, strong=6),
        "By reason": rates(routed=3, unfamiliar=1, fallback=1, pinned=2, passthrough=1),
        "By status": rates(_200=7, _503=1),
        "Failed calls": rates(cheap__server_error=1, strong__server_error=1),
        "Fallbacks": rates(cheap=1),
        "Refusals": rates(response_not_found=1),
        "To decide": quantiles(pages, weights, "decision_seconds", (0.5, 0.99), [""]),
        "To first token": quantiles(pages, weights, "first_token_seconds", (0.5, 0.99), backends),
        "In all": quantiles(pages, weights, "request_seconds", (0.5, 0.99), backends),
        "Encoder queue": [dict.fromkeys(instances, 0)],
        "Batch size": one(1),
        "Cache hits": one(2 / 5),
        "Sent to the reference in doubt": one(0) + one(1 / 8),
        "Spread of predictions": quantiles(pages, weights, "p_success", (0.1, 0.5, 0.9), backends),
        "Replicas by probe": [{probe: 2}],
        "Tokens a second": rates(input=700, output=140),
        "In flight": one(0),
        **of_measured,
    }
    assert shown.keys() == expected.keys()
    assert shown == {
        title: [pytest.approx(each, rel=1e-4, abs=1e-9, nan_ok=True) for each in values]
        for title, values in expected.items()
    }
    assert shown["To first token"][0]["strong"] > 0
    output("promtool", "check", "metrics", input=pages[0])
