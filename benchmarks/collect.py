"""How many calls `proberoute collect` keeps in flight against a slow local mock, beside a bare aiohttp loop.

python benchmarks/collect.py [--prompts 2000] [--delay-s 1]
"""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
from aiohttp import web

IN_FLIGHT = 200  # the default, with two backends
REPLY = {
    "choices": [{"message": {"content": "Let us think. " * 70 + "It is 4."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 20, "completion_tokens": 250},
}


class Mock:
    def __init__(self, delay_s: float) -> None:
        self.delay_s = delay_s
        self.arrivals: list[float] = []
        self.in_flight = 0

    async def handle(self, request: web.BaseRequest) -> web.Response:
        await request.read()
        self.arrivals.append(time.monotonic())
        self.in_flight += 1
        await asyncio.sleep(self.delay_s)
        self.in_flight -= 1
        return web.json_response(REPLY)

    async def watch(self, name: str, client: Callable[[], Awaitable[None]]) -> float:
        """Print what the mock saw of a client, and return its calls a second."""
        self.arrivals, counts = [], []
        running = asyncio.ensure_future(client())
        while not running.done():
            await asyncio.sleep(0.01)
            counts.append((time.monotonic(), self.in_flight))
        running.result()
        first, last = self.arrivals[0], self.arrivals[-1]
        busy = [count for at, count in counts if first <= at <= last]
        rate = len(self.arrivals) / (last + self.delay_s - first)
        print(f"{name:8} in flight: peak {max(busy)}, mean {statistics.fmean(busy):.0f}; {rate:.0f} calls/s")
        return rate


async def bare_loop(url: str, calls: int) -> None:
    waiting = iter(range(calls))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def work() -> None:
            for call in waiting:
                async with session.post(f"{url}/chat/completions", json={"prompt": call}) as response:
                    await response.json()

        await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))


def collect(url: str, prompts: int) -> None:
    price = {"input": 1, "output": 1}
    backends = [
        {"name": name, "model": name, "base_url": url, "price": price} for name in ("cheap", "strong")
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "router.yaml").write_text(json.dumps({"backends": backends}))
        rows = "".join(f"Sum {number}: what is 2 + 2?,4\n" for number in range(prompts))
        Path(folder, "prompts.csv").write_text(f"prompt,reference\n{rows}")
        command = [sys.executable, "-m", "proberoute", "collect", "prompts.csv"]
        command += ["--config", "router.yaml", "--out", "results.parquet"]
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)


async def main(prompts: int, delay_s: float) -> None:
    mock = Mock(delay_s)
    runner = web.ServerRunner(web.Server(mock.handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    peer = await mock.watch("aiohttp", lambda: bare_loop(url, 2 * prompts))
    ours = await mock.watch("collect", lambda: asyncio.to_thread(collect, url, prompts))
    await runner.cleanup()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_ms = 1000 * (used.ru_utime + used.ru_stime) / (2 * prompts)
    print(f"collect runs at {ours / peer:.0%} of the bare loop")
    print(f"from start-up to the table: {cpu_ms:.2f} CPU ms a call, {used.ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--delay-s", type=float, default=1)
    asyncio.run(main(**vars(parser.parse_args())))
