"""Keep the embedded models running. They run in a child process, so they cannot stall the gateway."""

import json
import logging
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from proberoute.backends.embedded import REVISIONS
from proberoute.probes.checkpoint import download
from proberoute.probes.errors import ProberouteError

RETRY_AFTER_S = 5

logger = logging.getLogger(__name__)


@contextmanager
def embedded_models(models: Sequence[str] = tuple(REVISIONS)) -> Iterator[str]:
    """Download the models if need be, serve them on a free loopback port, and yield the base URL."""
    folders = {model: str(download(model, REVISIONS[model])) for model in models}
    # The socket is ours, so the address outlives any one child, and requests wait while the next one loads.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
        closing(_ModelProcess(folders, listener)) as process,
    ):
        process.start()
        threading.Thread(target=process.keep_running, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


class _ModelProcess:
    def __init__(self, folders: dict[str, str], listener: socket.socket) -> None:
        self._folders, self._listener = folders, listener
        self._child: subprocess.Popen[str] | None = None
        self._closed, self._lock = False, threading.Lock()

    def start(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._end_child()
            descriptor = self._listener.fileno()
            # -P keeps files in the user's working folder from shadowing the child's imports.
            module = [sys.executable, "-P", "-m", "proberoute.backends.embedded.child"]
            child = self._child = subprocess.Popen(
                [*module, json.dumps(self._folders), str(descriptor)],
                stdin=subprocess.PIPE,  # never written: the child ends when it closes, even if we are killed
                stdout=subprocess.PIPE,
                pass_fds=[descriptor],
                start_new_session=True,  # Ctrl-C is ours to handle, so that answers under way can finish
                text=True,
            )
        assert child.stdout
        if (greeting := child.stdout.readline().strip()) != "ready":
            cause = greeting or f"their process ended with status {child.wait()}"
            raise ProberouteError(f"cannot start the embedded models: {cause}")

    def keep_running(self) -> None:
        while self._child and (status := self._child.wait()) is not None and not self._closed:
            logger.warning("the embedded models' process ended with status %s; starting it again", status)
            try:
                self.start()
            except (ProberouteError, OSError, ValueError) as error:
                if not self._closed:
                    logger.error("%s", error)
                    self._turn_requests_away(until=time.monotonic() + RETRY_AFTER_S)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._end_child()

    def _end_child(self) -> None:
        if self._child:
            with self._child:
                self._child.kill()

    def _turn_requests_away(self, until: float) -> None:
        """Or they would wait for as long as the models cannot start."""
        with suppress(OSError, ValueError):  # the socket was closed meanwhile
            while (left_s := until - time.monotonic()) > 0:
                if select.select([self._listener], [], [], left_s)[0]:
                    self._listener.accept()[0].close()
