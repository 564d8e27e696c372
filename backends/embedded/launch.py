"""Start and stop the embedded models. They run in a child process, so the caller never loads torch."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from proberoute.backends.embedded import REVISIONS
from proberoute.probes.checkpoint import download
from proberoute.probes.errors import ProberouteError


@contextmanager
def embedded_models(models: Sequence[str] = tuple(REVISIONS)) -> Iterator[str]:
    """Download the models if need be, serve them on a free loopback port, and yield the base URL."""
    folders = {model: str(download(model, REVISIONS[model])) for model in models}
    with subprocess.Popen(
        # -P keeps files in the user's working folder from shadowing the child's imports.
        [sys.executable, "-P", "-m", "proberoute.backends.embedded.child", json.dumps(folders)],
        stdin=subprocess.PIPE,  # never written: the child ends when it closes, even if we are killed
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is ours to handle, so that answers under way can finish
        text=True,
    ) as child:
        try:
            assert child.stdout
            greeting = child.stdout.readline().strip()
            if not greeting.startswith("http://"):
                cause = greeting or f"their process ended with status {child.wait()}"
                raise ProberouteError(f"cannot start the embedded models: {cause}")
            yield greeting
        finally:
            child.kill()
