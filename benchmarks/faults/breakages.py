"""What is done to the site while requests flow. One that kills a gateway's process returns when it did."""

import asyncio
import resource
import shutil
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from benchmarks.faults.site import Program, Site, send_to
from benchmarks.faults.traffic import HUNG_AFTER_S, SLOW_HABITS, seconds_until_dropped
from tests.store.postgres import Cluster

Breakage = Callable[[], Awaitable[float | None]]

OUTAGE_S = 5
FREEZE_S = 25  # longer than any of the gateway's time-outs, but for a backend's
LEARNING_S = 600
_SCRATCH_BYTES = 2**29  # only a file system as small as this is filled


def of_any_site(site: Site) -> dict[str, Breakage]:
    return {
        "the disk is full": partial(_fill_disk, site),
        "three reloads": partial(_reload, site, 3),
        "the gateway is killed": partial(_kill_gateway, site),
    }


def of_peers(site: Site, postgres: Cluster) -> dict[str, Breakage]:
    return {
        "the cheap backend is killed": partial(_kill, site.cheap),
        "the reference is killed": partial(_kill, site.strong),
        "the encoder is killed": partial(_kill, site.encoder),
        "the encoder freezes": partial(_freeze_encoder, site),
        "the store is killed": partial(_kill_store, postgres),
        "the store freezes, with a reload": partial(_freeze_store, site, postgres),
        "a worker is killed": partial(_kill_worker, site),
    }


async def learn(site: Site) -> None:
    """Nothing is broken, and the route that learns gets its first probe."""
    await _logged(site, "version_serving", LEARNING_S)


async def slow_clients(site: Site) -> None:
    waits = await asyncio.gather(*(seconds_until_dropped(site.gateway.port, each) for each in SLOW_HABITS))
    for habit, seconds in zip(SLOW_HABITS, waits, strict=True):
        print(f"  a client that {habit}: " + (f"dropped after {seconds:.0f} s" if seconds else "kept"))
    if None in waits:
        raise TimeoutError("a slow client was kept")


async def starve(site: Site, share: float) -> None:
    """Let the gateway run for only this share of each tenth of a second, as a container's quota does."""
    while share < 1:
        with _frozen([site.gateway.process]):
            await asyncio.sleep((1 - share) / 10)
        await asyncio.sleep(share / 10)


async def _kill(program: Program) -> None:
    await program.kill()
    await asyncio.sleep(OUTAGE_S)
    await program.start()


async def _kill_gateway(site: Site) -> float:
    killed_at = time.monotonic()
    await _kill(site.gateway)
    return killed_at


async def _kill_worker(site: Site) -> float:
    worker = max(site.gateway.process.children(), key=lambda each: each.num_threads())
    killed_at = time.monotonic()
    worker.kill()
    await _logged(site, "worker_ended")
    await _reload(site, 1)  # it is served once the new worker is up
    return killed_at


async def _freeze_encoder(site: Site) -> None:
    with _frozen(site.encoder.family):
        await asyncio.sleep(FREEZE_S)


async def _kill_store(postgres: Cluster) -> None:
    send_to(processes := postgres.processes, signal.SIGKILL)
    await asyncio.sleep(OUTAGE_S)
    await asyncio.to_thread(psutil.wait_procs, processes, 10)
    await asyncio.to_thread(postgres.start)


async def _freeze_store(site: Site, postgres: Cluster) -> None:
    with _frozen(postgres.processes):
        await asyncio.gather(_reload(site, 1), asyncio.sleep(FREEZE_S))


async def _reload(site: Site, times: int) -> None:
    for _ in range(times):
        site.gateway.process.send_signal(signal.SIGHUP)
        await _logged(site, "reloaded")


async def _fill_disk(site: Site) -> None:
    """On a scratch file system, really. Elsewhere, the gateway's processes may not write to any file."""
    if shutil.disk_usage(site.folder).total <= _SCRATCH_BYTES:
        with suppress(OSError), (site.folder / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(2**16)):
                pass
        await asyncio.sleep(FREEZE_S)
        (site.folder / "filler").unlink()
        return
    for size in (0, resource.RLIM_INFINITY):
        for process in site.gateway.family:
            process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        await asyncio.sleep(OUTAGE_S)


async def _logged(site: Site, event: str, patience_s: float = HUNG_AFTER_S) -> None:
    before, deadline = site.events[event], time.monotonic() + patience_s
    while site.events[event] == before:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the log never said {event}")
        await asyncio.sleep(0.1)


@contextmanager
def _frozen(processes: list[psutil.Process]) -> Iterator[None]:
    send_to(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        send_to(processes, signal.SIGCONT)
