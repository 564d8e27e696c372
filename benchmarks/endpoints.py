"""The gateway's CPU time for each endpoint, over HTTP, as inputs grow tenfold and tenfold again.

OMP_NUM_THREADS=1 python -m benchmarks.endpoints [--only WORD]

Capture, caps and spot checks are on. Each prompt's prediction is cached, so the encoder is left out.
"""

import argparse
import base64
import itertools
import json
import os
import sqlite3
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import orjson

from benchmarks import store_size
from benchmarks.everything_on import everything_on
from benchmarks.gateway import KEY, Server, running
from proberoute.router.keys import digest_of
from proberoute.router.store_config import StoreConfig
from proberoute.store.database import Database
from proberoute.store.records import add_records, client_id
from proberoute.store.schema import requests
from proberoute.store.spend import utc_day

Json = dict[str, Any]

SIZES = (1, 10, 100)
CHAT = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
_PARAGRAPH = "A train leaves at noon and runs east at sixty miles an hour for a while. " * 7
_LEAST_CPU_S = 0.4  # the kernel counts in hundredths


def conversation(turns: int, key: str = "messages") -> Json:
    roles = itertools.cycle(("user", "assistant"))
    return {key: [*({"role": next(roles), "content": f"{n} {_PARAGRAPH}"} for n in range(turns)), QUESTION]}


def tool_loop(calls: int) -> Json:
    function, turns = {"name": "look_up", "arguments": "{}"}, [QUESTION]
    for name in (f"call_{number}" for number in range(calls)):
        turns.append({"role": "assistant", "tool_calls": [{"id": name, "function": function}]})
        turns.append({"role": "tool", "tool_call_id": name, "content": _PARAGRAPH})
    return {"messages": turns}


def images(megabytes: float) -> Json:
    url = "data:image/png;base64," + base64.b64encode(os.urandom(int(megabytes * 75_000))).decode()
    parts = [
        {"type": "text", "text": "What is this?"},
        *[{"type": "image_url", "image_url": {"url": url}}] * 10,
    ]
    return {"messages": [{"role": "user", "content": parts}]}


def document(kilobytes: int) -> Json:
    return {"messages": [{"role": "user", "content": _PARAGRAPH * 2 * kilobytes + QUESTION["content"]}]}


BODIES: dict[str, tuple[str, Callable[[int], Json]]] = {
    "chat, 20 / 200 / 2,000 turns": (CHAT, lambda size: conversation(20 * size)),
    "messages, the same": ("/v1/messages", lambda size: conversation(20 * size)),
    "responses, the same": ("/v1/responses", lambda size: conversation(20 * size, "input")),
    "route, the same": ("/v1/route", lambda size: conversation(20 * size)),
    "chat, 10 / 100 / 1,000 tool calls": (CHAT, lambda size: tool_loop(10 * size)),
    "chat, a prompt of 10 kB / 100 kB / 1 MB": (CHAT, lambda size: document(10 * size)),
    "chat, images of 0.2 / 2 / 20 MB": (CHAT, lambda size: images(0.2 * size)),
}


