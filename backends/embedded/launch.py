"""Keep the embedded models running. They run in a child process, so they cannot stall the gateway."""

import json
import logging
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from proberoute.backends.embedded import REVISIONS
from proberoute.probes.checkpoint import download
from proberoute.probes.errors import ProberouteError

RETRY_AFTER_S = 5

logger = logging.getLogger(__name__)


@contextmanager
def embedded_models(models: Sequence[str] = tuple(REVISIONS)) -> Iterator[str]:
    """Download the models if need be, serve them on a free loopback port, and yield the base URL."""
    folders = {model: str(download(model, REVISIONS[model])) for model in models}
    with ExitStack() as stack:
        # The socket is ours, so the address outlives any one child, and requests wait while the next loads.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        # Nothing is written to this pipe. A child ends when our end closes, even if we are killed.
        theirs, ours = os.pipe()
        stack.callback(os.close, theirs)
        lifeline = stack.enter_context(os.fdopen(ours, "w"))
        start, stopped = partial(_start, folders, listener, theirs), threading.Event()
        keeper = threading.Thread(target=_keep_running, args=(start(), start, listener, stopped), daemon=True)
        keeper.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            stopped.set()
            lifeline.close()
            keeper.join()


def _start(folders: dict[str, str], listener: socket.socket, lifeline: int) -> subprocess.Popen[str]:
    # -P keeps files in the user's working folder from shadowing the child's imports.
    module = [sys.executable, "-P", "-m", "proberoute.backends.embedded.child"]
    child = subprocess.Popen(
        [*module, json.dumps(folders), str(listener.fileno())],
        stdin=lifeline,
        stdout=subprocess.PIPE,
        pass_fds=[listener.fileno()],
        start_new_session=True,  # Ctrl-C is ours to handle, so that answers under way can finish
        text=True,
    )
    assert child.stdout
    with child.stdout:
        greeting = child.stdout.readline().strip()
    if greeting != "ready":
        status = child.wait()
        cause = greeting or f"their process ended with status {status}"
        raise ProberouteError(f"cannot start the embedded models: {cause}")
    return child


def _keep_running(
    child: subprocess.Popen[str],
    start: Callable[[], subprocess.Popen[str]],
    listener: socket.socket,
    stopped: threading.Event,
) -> None:
    while child.wait() is not None and not stopped.is_set():
        logger.warning("the embedded models' process ended with status %s; restarting it", child.returncode)
        try:
            child = start()
        except (ProberouteError, OSError) as error:
            logger.error("%s", error)
            # Turn requests away, or they would wait for as long as the models cannot start.
            retry_at = time.monotonic() + RETRY_AFTER_S
            while time.monotonic() < retry_at and not stopped.is_set():
                if select.select([listener], [], [], 0.1)[0]:
                    listener.accept()[0].close()
