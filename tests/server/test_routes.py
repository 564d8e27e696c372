import json
import shutil

import pytest
import yaml

from proberoute.engine import logs
from proberoute.probes.encoder import Encoder
from proberoute.probes.errors import ConfigError
from proberoute.router.config import load_config, parse_config
from proberoute.router.router import Router
from proberoute.server.service import Service
from proberoute.server.setup import Setup
from tests.server.rig import EASY, HARD, route_of

CAREFUL = {"policy": {"threshold": 1}}


def backend(name, usd=1, **settings):
    price = {"input": usd, "output": usd}
    return {
        "name": name,
        "model": f"{name}-model",
        "base_url": "http://127.0.0.1:1",
        "price": price,
    } | settings


def setup_of(*more, probe=None, **settings):
    backends = [backend("cheap"), backend("strong", 10), *more]
    return Setup.of(parse_config({"backends": backends, "probe": probe, **settings}, "test"))


def taken(response):
    return response.headers["x-proberoute-route"], *route_of(response)


def test_a_model_name_picks_the_route(start):
    rig = start(routes={"careful": CAREFUL | {"models": ["opus-*"]}, "long": {"models": ["opus-*[1m]"]}})
    assert taken(rig.ask(EASY)) == ("auto", "cheap", "routed")
    assert taken(rig.ask(EASY, model="careful")) == ("careful", "strong", "routed")
    assert taken(rig.ask(EASY, model="opus-4")) == ("careful", "strong", "routed")
    assert taken(rig.ask(EASY, model="opus-4[1m]")) == ("long", "cheap", "routed")
    assert taken(rig.ask(EASY, model="cheap")) == ("auto", "cheap", "pinned")
    assert rig.ask(EASY, model="haiku").status_code == 404
    assert rig.record(rig.ask(EASY, model="opus-4"))["route"] == "careful"
    listed = [model["id"] for model in rig.get("/v1/models").json()["data"]]
    assert listed == ["auto", "careful", "long", "cheap", "strong", "strong-model"]


def test_a_route_has_its_own_reference_and_shares_deployments(start):
    rig = start(reference="strong", routes={"small": {"backends": ["cheap"]}, "watch": {"shadow": True}})
    auto, small, _ = rig._service.gateway.routes.values()
    assert (auto.reference.name, small.reference.name) == ("strong", "cheap")
    assert small.backends["cheap"].deployments is auto.backends["cheap"].deployments
    assert taken(rig.ask(EASY, model="watch")) == ("watch", "strong", "shadow")


def test_routes_keep_their_evidence_apart_and_share_a_daily_cap_that_they_inherit(start, loop):
    checks = {"daily_cap_usd": 100, "rate": 1}
    rig = start(
        spot_checks=checks, routes={"heir": {}, "own": {"spot_checks": checks}, "off": {"spot_checks": None}}
    )
    monitors = rig._service.gateway.monitors
    assert list(monitors) == ["auto", "heir", "own"]
    rig.ask(EASY, model="heir")
    for name in ("heir", "auto", "own"):
        loop.run(monitors[name].settle())
    auto, heir, own = (monitor.ledger for monitor in monitors.values())
    assert auto.evidence != heir.evidence
    assert own.spending.today_usd == 0 < heir.spending.today_usd and heir.spending == auto.spending


def test_a_route_that_learns_is_not_described_by_the_probe_in_its_config(probe_folder):
    setup = setup_of(probe=probe_folder, routes={"learner": {"learn": {"daily_cap_usd": 5}}})
    assert setup.summary("learner").startswith("Learning is on: strong answers")
    assert setup.summary("auto") == setup.router.summary


def test_equal_routes_share_a_probe_and_a_promise(probe_folder):
    setup = setup_of(probe=probe_folder, routes={"a": {"shadow": True}, "b": CAREFUL})
    assert setup.routers["a"] is setup.router is not setup.routers["b"]
    assert setup.routers["b"].probe is setup.router.probe


def test_probes_that_read_different_layers_share_the_encoders_blocks(probe_folder, tmp_path):
    shutil.copytree(probe_folder, tmp_path / "copy")
    setup = setup_of(probe=probe_folder, routes={"copy": {"probe": tmp_path / "copy"}})
    setup.warm_up()
    encoder = setup.router.probe.encoder
    assert setup.routers["copy"].probe.encoder is encoder
    usual, deeper = (Encoder(encoder.spec.model_copy(update={"layers": each})) for each in [(3, 6), (7,)])
    assert deeper.engine._on_one_core[:-1] == usual.engine._on_one_core


