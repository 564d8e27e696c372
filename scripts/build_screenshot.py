"""Draw docs/page.png: `python -m scripts.build_screenshot`. It needs Chromium.

A real gateway serves the page, from a store of simulated traffic. The figures in it measure nothing.
"""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import orjson
from playwright.sync_api import sync_playwright

from proberoute.router.config import load_config
from proberoute.router.keys import client_named
from proberoute.store.clock import DAY_S
from proberoute.store.database import Database
from proberoute.store.records import add_records, client_id

PICTURE = Path(__file__).parents[1] / "docs" / "page.png"
KEY = "simulated"
CONFIG = """
store: sqlite:///store.db
backends:
  - {name: cheap, model: small, base_url: "http://127.0.0.1:9/v1", price: {input: 0.25, output: 2}}
  - {name: strong, model: large, base_url: "http://127.0.0.1:9/v1", price: {input: 5, output: 25}}
"""
KEYS = {"support-bot": 0.72, "invoice-reader": 0.55, "coding-agents": 0.3}  # the share that goes cheap


def simulated_request(luck: random.Random, at: float) -> dict[str, Any]:
    (key,) = luck.choices(list(KEYS), (5, 2, 3))
    is_cheap, reference_usd = luck.random() < KEYS[key], luck.lognormvariate(-3.2, 0.5)
    (reason,) = ["routed"] if is_cheap else luck.choices(["routed", "tool_loop", "unfamiliar"], (6, 3, 1))
    backend = "cheap" if is_cheap else "strong"
    return {
        **{"id": f"req_{luck.getrandbits(128):x}", "time": at, "status": 200, "endpoint": "chat"},
        **{"client": client_id(client_named(key)), "key_name": key, "reference": "strong"},
        **{"backend": backend, "decided_backend": backend, "reason": reason},
        **{"reference_cost_usd": reference_usd, "cost_usd": reference_usd * (0.08 if is_cheap else 1)},
    }


def fill(config: Path) -> None:
    luck, now = random.Random(0), time.time()
    with closing(Database(load_config(config).store)) as database, database.transaction() as connection:
        for age in range(30):
            start = (now // DAY_S - age) * DAY_S
            count = (3200 - 35 * age) * (0.55 if time.gmtime(start).tm_wday > 4 else luck.uniform(0.9, 1.1))
            times = (start + luck.uniform(0, DAY_S) for _ in range(int(count)))
            add_records(connection, [orjson.dumps(simulated_request(luck, at)) for at in times if at < now])


@contextmanager
def serving(config: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "proberoute", "serve", "--config", config, "--port", str(port)]
    keys = {"PROBEROUTE_API_KEYS": KEY}
    with subprocess.Popen(command, env=os.environ | keys, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            assert gateway.stdout and any("is ready" in line for line in gateway.stdout)
            yield f"http://127.0.0.1:{port}/"
        finally:
            gateway.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        (config := Path(folder, "router.yaml")).write_text(CONFIG)
        fill(config)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1040, "height": 1200})
        with serving(config) as url:
            page.goto(url)
            page.get_by_label("Client key").fill(KEY)
            page.keyboard.press("Enter")
            last = page.locator("#shares")
            last.wait_for()
            box = last.bounding_box()
            assert box
            page.screenshot(
                path=PICTURE, clip={"x": 0, "y": 0, "width": 1040, "height": box["y"] + box["height"] + 12}
            )


if __name__ == "__main__":
    main()
