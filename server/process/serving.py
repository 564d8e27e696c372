"""Take the port, start the gateway, reload it on SIGHUP, and drain on SIGTERM."""

import asyncio
import gc
import math
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress

import uvicorn

from proberoute.backends.memory import give_large_blocks_back
from proberoute.engine.logs import writing_logs
from proberoute.probes.errors import ConfigError
from proberoute.router.config import RouterConfig
from proberoute.router.keys import KEYS_VARIABLE, client_keys
from proberoute.router.known import is_loopback
from proberoute.server.gateway import Gateway
from proberoute.server.process.banner import banner
from proberoute.server.process.connection import IDLE_S, Connection
from proberoute.server.process.listening import BACKLOG, Server, bound_socket, listen
from proberoute.server.process.reloading import Hangups, log_reloaded, logging_failure
from proberoute.server.service import Service
from proberoute.server.setup import Setup

Switch = Callable[[Gateway | None], None]


def require_keys(host: str, has_named_keys: bool = False) -> None:
    if not (is_loopback(host) or has_named_keys or client_keys()):
        raise ConfigError(
            f"on {host}, anyone who can reach this machine could spend your backends' keys; "
            f"set {KEYS_VARIABLE} to one or more comma-separated client keys, or `keys` in a config"
        )


def first_setup(read_config: Callable[[], RouterConfig], listener: socket.socket) -> Setup:
    config = read_config()
    require_keys(listener.getsockname()[0], bool(config.keys))
    return Setup.of(config)


def reserved_port(host: str, port: int) -> socket.socket:
    """Bind before anything slow. Connections are refused until the gateway is ready."""
    exit_on_sigterm()
    return bound_socket(host, port)


def exit_on_sigterm() -> None:
    """Exit by unwinding, so that whatever was started is stopped. uvicorn drains first, then calls this."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def run_gateway(
    read_config: Callable[[], RouterConfig],
    listener: socket.socket,
    hangups: Hangups,
    note: str | None = None,
) -> None:
    service = Service(client_keys())
    first = first_setup(read_config, listener)
    service.switch(service.prepare(first))
    greeting = banner(first, listener, note)
    del first  # or its encoder would outlive every reload

    def reload(switch: Switch) -> None:
        with logging_failure("reload_refused"):
            setup = Setup.of(read_config(), service.gateway.gate.needs_keys)
            switch(service.prepare(setup))
            log_reloaded(setup)
            return
        switch(None)

    def follow_signals(switch: Switch) -> None:
        print(greeting, flush=True)
        while hangups.wait():
            reload(switch)

    with writing_logs():
        serve(service, listener, follow_signals)


def serve(service: Service, listener: socket.socket, beside: Callable[[Switch], None]) -> None:
    """Serve until SIGTERM. Once the port is open, `beside` runs in a thread, and may switch gateways."""
    give_large_blocks_back()
    gc.freeze()  # what is loaded by now stays, so collections need not walk it
    gc.set_threshold(10_000)  # requests in flight outlive the default's frequent collections
    settings = uvicorn_config(service)
    listen(listener)

    async def switch(gateway: Gateway | None) -> None:
        service.switch(gateway)
        settings.timeout_graceful_shutdown = _drain_s(service)

    async def run() -> None:
        loop, server = asyncio.get_running_loop(), Server(settings, listener)

        def switch_from_thread(gateway: Gateway | None) -> None:
            if not loop.is_closed():
                asyncio.run_coroutine_threadsafe(switch(gateway), loop).result()

        threading.Thread(target=beside, args=[switch_from_thread], name="reload", daemon=True).start()
        housekeeping = asyncio.create_task(service.keep_house())
        try:
            await server.serve([listener])
        finally:
            housekeeping.cancel()
            if unfinished := server.server_state.tasks:  # a moment to tell their clients
                await asyncio.wait(unfinished, timeout=1)
            await service.aclose()

    # Ctrl-C can cancel `run` before it has closed the store, and records may be waiting.
    with (
        suppress(KeyboardInterrupt),
        closing(service.store),
        asyncio.Runner(loop_factory=settings.get_loop_factory()) as runner,
    ):
        runner.run(run())


def uvicorn_config(service: Service) -> uvicorn.Config:
    return uvicorn.Config(
        service,
        interface="asgi3",
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=IDLE_S,
        timeout_graceful_shutdown=_drain_s(service),
    )


def _drain_s(service: Service) -> int:
    return math.ceil(service.gateway.config.faults.drain_s)
