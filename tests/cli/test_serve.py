import json
import socket
import subprocess
import threading
from pathlib import Path

import httpx
import psutil
import pytest

from tests.cli.gateway_process import run, serving
from tests.server.mock_backend import HANG, failure, stream
from tests.server.replies import DONE, chunk
from tests.server.rig import CHAT, Loop, eventually, request_body, settings_for


@pytest.fixture
def backends():
    loop = Loop()
    mocks = [loop.backend("cheap"), loop.backend("strong")]
    yield mocks
    for mock in mocks:
        loop.run(mock.stop())


def config_file(folder, backends, probe=None, **settings):
    path = folder / "router.yaml"
    path.write_text(json.dumps(settings_for(probe, backends, **settings)))
    return path


def pasted(banner, **variables):
    command = banner[banner.index("curl") :].replace("curl", "curl --silent --noproxy '*'")
    return subprocess.run(["sh", "-c", command], env=variables or None, capture_output=True, text=True).stdout


def refuses_connections(url):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


def test_two_model_names_are_enough_and_the_banners_request_works(backends):
    host = backends[0]
    options = ["--cheap", "gpt-4o-mini", "--strong", "gpt-5", "--base-url", host.url]
    with serving(*options, OPENAI_API_KEY="sk-backend", PROBEROUTE_API_KEYS="one,two") as (
        process,
        url,
        banner,
    ):
        assert "x-proberoute-saving-usd" in pasted(banner, PROBEROUTE_API_KEYS="one,two")
        assert host.seen[0].headers["authorization"] == "Bearer sk-backend"
        assert "one" not in banner.split("curl")[1]
        with httpx.Client(headers={"api-key": "two"}, trust_env=False) as client:
            for _ in range(400):  # more log than a pipe holds
                assert client.post(url + CHAT, json=request_body(model="other")).status_code == 200
        assert host.seen[-1].body["model"] == "other"
        assert "libtorch" not in str([each.path for each in psutil.Process(process.pid).memory_maps()])


def test_a_host_that_serves_only_chat_is_asked_in_chat(backends):
    host = backends[0]
    host.will(failure(405), failure(404), failure(404))
    with serving("--cheap", "gpt-4o-mini", "--strong", "gpt-5", "--base-url", host.url) as (_, url, _):
        body = {"model": "auto", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
        assert httpx.post(f"{url}/messages", json=body, trust_env=False).json()["type"] == "message"
    assert [(each.method, each.path) for each in host.seen[3:]] == [("POST", CHAT)]


def test_sigterm_lets_streams_finish_and_ends_those_that_outlast_the_drain(tmp_path, backends):
    finish = threading.Event()
    backends[0].will(
        stream(chunk(content="Hi"), finish, chunk("stop"), DONE), stream(chunk(content="Hi"), HANG)
    )
    body = request_body(model="cheap", stream=True)
    with (
        serving("--config", config_file(tmp_path, backends, faults={"drain_s": 2})) as (process, url, _),
        httpx.stream("POST", url + CHAT, json=body, trust_env=False) as short,
        httpx.stream("POST", url + CHAT, json=body, trust_env=False) as endless,
    ):
        process.terminate()
        eventually(lambda: refuses_connections(url))
        finish.set()
        assert short.read().endswith(DONE)
        assert b"shutting_down" in endless.read()
        assert process.wait(20) == 0
        events = [json.loads(line)["event"] for line in process.stderr]
        assert events.count("request") == 2


def test_each_bad_start_is_one_message(tmp_path, backends):
    (tmp_path / "bad.yaml").write_text("backends: [")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            (["--port", taken.getsockname()[1]], "choose another --port"),
            (["--host", "0.0.0.0"], "set PROBEROUTE_API_KEYS"),
            (["--cheap", "gpt-4o-mini"], "both --cheap and --strong"),
            (["--config", Path("none.yaml")], "cannot read none.yaml"),
            (["--config", tmp_path / "bad.yaml"], "not valid YAML"),
            (["--config", config_file(tmp_path, backends, probe="nowhere")], "nowhere"),
        ]:
            result = run("serve", "--port", 0, *options)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
            assert words in result.stderr
