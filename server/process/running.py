"""Start a gateway from its config, and read that again on SIGHUP. workers.py does so for many processes."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from proberoute.engine.logs import log, log_bug, writing_logs
from proberoute.probes.errors import ConfigError, ProberouteError
from proberoute.router.config import AUTO, RouterConfig
from proberoute.router.keys import KEYS_VARIABLE, client_keys
from proberoute.router.known import is_loopback
from proberoute.server.process.banner import banner
from proberoute.server.process.serving import Server, Switch, bound_socket
from proberoute.server.service import Service
from proberoute.server.setup import Setup

ReadConfig = Callable[[], RouterConfig]


class Hangups:
    """Signals wait here, so one that comes during start-up or another reload is not lost."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[None] = SimpleQueue()
        self._had_terminal = os.isatty(2)
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, self._hung_up)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Whether a reload was asked for. One reload serves all who asked before it."""
        with suppress(Empty):
            self._waiting.get(timeout=timeout_s)
            while not self._waiting.empty():
                self._waiting.get()
            return True
        return False

    def _hung_up(self, *_: object) -> None:
        if self._had_terminal and not os.isatty(2):  # the signal's first meaning: the window was closed
            signal.raise_signal(signal.SIGTERM)
        else:
            self._waiting.put(None)


def run_gateway(read_config: ReadConfig, listener: socket.socket, hangups: Hangups, note: str | None) -> None:
    service, first = Service(client_keys()), first_setup(read_config, listener)
    service.switch(service.prepare(first))
    greeting = banner(first, listener, note)
    del first  # or its encoder would outlive every reload

    def reload(switch: Switch) -> None:
        try:
            setup = Setup.of(read_config(), service.gateway.gate.needs_keys)
            switch(service.prepare(setup))
            log_reloaded(setup)
        except Exception as error:  # whatever went wrong, the gateway goes on
            switch(None)
            log("reload_refused", error=describe(error))

    def follow_signals(switch: Switch) -> None:
        print(greeting, flush=True)
        while hangups.wait():
            reload(switch)

    with writing_logs():
        Server(service, listener).run_beside(follow_signals)


def require_keys(host: str, has_named_keys: bool = False) -> None:
    if not (is_loopback(host) or has_named_keys or client_keys()):
        raise ConfigError(
            f"on {host}, anyone who can reach this machine could spend your backends' keys; "
            f"set {KEYS_VARIABLE} to one or more comma-separated client keys, or `keys` in a config"
        )


def first_setup(read_config: ReadConfig, listener: socket.socket) -> Setup:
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


def describe(error: Exception) -> str:
    if isinstance(error, ProberouteError):
        return str(error)
    log_bug(error, "")
    return type(error).__name__  # its message might quote a key


def log_reloaded(setup: Setup) -> None:
    router = setup.router
    probe = "learned" if setup.config.learn else router.probe.version
    own = {"probe": probe, "backends": router.names, "policy": setup.summary(AUTO)}
    keys = {key.name: len(key.digests) for key in setup.named_keys}  # 0: revoked
    log("reloaded", **own, routes=list(setup.routers), keys=keys)
