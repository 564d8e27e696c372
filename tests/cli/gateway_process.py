"""`proberoute` as a real process."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "proberoute"]


def environment(**extra):
    return {name: value for name, value in os.environ.items() if "API_KEY" not in name} | extra


def run(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=120)


@contextmanager
def serving(*arguments, **variables):
    """Yields the process, its base URL and its banner. Nothing reads its log."""
    command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**variables), **pipes) as process:
        try:
            banner = ""
            while " -d " not in banner:
                line = process.stdout.readline()
                assert line, process.stderr.read()
                banner += line
            yield process, re.search(r"http://\S+", banner)[0], banner
        finally:
            process.terminate()
