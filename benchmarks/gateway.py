"""The gateway's own cost, with the backend pinned and client keys, pricing, metrics, logs and all else on.

python -m benchmarks.gateway cpu --litellm PATH/bin/litellm     CPU time a request, beside LiteLLM
python -m benchmarks.gateway translation --litellm ...          the same, for streams from a Chat-only backend
python -m benchmarks.gateway streams                            1,000 streams open at once
python -m benchmarks.gateway memory                             memory over 100,000 requests
"""

import argparse
import asyncio
import os
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop
import yaml

from benchmarks.everything_on import everything_on

KEY = "sk-benchmark-client-key"
ENVIRONMENT = {
    "PROBEROUTE_API_KEYS": KEY,
    "BACKEND_KEY": "sk-benchmark-backend-key",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
LAST_EVENTS = {
    "/chat/completions": b"[DONE]",
    "/messages": b"message_stop",
    "/responses": b"response.completed",
}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


@dataclass(frozen=True)
class Load:
    name: str
    stream: bool = False
    pause_s: float = 0
    tools: bool = False
    at_once: int = 32
    path: str = "/chat/completions"

    def body(self, number: int) -> dict[str, Any]:
        prompt = f"{self.pause_s} Request {time.time_ns()}-{number}. " + "Please explain this step. " * 20
        turns = [{"role": "user", "content": prompt}]
        body = {"model": "cheap", "stream": self.stream} | {
            "/chat/completions": {"messages": turns},
            "/messages": {"messages": turns, "max_tokens": 1000},
            "/responses": {"input": turns, "store": False},
        }[self.path]
        return body | {"tools": TOOLS} if self.tools else body

    def is_whole(self, reply: bytes) -> bool:
        if not self.stream:
            return reply.count(b" word") == 100
        return reply.count(b'" word"') == 100 and LAST_EVENTS[self.path] in reply


SAME_API = (
    (Load("plain"), 768),
    (Load("100 chunks, back to back", stream=True), 128),
    (Load("100 chunks, 20 ms apart", stream=True, pause_s=0.02), 96),
)
TRANSLATED = tuple(
    (replace(load, name=f"`{path}`, {load.name}", path=path), 64)
    for path in ("/messages", "/responses")
    for load, _ in SAME_API[1:]
)


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    url: str

    def cpu_s(self) -> float:
        return sum(
            sum(each.cpu_times()[:2]) for each in [self.process, *self.process.children(recursive=True)]
        )

    def memory_mb(self) -> float:
        return self.process.memory_info().rss / 1e6


@contextmanager
def running(command: list[str]) -> Iterator[Server]:
    """Runs a server, with a free port as its last argument."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen([*command, str(port)], env=os.environ | ENVIRONMENT, stdout=log, stderr=log)
        try:
            while not _listens(port):
                if child.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} stopped:\n{log.read().decode()}")
                time.sleep(0.1)
            yield Server(psutil.Process(child.pid), f"http://127.0.0.1:{port}/v1")
        finally:
            child.terminate()
            child.wait()


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def proberoute_command(folder: Path, backend_url: str, probe: Path | None = None) -> list[str]:
    settings = everything_on(backend_url, probe, api_key_env="BACKEND_KEY")
    (config := folder / "router.yaml").write_text(yaml.safe_dump(settings))
    return [sys.executable, "-m", "proberoute", "serve", "--config", str(config), "--port"]


def litellm_command(folder: Path, backend_url: str, executable: str) -> list[str]:
    params = {"model": "openai/mock", "api_base": backend_url, "api_key": "os.environ/BACKEND_KEY"}
    params["use_chat_completions_api"] = True  # with the setting below: the backend speaks no other API
    prices = {"input_cost_per_token": 0.15e-6, "output_cost_per_token": 0.6e-6}
    settings = {
        "model_list": [{"model_name": "cheap", "litellm_params": params | prices}],
        "litellm_settings": {
            "callbacks": ["prometheus"],
            "use_chat_completions_url_for_anthropic_messages": True,
        },
        "general_settings": {"master_key": KEY},
    }
    (config := folder / "litellm.yaml").write_text(yaml.safe_dump(settings))
    return [executable, "--config", str(config), "--host", "127.0.0.1", "--port"]


def send(server: Server, load: Load, count: int) -> int:
    """Sends requests and checks every answer. Returns the most answers that were open at one time."""
    numbers, open_now, most_open = iter(range(count)), 0, 0

    async def client(session: aiohttp.ClientSession) -> None:
        nonlocal open_now, most_open
        for number in numbers:
            async with session.post(server.url + load.path, json=load.body(number)) as response:
                open_now += 1
                most_open = max(most_open, open_now)
                text = await response.read()
                open_now -= 1
            if response.status != 200 or not load.is_whole(text):
                raise RuntimeError(f"a bad answer, status {response.status}: {text[-300:]!r}")

    async def clients() -> None:
        headers = {"authorization": f"Bearer {KEY}"}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
            await asyncio.gather(*(client(session) for _ in range(load.at_once)))

    uvloop.run(clients())
    return most_open


def cpu_ms(server: Server, load: Load, count: int) -> float:
    before = server.cpu_s()
    send(server, load, count)
    time.sleep(1)  # both gateways finish some logging after the reply
    return (server.cpu_s() - before) / count * 1000


def compare_cpu(ours: Server, litellm: Server, loads: Sequence[tuple[Load, int]], rounds: int) -> None:
    print("CPU ms a request, 32 at once: median (range) of rounds that alternate between the two\n")
    print("| load | proberoute | LiteLLM | ratio |\n|---|---|---|---|")
    for load, count in loads:
        for server in (ours, litellm):
            send(server, load, 64)
        pairs = [(cpu_ms(ours, load, count), cpu_ms(litellm, load, count)) for _ in range(rounds)]
        columns = [*zip(*pairs, strict=True), [theirs / mine for mine, theirs in pairs]]
        cells = [f"{statistics.median(each):.3g} ({min(each):.3g} to {max(each):.3g})" for each in columns]
        print(f"| {load.name} | {' | '.join(cells)} |", flush=True)


def hold_streams(ours: Server) -> None:
    most_open = send(ours, Load("slow", stream=True, pause_s=0.2, at_once=1000), 1000)
    print(f"1,000 streams ended whole; {most_open:,} were open at once; memory {ours.memory_mb():.0f} MB")


def watch_memory(ours: Server, requests: int) -> None:
    """Every prompt is new, and half of the answers call a tool, so the gateway's tables fill."""
    mix = [(Load("plain"), 4000), (Load("tools", tools=True), 5000), (Load("stream", stream=True), 1000)]
    print(f"| requests | MB |\n|---|---|\n| 0 | {ours.memory_mb():.1f} |")
    for done in range(10_000, requests + 1, 10_000):
        for load, count in mix:
            send(ours, load, count)
        print(f"| {done:,} | {ours.memory_mb():.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["cpu", "translation", "streams", "memory"])
    parser.add_argument("--litellm", default="litellm", help="its executable, in an environment of its own")
    parser.add_argument("--probe", type=Path, help="from `train --answers`, to switch on `verify` too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=100_000)
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(
            running([sys.executable, str(Path(__file__).with_name("gateway_backend.py"))])
        )
        started = time.monotonic()
        ours = stack.enter_context(running(proberoute_command(folder, backend.url, options.probe)))
        print(f"proberoute was ready in {time.monotonic() - started:.1f} s, with {ours.memory_mb():.0f} MB\n")
        if options.measure in ("cpu", "translation"):
            litellm = stack.enter_context(running(litellm_command(folder, backend.url, options.litellm)))
            compare_cpu(ours, litellm, SAME_API if options.measure == "cpu" else TRANSLATED, options.rounds)
        elif options.measure == "streams":
            hold_streams(ours)
        else:
            watch_memory(ours, options.requests)
        time.sleep(1)
        with closing(sqlite3.connect(folder / "store.db")) as store:
            print(
                f"\nThe store holds {store.execute('SELECT count(*) FROM requests').fetchone()[0]:,} records."
            )


if __name__ == "__main__":
    main()
