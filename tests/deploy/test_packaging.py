"""What the chart, Compose and the image hand to the real command. `.ci/deploy check` checks their schemas."""

import json
import os
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from proberoute.cli.app import app
from proberoute.probes.engines.vllm import SERVE_FLAGS
from proberoute.router.config import load_config, parse_config
from proberoute.router.router import Router
from proberoute.router.store_config import DATA_VARIABLE, STORE_VARIABLE
from tests.deploy.programs import DEPLOY, ROOT, output, run

CHART = DEPLOY / "helm/proberoute"
EVERYTHING = ["--values", Path(__file__).with_name("everything.yaml")]


def rendered(*options):
    documents = filter(None, yaml.safe_load_all(output("helm", "template", "prod", CHART, *options)))
    return {
        each["kind"] + each["metadata"]["name"].removeprefix("prod-proberoute"): each for each in documents
    }


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def config_of(objects):
    return parse_config(yaml.safe_load(objects["ConfigMap"]["data"]["router.yaml"]), "the chart")


def parsed(arguments):
    command, options = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[options.pop(0)]
    return command.make_context(command.name, options).params


def compose(*options, **variables):
    command = [
        "-f",
        DEPLOY / "compose.yaml",
        "--env-file",
        os.devnull,
        *options,
        "config",
        "--format",
        "json",
    ]
    return run("docker-compose", *command, env=variables)


def test_the_default_chart_is_one_gateway_whose_config_loads():
    objects = rendered()
    [gateway] = pod_of(objects["Deployment"])["containers"]
    options = parsed(gateway["args"])
    assert options["workers"] == 2
    assert gateway["envFrom"] == [{"secretRef": {"name": "proberoute-keys"}}]
    assert Router.from_config(config_of(objects)).names == ("cheap", "strong")
    assert (
        pod_of(objects["Deployment"])["terminationGracePeriodSeconds"]
        > 10 + config_of(objects).faults.drain_s
    )
    for name in ("savings", "accuracy", "operations"):
        shipped = objects["ConfigMap-dashboards"]["data"][f"proberoute-{name}.json"]
        assert json.loads(shipped) == json.loads((DEPLOY / f"grafana/dashboards/{name}.json").read_text())


@pytest.mark.parametrize("value", ["replicas=2", "autoscaling.enabled=true"])
def test_several_replicas_are_refused_without_postgresql(value):
    result = run("helm", "template", CHART, "--set", value)
    assert result.returncode and "store.postgres.secret" in result.stderr