def test_the_top_level_leaves_out_a_backend_that_only_a_route_knows(probe_folder):
    routes = {"code": {"backends": ["coder", "strong"], "probe": None}}
    setup = setup_of(backend("coder"), probe=probe_folder, routes=routes)
    assert setup.router.names == ("cheap", "strong")
    assert setup.routers["code"].names == ("strong", "coder")
    with pytest.raises(ConfigError, match="'coder': the probe has no head"):
        setup_of(backend("coder"), probe=probe_folder)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_twin_takes_the_head_of_the_same_model(probe_folder, is_trained):
    router = setup_of(
        backend("twin", 10, model="strong-model"), probe=probe_folder if is_trained else None
    ).router
    assert router.heads[2] == router.heads[1] and router.reference == 1


def test_a_route_does_not_inherit_a_loss_range_around_another_policy():
    routes = {"strict": {"policy": {"max_quality_loss": 0.005}}, "same": {}}
    configs = setup_of(loss_header={"max": 0.05}, routes=routes).configs
    assert [each.loosest_loss_limit for each in configs.values()] == [0.05, 0.005, 0.05]


def test_a_routes_probe_is_found_from_the_configs_folder(tmp_path, probe_folder):
    (tmp_path / "own").symlink_to(probe_folder)
    path = tmp_path / "router.yaml"
    path.write_text(f"backends: {[backend('cheap'), backend('strong', 10)]}\nroutes: {{a: {{probe: own}}}}")
    assert Router.from_config(load_config(path)).probe.card.stands_for_any_pair
    assert not Router.from_config(path, "a").probe.card.stands_for_any_pair


@pytest.mark.parametrize(
    ("routes", "problem"),
    [
        ({"auto": {}}, "already names the top level"),
        ({"cheap": {}}, "already names a backend"),
        ({"a b": {}}, "give a name of"),
        ({"a": {"backends": ["nope"]}}, "routes.a: backends: no backend is named 'nope'"),
        ({"a": {"backends": ["cheap"], "reference": "strong"}}, "routes.a: reference: no backend"),
        ({"a": {"store": "sqlite:///x"}}, "routes.a.store: unknown key"),
        ({"a": {"models": ["x*"]}, "b": {"models": ["x*"]}}, "a and b both list"),
        ({"a": {"models": ["cheap"]}}, "already names a backend"),
    ],
)
def test_a_bad_route_is_refused_by_name(routes, problem):
    with pytest.raises(ConfigError, match=problem):
        setup_of(routes=routes)


def test_a_model_that_passes_through_is_logged_once_with_the_line_that_routes_it(start):
    rig = start(passthrough="strong")
    for _ in range(2):
        assert route_of(rig.ask(model="claude-x-9[1m]")) == ("strong", "passthrough")
    (line,) = (json.loads(line) for line in logs._lines if b"claude-x-9" in line)
    rig.reload(passthrough="strong", **yaml.safe_load(line["to_route_it"].partition(": ")[2]))
    assert route_of(rig.ask(model="claude-x-9[1m]")) == ("cheap", "routed")


def test_a_wildcard_does_not_take_embeddings(start):
    rig = start(passthrough="cheap", models=["*"])
    rig.post("/embeddings", json={"model": "embedder", "input": "hi"})
    assert rig.cheap.seen[0].body["model"] == "embedder"


def test_metrics_split_by_route_and_forget_the_settings_of_one_that_is_gone(start):
    careful = {"policy": {"max_quality_loss": 0.02}, "spot_checks": {"daily_cap_usd": 3}}
    rig = start(routes={"careful": careful})
    assert 'cost_usd_total{backend="cheap",basis="reported",route="careful"} 0.0' in rig.get("/metrics").text
    rig.ask(EASY)
    rig.ask(HARD, model="careful")
    assert rig.metric("requests_total", route="careful") == rig.metric("requests_total", route="auto") == 1
    assert rig.metric("net_saving_usd", route="careful") == 0 < rig.metric("net_saving_usd", route="auto")
    settings = "max_quality_loss_ratio", "spot_check_cap_usd", "probe_info"
    assert [rig.metric(name, route="careful") for name in settings] == [0.02, 3, 1]
    rig.reload()
    assert [rig.metric(name, route="careful") for name in settings] == [0, 0, 0]


def test_many_routes_and_backends_start_a_bounded_number_of_series(probe_folder):
    many = [backend(f"b{number}", head="cheap") for number in range(50)]
    setup = setup_of(
        *many, probe=probe_folder, policy={"threshold": 0.5}, routes={f"r{n}": {} for n in range(20)}
    )
    service = Service([])
    service.switch(service.prepare(setup, predict=print))
    series = [sample for family in service.metrics.collect() for sample in family.samples]
    service.store.close()
    assert sum(sample.name == "proberoute_reference_cost_usd_total" for sample in series) == 21 * 52
    assert len(series) < 5000