def fill(file: Path, rows: int) -> None:
    """Copies of a thousand records, and 28 days' spend of a key for each 10,000, by 20 workers."""
    client = client_id(digest_of(KEY))
    records = [store_size.record() | {"id": f"{n:03}", "client": client} for n in range(1000)]
    with closing(Database(StoreConfig(url=f"sqlite:///{file}"))) as database, database.transaction() as db:
        add_records(db, list(map(orjson.dumps, records)))
    own = {"id": "printf('req_%029d', ?) || id", "completion_id": "'chatcmpl-' || hex(randomblob(14))"}
    columns = ", ".join(own.get(column.name, f'"{column.name}"') for column in requests.c)
    days = [f"{utc_day()[:8]}{day:02}" for day in range(1, 29)]
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("PRAGMA cache_size = -200000")
        copying = f"INSERT INTO requests SELECT {columns} FROM requests WHERE id < 'a'"
        db.executemany(copying, zip(range(rows // 1000 - 1)))
        spenders = itertools.product(days, range(rows // 10_000), range(20))
        db.executemany("INSERT INTO spend VALUES (?, ?, ?, 0.01, 0)", spenders)


def cpu_ms(server: Server, ask: Callable[[], httpx.Response]) -> float:
    """Includes the writing and the spot checks that follow a reply."""
    ask()
    before, count = server.cpu_s(), 0
    while server.cpu_s() - before < _LEAST_CPU_S:
        for _ in range(count // 4 + 1):
            ask().raise_for_status()
            count += 1
    time.sleep(0.6)
    return (server.cpu_s() - before) / count * 1000


def held_up_ms(http: httpx.Client, ask: Callable[[], httpx.Response]) -> float:
    """By the clock: the slowest /healthz beside a request, the least of ten tries."""

    def waits() -> Iterator[float]:
        asking = thread.submit(ask)
        while not asking.done():
            yield http.get("/healthz").elapsed.total_seconds() * 1000

    with ThreadPoolExecutor(1) as thread:
        return min(max(waits(), default=0) for _ in range(10))


def measure(server: Server, size: int, only: str) -> Iterator[tuple[str, float]]:
    """The gateway has 2 * `size` backends, and 10,000 * `size` records."""
    yield "start-up, with both of the following", server.cpu_s() * 1000
    before = server.cpu_s()
    time.sleep(10)
    yield "an idle second", (server.cpu_s() - before) * 100
    headers = {"x-api-key": KEY, "content-type": "application/json"}
    with httpx.Client(base_url=server.url.removesuffix("/v1"), headers=headers, timeout=60) as http:

        def posting(path: str, body: Json) -> Callable[[], httpx.Response]:
            return partial(http.post, path, content=orjson.dumps({"model": "auto"} | body))

        ids = (f"req_{n * 7919 % (10 * size - 1):029}{n % 1000:03}" for n in itertools.count())
        asks = {
            "chat, 2 / 20 / 200 backends": posting(CHAT, conversation(0)),
            "metrics, the same": partial(http.get, "/metrics"),
            "models, the same": partial(http.get, "/v1/models"),
            "healthz, the same": partial(http.get, "/healthz"),
            "feedback, 10,000 / 100,000 / 1,000,000 records": lambda: http.post(
                "/v1/feedback", json={"id": next(ids), "score": 1}
            ),
            "requests, the same": lambda: http.get(f"/v1/requests/{next(ids)}"),
        }
        yield from ((name, cpu_ms(server, ask)) for name, ask in asks.items() if only in name)
        for (name, (path, body)), each in itertools.product(BODIES.items(), SIZES if size == 1 else ()):
            if only in name:
                yield name, cpu_ms(server, ask := posting(path, body(each)))
                if "images" in name:
                    yield "how long those hold up other requests, by the clock", held_up_ms(http, ask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="the rows whose names hold this")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="of the config and the store")
    options, table = parser.parse_args(), defaultdict(list)
    with running([sys.executable, "-m", "benchmarks.gateway_backend"]) as backend:
        for size in options.sizes:
            settings = everything_on(backend.url, None, apis=["chat", "messages", "responses"])
            settings["backends"] += [
                each | {"name": f"{each['name']}-{n}", "head": each["name"]}
                for n, each in itertools.product(range(size - 1), settings["backends"])
            ]
            with tempfile.TemporaryDirectory() as folder:
                fill(Path(folder, "store.db"), 10_000 * size)
                (config := Path(folder, "router.yaml")).write_text(json.dumps(settings))
                command = [sys.executable, "-m", "proberoute", "serve", "--config", str(config), "--port"]
                with running(command) as server:
                    for name, milliseconds in measure(server, size, options.only):
                        table[name].append(f"{milliseconds:,.{2 if milliseconds < 10 else 0}f}")
    print("| CPU ms | small | usual | ten times |\n|---|---|---|---|")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