def test_sqlite_gets_a_volume_that_outlives_the_pod_and_the_release():
    objects = rendered()
    pod, claim = pod_of(objects["Deployment"]), objects["PersistentVolumeClaim-store"]["metadata"]
    [gateway] = pod["containers"]
    [folder] = (each["value"] for each in gateway["env"] if each["name"] == DATA_VARIABLE)
    [volume] = (each["name"] for each in gateway["volumeMounts"] if each["mountPath"] == folder)
    assert {"name": volume, "persistentVolumeClaim": {"claimName": claim["name"]}} in pod["volumes"]
    assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert objects["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}


def test_postgresqls_url_comes_only_from_a_secret():
    objects = rendered(*EVERYTHING)
    source = {"secretKeyRef": {"name": "router-db", "key": "url"}}
    assert {"name": STORE_VARIABLE, "valueFrom": source} in pod_of(objects["Deployment"])["containers"][0][
        "env"
    ]
    assert "PersistentVolumeClaim-store" not in objects and config_of(objects).store.keep_days == 30
    for name in ("config.store", "config.store.url"):
        result = run("helm", "template", CHART, "--set", f"{name}=postgresql://me:hunter2@db/router")
        assert result.returncode and "ConfigMap" in result.stderr and "hunter2" not in result.stderr


def test_the_parts_of_the_full_chart_find_each_other():
    objects = rendered(*EVERYTHING)
    config, gateway, encoder = config_of(objects), objects["Deployment"], objects["Deployment-encoder"]
    service = objects["Service-encoder"]
    assert (
        config.encoder.base_url
        == f"http://{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    )
    assert str(parsed(pod_of(encoder)["initContainers"][0]["args"])["probe"]) == str(config.probe) == "/probe"
    assert SERVE_FLAGS in " ".join(pod_of(encoder)["containers"][0]["args"]).replace("=", " ")
    assert (config.limits.requests_per_minute, pod_of(gateway)["terminationGracePeriodSeconds"]) == (6e6, 91)
    assert (
        pod_of(gateway)["containers"][0]["envFrom"][0]["secretRef"]["name"]
        == objects["Secret"]["metadata"]["name"]
    )
    assert "replicas" not in gateway["spec"]  # the autoscaler's to set
    assert objects["Service"]["spec"]["selector"] == gateway["spec"]["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] == encoder["spec"]["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] != objects["Service"]["spec"]["selector"]
    assert (
        objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
        == objects["Service"]["metadata"]["labels"]
    )
    assert (DEPLOY / "helm/proberoute/alerts.yml").is_symlink(), "edit deploy/prometheus/alerts.yml"
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())


def test_a_named_key_with_no_source_comes_from_the_mounted_secret():
    objects = rendered(*EVERYTHING)
    pod, keys = pod_of(objects["Deployment"]), config_of(objects).keys
    assert {"name": "keys", "mountPath": "/keys", "readOnly": True} in pod["containers"][0]["volumeMounts"]
    assert {"name": "keys", "secret": {"secretName": "client-keys", "defaultMode": 0o440}} in pod["volumes"]
    assert (keys["support-bot"].key_file, keys["ci"].key_file) == (Path("/keys/support-bot"), None)


def test_a_new_key_or_config_rolls_the_pods():
    changes = ["workers=4", "secrets.OPENAI_API_KEY=sk-new", "config.reference=cheap"]
    deployments = [rendered(*EVERYTHING, "--set", change)["Deployment"] for change in changes]
    assert (
        len({each["spec"]["template"]["metadata"]["annotations"]["checksum/config"] for each in deployments})
        == 3
    )


@pytest.mark.parametrize(
    ("value", "words"),
    [("replicaCount=2", "replicaCount"), ("workers=0", "workers"), ("secrets.A=b", "PROBEROUTE_API_KEYS")],
)
def test_the_values_schema_names_a_mistake(value, words):
    result = run("helm", "template", CHART, "--set", value)
    assert result.returncode and words in result.stderr


def test_compose_needs_only_a_client_key_and_opens_no_port_to_the_network():
    assert "PROBEROUTE_API_KEYS" in compose().stderr
    services = json.loads(compose(PROBEROUTE_API_KEYS="key").stdout)["services"]
    assert services.keys() == {"gateway", "prometheus", "grafana"}
    assert parsed(services["gateway"]["command"])["config"] is None
    [kept] = (each["target"] for each in services["gateway"]["volumes"] if each["source"] == "store")
    assert f"{DATA_VARIABLE}={kept}\n" in (ROOT / "Dockerfile").read_text()
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(Path(each["source"]).is_dir() for each in service["volumes"] if each["type"] == "bind")


def test_composes_gpu_profile_serves_the_export_where_the_config_looks():
    variables = {
        "PROBEROUTE_API_KEYS": "key",
        "SERVE_OPTIONS": "--config /etc/proberoute/gpu.yaml --workers 2",
    }
    services = json.loads(compose("--profile", "gpu", **variables).stdout)["services"]
    command = services["encoder"]["command"]
    assert parsed(services["gateway"]["command"])["workers"] == 2
    assert str(parsed(services["export"]["command"])["out"]) == command[0]
    assert SERVE_FLAGS in " ".join(command) and "ports" not in services["encoder"]
    gpu, plain = (load_config(DEPLOY / "config" / name) for name in ("gpu.yaml", "router.yaml"))
    assert gpu.encoder.base_url == f"http://encoder:{command[command.index('--port') + 1]}"
    assert Router.from_config(gpu).names == Router.from_config(plain).names


def test_the_image_is_built_from_all_that_the_wheel_holds_and_the_chart_names_its_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert {path.split("/")[0] for path in project["tool"]["hatch"]["build"]["only-include"]} <= allowed
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["project"]["version"]


def test_words_that_helm_reads_as_true_or_false_keep_their_meaning(tmp_path):
    values = tmp_path / "values.yaml"
    backend = "model: m, base_url: 'http://a/v1', price: {input: 0.00001, output: 1}, context_window: 2000000"
    settings = "accepts: {n: off, images: y}, params: {n: 1}, drop: [n, seed], rename: {n: count, best_of: n}"
    values.write_text(f"config: {{shadow: on, backends: [{{name: 'no', {backend}, {settings}}}]}}")
    config = config_of(rendered("--values", values))
    [found] = config.backends
    assert (config.shadow, found.name, found.accepts) == (True, "no", {"n": False, "images": True})
    assert (found.params, found.drop) == ({"n": 1}, ["seed", "n"])
    assert found.rename == {"n": "count", "best_of": "n"}

    values.write_text(f"config: {{backends: [{{name: no, {backend}}}]}}")
    assert "put it in quotes" in run("helm", "template", CHART, "--values", values).stderr
