"""A gateway with the real encoder, between mock backends and real SDKs, over real sockets."""

import asyncio
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
from contextlib import closing
from functools import cache, cached_property
from pathlib import Path

import anthropic
import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from proberoute.router.config import parse_config
from proberoute.router.store_config import StoreConfig
from proberoute.server.process.serving import uvicorn_config
from proberoute.server.service import Service
from proberoute.server.setup import Setup
from proberoute.store.database import Database
from tests.probes import planted
from tests.server.mock_backend import MockBackend

EASY, HARD = planted.EASY[0], planted.HARD[0]
CHAT = "/chat/completions"
PRICES = {"cheap": {"input": 1, "output": 2}, "strong": {"input": 10, "output": 20, "cached_input": 1}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def request_body(prompt=EASY, path=CHAT, **fields):
    turns = [user(prompt)] if isinstance(prompt, str) else prompt
    # The mocks are two accounts, so a response that is stored would never go cheap.
    asked = {"input": turns, "store": False} if path == "/responses" else {"messages": turns}
    return {"model": "auto", **asked, **fields}


def route_of(response):
    return response.headers["x-proberoute-backend"], response.headers["x-proberoute-reason"]


def eventually(condition):
    deadline = time.monotonic() + 60  # long enough for a worker to start on a busy machine
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def metric_in(exposition, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == f"proberoute_{name}" and labels.items() <= sample.labels.items()
    )


def closed_port_url():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"http://127.0.0.1:{taken.getsockname()[1]}/v1"


@cache
def _empty_store():
    file = Path(tempfile.mkdtemp(dir=os.environ["PROBEROUTE_DATA"]), "empty.db")
    with closing(Database(StoreConfig(url=f"sqlite:///{file}"))) as database, database.transaction():
        return file


def new_store_file():
    """Copying the tables is quicker than migrating to them."""
    return shutil.copy(_empty_store(), _empty_store().with_name(f"{uuid.uuid4()}.db"))


class Loop:
    """An event loop in a thread, for servers that a blocking test talks to."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def backend(self, name):
        backend = MockBackend(name)
        self.run(backend.start())
        return backend


def settings_for(probe, backends, changes=None, **settings):
    entries = [
        {
            "name": backend.name,
            "base_url": backend.url,
            "model": f"{backend.name}-model",
            "price": PRICES.get(backend.name),
            "apis": ["chat", "responses", "messages"],
        }
        | (changes or {}).get(backend.name, {})
        for backend in backends
    ]
    return {"probe": probe and str(probe), "backends": entries, "policy": {"threshold": 0.5}, **settings}


class Rig:
    def __init__(
        self,
        loop,
        http,
        probe,
        predict,
        cheap=None,
        strong=None,
        spare=None,
        keys=(),
        beside=None,
        **settings,
    ):
        """`beside` is another rig, whose backends and store this one shares: a replica."""
        self._loop, self.http = loop, http
        pair = [beside.cheap, beside.strong] if beside else [loop.backend("cheap"), loop.backend("strong")]
        self.cheap, self.strong = self._backends = pair
        self._owns_backends = beside is None
        self._store = beside._store if beside else settings.get("store") or f"sqlite:///{new_store_file()}"
        if spare:
            self.spare = loop.backend("spare")
            self._backends.append(self.spare)
        self._probe, self._predict = probe, predict
        self._service = Service(list(keys))
        self.reload(cheap, strong, spare, **settings)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.root = f"http://127.0.0.1:{self.port}"
        self._server = uvicorn.Server(uvicorn_config(self._service))
        loop.run(self._start())

    def reload(self, cheap=None, strong=None, spare=None, named_keys=None, **settings):
        changes = {"cheap": cheap or {}, "strong": strong or {}, "spare": spare}
        settings.setdefault("store", self._store)
        settings = settings_for(self._probe, self._backends, changes, keys=named_keys, **settings)
        in_use = getattr(self._service, "gateway", None)
        setup = Setup.of(parse_config(settings, "test"), in_use and in_use.gate.needs_keys)
        self.router = setup.router
        self._service.switch(self._service.prepare(setup, self._predict))

    @property
    def store(self):
        return self._service.store

    def record(self, response, **options):
        found = self.get(f"/v1/requests/{response.headers['x-proberoute-request-id']}", **options)
        assert found.status_code == 200
        return found.json()

    def rows(self, table):
        """What the store holds, once all that was waiting has been written."""
        eventually(lambda: not self._service.gateway.gate.in_flight)
        self.store.writer.hurry()
        eventually(lambda: not self.store.writer.waiting_rows)
        with self.store.database.transaction() as connection:
            return connection.execute(table.select()).mappings().all()

    def ask(self, prompt=EASY, path=CHAT, headers=None, **fields):
        return self.http.post(
            f"{self.root}/v1{path}", json=request_body(prompt, path, **fields), headers=headers
        )

    def open_stream(self, prompt=EASY, path=CHAT, **fields):
        body = request_body(prompt, path, stream=True, **fields)
        return self.http.stream("POST", f"{self.root}/v1{path}", json=body)

    def post(self, path, **options):
        return self.http.post(f"{self.root}/v1{path}", **options)

    def get(self, path, **options):
        return self.http.get(self.root + path, **options)

    def metric(self, name, **labels):
        return metric_in(self.get("/metrics").text, name, **labels)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.root}/v1", api_key="client-key", max_retries=0)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.root, api_key="client-key", max_retries=0)

    def close(self):
        if self._server.servers[0].is_serving():
            self._loop.run(self._stop())

    async def _start(self):
        self._server.config.load()
        self._server.lifespan = self._server.config.lifespan_class(self._server.config)
        await self._server.startup([self._listener])

    async def _stop(self):
        # uvicorn's own shutdown waits a fifth of a second, which hundreds of tests would feel.
        self._server.servers[0].close()
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*self._server.server_state.tasks)
        await self._service.aclose()
        for backend in self._backends if self._owns_backends else ():
            await backend.stop()


def new_http_client():
    return httpx.Client(timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
