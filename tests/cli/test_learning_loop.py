"""Shadow, capture, label, train, promote and roll back, with a real gateway and the real commands."""

import json
import signal

from typer.testing import CliRunner

from proberoute.cli.app import app
from proberoute.probes.folder import load_probe
from tests.cli.gateway_process import serving
from tests.probes.planted import EASY, HARD, TRAINING_EASY, TRAINING_HARD, planted_probe
from tests.server.rig import Loop, eventually, new_http_client, request_body, route_of, settings_for

# The serving probe believes the opposite: that the cheap model can only add.
GRADER = "def grade(answer, row):\n    return answer == 'strong' or 'Prove' in row['prompt']\n"
TRAFFIC = [*TRAINING_EASY[:60], *list(dict.fromkeys(TRAINING_HARD))[:60]]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_probe_learned_from_shadow_traffic_is_promoted_and_rolled_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop, config = Loop(), tmp_path / "router.yaml"
    backends = [loop.backend("cheap"), loop.backend("strong")]
    old, new, on = planted_probe(tmp_path / "old"), tmp_path / "new", ("--config", config)
    (tmp_path / "grader.py").write_text(GRADER)

    def configure(probe, **more):
        settings = settings_for(
            probe, backends, policy={"max_quality_loss": 0.1}, store="sqlite:///router.db"
        )
        config.write_text(json.dumps(settings | more))

    configure(old, shadow=True, capture={"sample_rate": 1})
    with serving(*on) as (process, url, _), new_http_client() as http:

        def ask(prompt):
            return http.post(f"{url}/chat/completions", json=request_body(prompt))

        def serve(probe):
            configure(probe)
            process.send_signal(signal.SIGHUP)
            shown = f'version="{load_probe(probe).version}"}} 1'
            eventually(lambda: shown in http.get(url.replace("/v1", "/metrics")).text)
            return [route_of(ask(prompt))[0] for prompt in (EASY[0], HARD[0])]

        replies = [ask(prompt) for prompt in TRAFFIC]
        for reply in replies[::2]:
            http.post(f"{url}/feedback", json={"id": reply.headers["x-proberoute-request-id"], "score": 1})
        assert not backends[0].seen

        def shadow():
            found = json.loads(command("report", *on, "--json"))["shadow"]
            return found and found["total"]["requests"] == len(TRAFFIC) and found

        assert eventually(shadow)["by_backend"]["cheap"]["requests"] == 60
        command("export", "prompts", *on, "--out", "prompts.xlsx", "--limit", 110)
        command("collect", "prompts.xlsx", *on, "--out", "labelled.csv", "--grader", "grader.py")
        assert (len(backends[0].seen), len(backends[1].seen)) == (110, len(TRAFFIC))  # none is asked twice
        said = command("export", "results", *on, "--labelled", "labelled.csv", "--out", "results.parquet")
        assert "to 110 labelled prompts" in said and "Added 0 " not in said
        command("train", "results.parquet", "--out", new, "--depth", 2)
        options = "--probe", new, "--against", old, "--max-quality-loss", 0.1, "--json"
        found = json.loads(command("evaluate", "results.parquet", *options))["comparison"]
        assert (found["verdict"]["advice"], found["prompts"]) == ("promote", 110)

        assert serve(new) == ["strong", "cheap"]
        assert serve(old) == ["cheap", "strong"]
    for backend in backends:
        loop.run(backend.stop())
