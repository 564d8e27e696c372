"""The gateway's port."""

import asyncio
import socket
import sys
from contextlib import suppress

import uvicorn

from proberoute.probes.errors import ConfigError
from proberoute.server.process.connection import Connection

BACKLOG = 4096


class Server(uvicorn.Server):
    """uvloop accepts one connection a turn. In long turns, new clients and health checks would starve."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener
        self._joining: set[asyncio.Task[object]] = set()

    async def on_tick(self, counter: int) -> bool:
        loop = asyncio.get_running_loop()
        with suppress(OSError):  # nobody is waiting, or there is no descriptor for them
            for _ in range(BACKLOG):
                client, _ = self._listener.accept()
                task = asyncio.create_task(loop.connect_accepted_socket(self._connection, client))
                self._joining.add(task)
                task.add_done_callback(self._joining.discard)
        return await super().on_tick(counter)

    def _connection(self) -> Connection:
        return Connection(self.config, self.server_state, {})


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
        raise _port_error(host, port, error) from None
    return listener


def listen(listener: socket.socket) -> None:
    _allow_many_connections()
    listener.setblocking(False)
    try:
        listener.listen(BACKLOG)
    except OSError as error:  # another program bound the port while this one was loading
        host, port = listener.getsockname()[:2]
        raise _port_error(host, port, error) from None


def _port_error(host: str, port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host} port {port}: {error.strerror}; choose another --port or --host"
    )


def _allow_many_connections() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
