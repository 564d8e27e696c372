"""SIGHUP asks for the config and the probe to be read again."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from proberoute.engine.logs import log, log_bug
from proberoute.probes.errors import ProberouteError
from proberoute.router.config import AUTO
from proberoute.server.setup import Setup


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


@contextmanager
def logging_failure(event: str) -> Iterator[None]:
    """Whatever goes wrong in the block, the gateway goes on."""
    try:
        yield
    except Exception as error:
        log(event, error=describe(error))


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
