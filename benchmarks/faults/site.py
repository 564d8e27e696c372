"""A gateway with everything on, and the processes around it.

The route `auto` has plans and spot checks, and the route `learner` learns. The backends speak only Chat
Completions, so the other two APIs are translated.
"""

import asyncio
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from proberoute.probes.folder import load_probe

KEY, LEARNER_KEY = "sk-benchmark-client-key", "sk-benchmark-learner-key"
PRICES = {"cheap": 0.5, "strong": 10.0}  # dollars a million tokens, in and out alike
_SHOWN_EVENTS = "internal_error", "reload_refused", "worker_cannot_start", "fitted", "fit_failed"
_GATEWAY_LIMITS = {resource.RLIMIT_DATA: 3 * 2**30, resource.RLIMIT_CPU: 3600}  # for each process


class Program:
    """A server that keeps its port when it is started again."""

    def __init__(self, *arguments: object, on_line: Callable[[dict[str, Any]], None] = lambda _: None):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            self.port = taken.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._command, self._on_line = [sys.executable, "-m", *map(str, arguments), str(self.port)], on_line

    async def start(self) -> None:
        variables = os.environ | {"PROBEROUTE_API_KEYS": KEY, "LEARNER_KEY": LEARNER_KEY}
        self._child = await asyncio.create_subprocess_exec(
            *self._command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self.process, self._reading = psutil.Process(self._child.pid), asyncio.create_task(self._read())
        if "serve" in self._command:
            for limit, most in _GATEWAY_LIMITS.items():
                self.process.rlimit(limit, (most, most))
        while not self._listens():
            if self._reading.done():
                sys.exit(f"{self._command} stopped:\n{self._reading.result()}")
            await asyncio.sleep(0.1)

    @property
    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    async def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            send_to(self.family, signal.SIGKILL)
        await self._reading

    async def ended(self) -> None:
        await self._child.wait()

    def _listens(self) -> bool:
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    async def _read(self) -> str:
        assert self._child.stdout
        other = ""
        async for line in self._child.stdout:
            if line.startswith(b"{") and line.endswith(b"}\n"):
                self._on_line(json.loads(line))
            else:
                other = other[-2000:] + line.decode()
        return other


def send_to(processes: Iterable[psutil.Process], how: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)


class Site:
    def __init__(self, probe: Path, results: Path, folder: Path, store_url: str, workers: int) -> None:
        self.folder, self.store_url, self._probe = folder, store_url, probe
        heads = sorted(load_probe(probe).card.heads, key=lambda head: head.accuracy)
        self.models = {"cheap": heads[0].name, "strong": heads[-1].name}
        self.calls: dict[str, dict[str, Any]] = {}  # as the backends saw them; a finished one has its usage
        self.events: Counter[str] = Counter()  # in the gateway's log
        self.failures: Counter[str] = Counter()  # by the status, and the result of each attempt
        stand_in = "benchmarks.faults.stand_ins"
        self.cheap, self.strong = (Program(stand_in, "backend", results, on_line=self._bill) for _ in PRICES)
        self.encoder = Program(stand_in, "encoder", probe)
        options = "--config", folder / "router.yaml", "--workers", workers, "--port"
        self.gateway = Program("proberoute", "serve", *options, on_line=self._log)

    @asynccontextmanager
    async def running(self, has_remote_encoder: bool) -> AsyncIterator[None]:
        backends = [
            {"name": name, "base_url": f"{program.url}/v1", "model": self.models[name], "apis": ["chat"]}
            | {"head": self.models[name], "price": dict.fromkeys(("input", "output"), PRICES[name])}
            for name, program in (("cheap", self.cheap), ("strong", self.strong))
        ]
        learner = {
            **dict.fromkeys(("probe", "verify", "spot_checks")),
            "learn": {"daily_cap_usd": 1000, "rate": 1},
            "policy": {"max_quality_loss": 0.25},  # loose enough to be proven by the first fits
        }
        settings = {
            "probe": str(self._probe.absolute()),
            "encoder": {"base_url": self.encoder.url} if has_remote_encoder else None,
            "backends": backends,
            "policy": {"max_quality_loss": 0.08},  # loose enough for many drafts
            "verify": True,
            "store": self.store_url,
            "capture": {"sample_rate": 0.5},
            "caps": {"total": {"month_usd": 10_000}, "each_key": {"day_usd": 1000}},
            "spot_checks": {"daily_cap_usd": 1000, "rate": 0.2},
            "routes": {"learner": learner},
            "keys": {"learner": {"key_env": "LEARNER_KEY", "route": "learner"}},
        }
        (self.folder / "router.yaml").write_text(json.dumps(settings))
        async with AsyncExitStack() as stack:
            for program in (self.cheap, self.strong, *[self.encoder] * has_remote_encoder, self.gateway):
                await program.start()
                stack.push_async_callback(program.kill)
            yield

    def _bill(self, call: dict[str, Any]) -> None:
        name = "cheap" if call["model"] == self.models["cheap"] else "strong"
        if "prompt_tokens" in call:
            call["usd"] = (call["prompt_tokens"] + call["completion_tokens"]) * PRICES[name] / 1e6
        self.calls[call["id"]] = call | {"backend": name}

    def _log(self, line: dict[str, Any]) -> None:
        self.events[line["event"]] += 1
        if line["event"] == "request" and line["status"] != 200:
            self.failures[
                " ".join([str(line["status"]), *(each["result"] for each in line["attempts"])])
            ] += 1
        if line["event"] in _SHOWN_EVENTS:
            print(line, file=sys.stderr)
