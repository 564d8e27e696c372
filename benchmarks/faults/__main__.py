"""Break a gateway under load, on Linux, and check its books against what the backends saw.

OMP_NUM_THREADS=1 python -m benchmarks.faults break PROBE RESULTS [--only WORD]
OMP_NUM_THREADS=1 python -m benchmarks.faults soak PROBE RESULTS [--minutes 20] [--cpu-share 1]

RESULTS is a Parquet table with responses, and PROBE what `proberoute train RESULTS` made of it.
With TMPDIR on a file system of at most 512 MB, that is filled. Otherwise a limit on file size stands in.
"""

import argparse
import asyncio
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.faults import breakages
from benchmarks.faults.audit import HEADER, Books, audit, features_used
from benchmarks.faults.breakages import Breakage
from benchmarks.faults.site import Site
from benchmarks.faults.stand_ins import read_answers
from benchmarks.faults.traffic import Traffic
from tests.store.postgres import running_cluster

_PER_S = 5
_MAY_FAIL = ("the cheap backend is killed", "the reference is killed")


@asynccontextmanager
async def opened(options: argparse.Namespace, postgres_url: str = "") -> AsyncIterator[tuple[Site, Traffic]]:
    """With PostgreSQL come two workers and a remote encoder; with SQLite, one process does it all."""
    prompts = sorted({prompt for _, prompt in read_answers(options.results)})
    with tempfile.TemporaryDirectory() as folder:
        url = postgres_url or f"sqlite:///{folder}/store.db"
        site = Site(options.probe, options.results, Path(folder), url, workers=2 if postgres_url else 1)
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with session, site.running(has_remote_encoder=bool(postgres_url)):
            yield site, Traffic(site, session, prompts)


async def break_each(site: Site, traffic: Traffic, faults: dict[str, Breakage], only: str) -> bool:
    if not (chosen := {name: breakage for name, breakage in faults.items() if only in name}):
        return True
    print(f"\n| {site.store_url.partition(':')[0]} {HEADER}\n{'|---' * HEADER.count('|')}|")
    all_well, books = True, await Books.of(site, traffic)
    for name, breakage in ({"a probe is learned": lambda: breakages.learn(site)} | chosen).items():
        killed_at = None
        async with traffic.flowing(_PER_S):
            await asyncio.sleep(3)
            try:
                killed_at = await breakage()
            except TimeoutError as error:
                all_well, name = False, f"{name}: {error}"
            await asyncio.sleep(3)
        before, books = books, await Books.of(site, traffic)
        row, is_well = audit(site, traffic, before, books, killed_at, name in _MAY_FAIL)
        print(f"| {name} {row}", flush=True)
        all_well &= is_well
    return summarise(site, books) and all_well


def summarise(site: Site, books: Books) -> bool:
    outcomes = Counter(f"{row.route} {row.reason} {row.backend}" for row in books.records.values())
    print(f"\nOutcomes: {dict(sorted(outcomes.items()))}\nLog: {dict(site.events)}")
    print(f"Failures: {dict(site.failures)}")
    print(f"The machine's load over the last five minutes: {os.getloadavg()[1]:.1f}")
    return features_used(site, books)


async def break_all(options: argparse.Namespace) -> bool:
    with running_cluster() as postgres:
        async with opened(options, postgres.new_database()) as (site, traffic):
            faults = breakages.of_peers(site, postgres) | breakages.of_any_site(site)
            all_well = await break_each(site, traffic, faults, options.only)
    async with opened(options) as (site, traffic):
        faults = breakages.of_any_site(site) | {"slow clients": lambda: breakages.slow_clients(site)}
        return await break_each(site, traffic, faults, options.only) and all_well


async def soak(options: argparse.Namespace) -> bool:
    async with opened(options) as (site, traffic):
        process = site.gateway.process
        for _ in range(2):  # the first round warms it up
            cpu_s = sum(process.cpu_times()[:2])
            for _ in range(10):
                await asyncio.gather(*(traffic.route() for _ in range(8)))
            capacity = 80 / (sum(process.cpu_times()[:2]) - cpu_s)
        print(f"The encoder takes {capacity:.1f} prompts a second of CPU time. Twice that arrive.\n")
        print("| minute | MB | descriptors | threads | in flight | % overload | median s | slowest s |")
        print("|---" * 8 + "|")
        books, started = await Books.of(site, traffic), time.monotonic()
        starving = asyncio.create_task(breakages.starve(site, options.cpu_share))
        async with traffic.flowing(2 * capacity):
            for minute in range(1, options.minutes + 1):
                await asyncio.sleep(started + 60 * minute - time.monotonic())
                ended = [each for each in traffic.sent if each.ended_at > time.monotonic() - 60]
                seconds = [each.seconds for each in ended if each.result != "refused"]
                cells = (
                    *(minute, process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()),
                    (await traffic.metrics())["requests_in_flight"],
                    100 * statistics.mean(each.reason == "overload" for each in ended),
                    *(statistics.median(seconds), max(seconds)),
                )
                print(f"| {' | '.join(f'{cell:.4g}' for cell in cells)} |", flush=True)
        starving.cancel()
        last = await Books.of(site, traffic)
        row, is_well = audit(site, traffic, books, last, None, may_fail=False, may_refuse=True)
        print(f"\n{HEADER}\n{'|---' * (HEADER.count('|') - 1)}|\n{row}")
        is_well &= summarise(site, last)
        print(f"The gateway had {sum(process.cpu_times()[:2]) / (time.monotonic() - started):.0%} of a core.")
        process.send_signal(signal.SIGTERM)
        await asyncio.wait_for(site.gateway.ended(), 30)
        return is_well


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=["break", "soak"])
    parser.add_argument("probe", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="", help="the faults whose names hold this")
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument(
        "--cpu-share", type=float, default=1, help="of the time that a soaked gateway may run"
    )
    options = parser.parse_args()
    sys.exit(0 if uvloop.run({"break": break_all, "soak": soak}[options.run](options)) else 1)


if __name__ == "__main__":
    main()
