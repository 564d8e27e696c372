"""The gateway's port, and the server that listens on it until it has drained."""

import asyncio
import gc
import math
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import uvicorn

from proberoute.backends.memory import give_large_blocks_back
from proberoute.probes.errors import ConfigError
from proberoute.server.gateway import Gateway
from proberoute.server.process.connection import IDLE_S, Connection
from proberoute.server.service import Service

BACKLOG = 4096
Switch = Callable[[Gateway | None], None]


class Server(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket) -> None:
        super().__init__(uvicorn_config(service))
        self._service, self._listener = service, listener
        self._joining: set[asyncio.Task[object]] = set()

    def run_beside(self, reloader: Callable[[Switch], None]) -> None:
        """Serve until SIGTERM. Once the port is open, `reloader` runs in a thread and may switch gateways."""
        give_large_blocks_back()
        gc.freeze()  # what is loaded by now stays, so collections need not walk it
        gc.set_threshold(10_000)  # requests in flight outlive the default's frequent collections
        listen(self._listener)
        runner = asyncio.Runner(loop_factory=self.config.get_loop_factory())
        # Ctrl-C can cancel `_run` before it has closed the store, and records may be waiting.
        with suppress(KeyboardInterrupt), closing(self._service.store), runner:
            runner.run(self._run(reloader))

    async def on_tick(self, counter: int) -> bool:
        """uvloop accepts one connection a turn. In long turns, new clients and health checks would starve."""
        loop, connection = asyncio.get_running_loop(), partial(Connection, self.config, self.server_state, {})
        with suppress(OSError):  # nobody is waiting, or there is no descriptor for them
            for _ in range(BACKLOG):
                client, _ = self._listener.accept()
                task = asyncio.create_task(loop.connect_accepted_socket(connection, client))
                self._joining.add(task)
                task.add_done_callback(self._joining.discard)
        return await super().on_tick(counter)

    async def _run(self, reloader: Callable[[Switch], None]) -> None:
        loop = asyncio.get_running_loop()

        def switch(gateway: Gateway | None) -> None:
            if not loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._switch(gateway), loop).result()

        threading.Thread(target=reloader, args=[switch], name="reload", daemon=True).start()
        housekeeping = asyncio.create_task(self._service.keep_house())
        try:
            await self.serve([self._listener])
        finally:
            housekeeping.cancel()
            if unfinished := self.server_state.tasks:  # a moment to tell their clients
                await asyncio.wait(unfinished, timeout=1)
            await self._service.aclose()

    async def _switch(self, gateway: Gateway | None) -> None:
        self._service.switch(gateway)
        self.config.timeout_graceful_shutdown = math.ceil(self._service.gateway.config.faults.drain_s)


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
        timeout_graceful_shutdown=math.ceil(service.gateway.config.faults.drain_s),
    )


def bound_socket(host: str, port: int, shared: bool = False) -> socket.socket:
    """Connections are refused until `listen`."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
    if shared:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _port_error(error, host, port) from None
    return listener


def listen(listener: socket.socket) -> None:
    if sys.platform != "win32":  # a stream takes two sockets, and the usual soft limit is 1,024
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    listener.setblocking(False)
    try:
        listener.listen(BACKLOG)
    except OSError as error:  # another program bound the port while this one was loading
        raise _port_error(error, *listener.getsockname()[:2]) from None


def _port_error(error: OSError, host: str, port: int) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host} port {port}: {error.strerror}; choose another --port or --host"
    )
