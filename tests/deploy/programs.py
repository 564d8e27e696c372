"""The outside programs that check deploy/. `.ci/deploy install` fetches them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    if (path := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}; see .ci/deploy")
    return path


def run(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def output(name, *arguments, **options):
    result = run(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
