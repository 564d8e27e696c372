"""What to provision: CPU time a request over HTTP with the starter probe, and memory, by workers.

OMP_NUM_THREADS=1 python -m benchmarks.sizing [--workers 1 2]
"""

import argparse
import asyncio
import itertools
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.gateway import KEY, Server, proberoute_command, running

SENTENCE = "A train leaves at noon and runs east at sixty miles an hour for a while. "
LOADS = (  # name, path, sentences, whether each prompt is new, requests
    ("decision, 32 tokens", "/route", 1, True, 128),
    ("decision, 134 tokens", "/route", 7, True, 64),
    ("decision, 256 tokens or more", "/route", 60, True, 48),
    ("decision from the cache", "/route", 7, False, 1024),
    ("the same, forwarded and answered", "/chat/completions", 7, False, 1024),
)
_numbers = itertools.count(10_000)


def send(server: Server, path: str, sentences: int, is_new: bool, count: int) -> None:
    turns = iter(range(count))

    async def client(session: aiohttp.ClientSession) -> None:
        for _ in turns:
            prompt = (
                f"{SENTENCE * sentences}How far is it from station {next(_numbers) if is_new else 1} by then?"
            )
            body = {"model": "auto", "messages": [{"role": "user", "content": prompt}]}
            async with session.post(server.url + path, json=body) as reply:
                await reply.read()
                reason = reply.headers.get("x-proberoute-reason")
                if reply.status != 200 or reason not in ("routed", "unfamiliar"):
                    raise RuntimeError(f"no prediction: {reply.status} {reply.headers}")

    async def clients() -> None:
        async with aiohttp.ClientSession(headers={"authorization": f"Bearer {KEY}"}) as session:
            await asyncio.gather(*(client(session) for _ in range(16)))

    uvloop.run(clients())


def measure(server: Server, rounds: int) -> None:
    for name, path, sentences, is_new, count in LOADS:
        send(server, path, sentences, is_new, 16)
        times_ms = []
        for _ in range(rounds):
            before = server.cpu_s()
            send(server, path, sentences, is_new, count)
            times_ms.append((server.cpu_s() - before) / count * 1000)
        median = statistics.median(times_ms)
        spread = f"{min(times_ms):.3g} to {max(times_ms):.3g}"
        print(f"  {name}: {median:.3g} ms ({spread}), {1000 / median:.0f} a second for each core")
    for process in [server.process, *server.process.children()]:
        cpu_s = sum(process.cpu_times()[:2])
        print(f"  process: {process.memory_info().rss / 1e6:.0f} MB, {cpu_s:.1f} s of CPU")


def reload(server: Server) -> None:
    largest = max([server.process, *server.process.children()], key=lambda each: each.memory_info().rss)
    for _ in range(5):
        server.process.send_signal(signal.SIGHUP)
        time.sleep(6)
    peak_mb = int(Path(f"/proc/{largest.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    print(f"  a worker after five reloads: {largest.memory_info().rss / 1e6:.0f} MB, at most {peak_mb:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    mock = [sys.executable, str(Path(__file__).with_name("gateway_backend.py"))]
    with tempfile.TemporaryDirectory() as folder, running(mock) as backend:
        *command, port_option = proberoute_command(Path(folder), backend.url)
        for workers in options.workers:
            print(f"--workers {workers}: CPU time a request, 16 at once", flush=True)
            with running([*command, "--workers", str(workers), port_option]) as server:
                measure(server, options.rounds)
                reload(server)


if __name__ == "__main__":
    main()
