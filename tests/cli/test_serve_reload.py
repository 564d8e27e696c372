"""SIGHUP and --workers, on the real command."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from proberoute.probes.errors import ConfigError
from proberoute.server.process.serving import bound_socket
from tests.cli.gateway_process import COMMAND, environment, serving
from tests.probes.planted import planted_probe
from tests.server import replies
from tests.server.mock_backend import answer, stream
from tests.server.replies import DONE, chunk
from tests.server.rig import (
    CHAT,
    EASY,
    HARD,
    Loop,
    eventually,
    metric_in,
    new_http_client,
    request_body,
    route_of,
    settings_for,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


class Site:
    """A config file and its backends. Each request takes a new connection, and so any worker."""

    def __init__(self, folder, http, backends):
        self.http, self.backends, self.config = http, backends, folder / "router.yaml"
        self.cheap, self.strong = backends
        self.write()

    def write(self, probe=None, **changes):
        self.config.write_text(json.dumps(settings_for(probe, self.backends, changes)))

    @contextmanager
    def serving(self, workers):
        with serving("--config", self.config, "--workers", workers) as (self.process, self.url, _):
            self.log = []
            reader = threading.Thread(target=lambda: self.log.extend(map(json.loads, self.process.stderr)))
            reader.start()
            try:
                yield
            finally:
                self.process.terminate()
                reader.join(20)

    def reload(self):
        def verdicts():
            return [line for line in self.log if line["event"] in ("reloaded", "reload_refused")]

        before = len(verdicts())
        self.process.send_signal(signal.SIGHUP)
        return eventually(lambda: verdicts()[before:])[0]

    def ask(self, prompt=EASY, path=CHAT, **fields):
        return self.http.post(self.url + path, json=request_body(prompt, path, **fields))

    def exposition(self):
        return self.http.get(self.url + "/metrics").text

    def metric(self, name, **labels):
        return metric_in(self.exposition(), name, **labels)

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [each for each in children if "spawn_main" in " ".join(each.cmdline())]


@pytest.fixture
def site(tmp_path):
    loop = Loop()
    backends = [loop.backend("cheap"), loop.backend("strong")]
    with new_http_client() as http:
        yield Site(tmp_path, http, backends)
    for backend in backends:
        loop.run(backend.stop())


def test_one_process_reloads(site, tmp_path):
    with site.serving(1):
        sighup_drops_no_request_and_a_bad_file_changes_nothing(site, tmp_path, 1)


def test_workers_reload_are_replaced_and_drain(site, tmp_path):
    """One gateway for all three, since each process takes seconds to start."""
    with site.serving(2):
        sighup_drops_no_request_and_a_bad_file_changes_nothing(site, tmp_path, 2)
        a_dead_worker_is_replaced_from_the_last_good_config_and_its_counts_stay(site)
        sigterm_lets_a_stream_finish_and_leaves_no_worker(site)


def sighup_drops_no_request_and_a_bad_file_changes_nothing(site, tmp_path, workers):
    probe = planted_probe(tmp_path / "probe")
    damaged = shutil.copytree(probe, tmp_path / "damaged")
    (damaged / "probe.safetensors").write_bytes(b"half")
    finish, statuses = threading.Event(), []

    def keep_asking():
        while not finish.wait(0.02):
            statuses.append(site.ask(model="strong").status_code)

    site.cheap.will(answer(replies.response()), stream(chunk(content="Hi"), finish, chunk("stop"), DONE))
    with ThreadPoolExecutor(1) as pool:
        site.ask(path="/responses", model="cheap")
        body = request_body(model="cheap", stream=True)
        with site.http.stream("POST", site.url + CHAT, json=body) as open_stream:
            traffic = pool.submit(keep_asking)
            try:
                site.write(probe, cheap={"model": "newer"})
                version = site.reload()["probe"]
                for write, words in [
                    (lambda: site.config.write_text("backends: ["), "not valid YAML"),
                    (lambda: site.write(damaged), "damaged"),
                    (lambda: site.write(cheap={"api_key_env": "UNSET_KEY"}), "set UNSET_KEY"),  # in a worker
                ]:
                    write()
                    assert words in site.reload()["error"]
            finally:
                finish.set()
            assert open_stream.read().endswith(DONE)
        traffic.result()
        assert set(statuses) == {200}

        for _ in range(12):
            assert route_of(site.ask()) == ("cheap", "routed")
            assert route_of(site.ask(HARD, "/responses", previous_response_id="resp_1"))[0] == "cheap"
        assert {seen.body["model"] for seen in site.cheap.seen[2:]} == {"newer"}
        eventually(lambda: site.metric("requests_total", status="200") == len(statuses) + 26)
        assert site.metric("cost_usd_total", backend="strong") == pytest.approx(len(statuses) * 1400e-6)
        assert site.metric("probe_info") == site.metric("probe_info", version=version, kind="trained") == 1
        assert (site.metric("last_reload_successful"), site.metric("workers")) == (0, workers)


def a_dead_worker_is_replaced_from_the_last_good_config_and_its_counts_stay(site):
    before = site.metric("requests_total")
    site.config.write_text("backends: [")
    (dead := site.workers()[0]).kill()
    eventually(lambda: any(line.get("pid") == dead.pid for line in site.log))
    eventually(lambda: sum(map(listening, site.workers())) == 2)
    assert route_of(site.ask(HARD, "/responses", previous_response_id="resp_1"))[0] == "cheap"
    eventually(lambda: (site.metric("requests_total"), site.metric("workers")) == (before + 1, 2))
    with pytest.raises(ConfigError, match="choose another --port"):  # a second gateway may not join in
        bound_socket("127.0.0.1", urlsplit(site.url).port)


def sigterm_lets_a_stream_finish_and_leaves_no_worker(site):
    finish, children = threading.Event(), site.workers()
    site.cheap.will(stream(chunk(content="Hi"), finish, chunk("stop"), DONE))
    with site.http.stream("POST", site.url + CHAT, json=request_body(model="cheap", stream=True)) as last:
        site.process.terminate()
        eventually(lambda: not any(map(listening, children)))
        finish.set()
        assert last.read().endswith(DONE)
    assert site.process.wait(20) == 0
    assert not any(child.is_running() for child in children)


def listening(process):
    try:
        return any(each.status == "LISTEN" for each in process.net_connections())
    except psutil.NoSuchProcess:
        return False


def test_closing_the_terminal_still_stops_the_gateway(site):
    terminal, its_end = pty.openpty()
    command = [*COMMAND, "serve", "--port", "0", "--config", site.config]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=its_end) as process:
        try:
            assert b"ready" in process.stdout.readline()
            os.close(terminal)
            process.send_signal(signal.SIGHUP)
            assert process.wait(20) == 0
        finally:
            process.kill()
            os.close(its_end)
