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

from proberoute.learn.monitor.findings import Check, Findings, Grades
from proberoute.learn.monitor.learning import Learning
from proberoute.learn.monitor.state import MonitorState, changing
from proberoute.router.config import load_config
from proberoute.router.keys import client_named
from proberoute.router.promise import Outlook
from proberoute.store.clock import DAY_S
from proberoute.store.database import Database
from proberoute.store.learning import SpotCheck, add_check
from proberoute.store.records import add_records, client_id

PICTURE = Path(__file__).parents[1] / "docs" / "page.png"
KEY = "simulated"
CONFIG = """
store: sqlite:///store.db
learn: {daily_cap_usd: 25}
backends:
  - {name: cheap, model: small, base_url: "http://127.0.0.1:9/v1", price: {input: 0.25, output: 2}}
  - {name: strong, model: large, base_url: "http://127.0.0.1:9/v1", price: {input: 5, output: 25}}
"""
KEYS = {
    "support-bot": 1.3,
    "invoice-reader": 1,
    "coding-agents": 0.55,
}  # how much goes cheap, against the mean
VERSIONS = {1: 0.14, 3: 0.31, 6: 0.46, 11: 0.55}  # the saving that each proves, by its first day
DAYS, LABELLING_DAYS = 30, 12


def simulated_request(luck: random.Random, at: float, saving: float) -> dict[str, Any]:
    (key,) = luck.choices(list(KEYS), (5, 2, 3))
    is_cheap, reference_usd = luck.random() < KEYS[key] * saving / 0.92, luck.lognormvariate(-3.2, 0.5)
    (reason,) = ["routed"] if is_cheap else luck.choices(["routed", "tool_loop", "unfamiliar"], (6, 3, 1))
    backend = "cheap" if is_cheap else "strong"
    return {
        **{"id": f"req_{luck.getrandbits(128):x}", "time": at, "status": 200, "endpoint": "chat"},
        **{"client": client_id(client_named(key)), "key_name": key, "reference": "strong"},
        **{"backend": backend, "decided_backend": backend, "reason": reason},
        **{"reference_cost_usd": reference_usd, "cost_usd": reference_usd * (0.08 if is_cheap else 1)},
    }


def simulated_label(
    luck: random.Random, record: dict[str, Any], watch: MonitorState, chance: float
) -> SpotCheck:
    label = SpotCheck(
        record["id"], record["time"], "simulated", record["backend"], "strong", chance, "judged"
    )
    label.client, label.key_name = record["client"], record["key_name"]
    label.cost_usd = 1.3 * record["reference_cost_usd"]
    watch.learning.labels += 1
    if record["backend"] == "cheap":
        (gap,) = luck.choices((1, 0, -1), (16, 976, 8))
        watch.findings.add_check(Check(gap, chance))
        watch.findings.add_repeat(Grades(True, True), Grades(True, True))
    return label


def fill(config: Path) -> None:
    luck, now = random.Random(0), time.time()
    later = now + 600  # so that these findings stay newer than the gateway's own
    first = (now // DAY_S - DAYS + 1) * DAY_S
    blank = MonitorState(Findings(since=first, limit=0.01), Learning(started=first, is_labelling=False))
    with (
        closing(Database(load_config(config).store)) as database,
        database.transaction() as connection,
        changing(connection, "simulated", "auto", blank, later) as watch,
    ):
        for day in range(DAYS):
            start, chance = first + day * DAY_S, 0.14 if day < LABELLING_DAYS else 0.03
            if saving := VERSIONS.get(day):
                by_limit = {0.005: 0.7 * saving, 0.01: saving, 0.02: 1.2 * saving, 0.05: 1.4 * saving}
                watch.learning.add_fit(0, Outlook(prompts=0, saving=saving, savings_by_limit=by_limit), start)
            count = (2200 + 35 * day) * (0.55 if time.gmtime(start).tm_wday > 4 else luck.uniform(0.9, 1.1))
            times = [at for _ in range(int(count)) if (at := start + luck.uniform(0, DAY_S)) < now]
            records = [simulated_request(luck, at, watch.learning.saving) for at in times]
            add_records(connection, list(map(orjson.dumps, records)))
            watch.findings.requests += len(records)
            watch.findings.cheap_requests += sum(each["backend"] == "cheap" for each in records)
            for record in luck.sample(records, int(chance * len(records))):
                add_check(connection, simulated_label(luck, record, watch, chance))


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
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1040, "height": 1200})
        with serving(config) as url:
            fill(config)
            page.goto(url)
            page.get_by_label("Client key").fill(KEY)
            page.keyboard.press("Enter")
            last = page.locator("#timeline")
            last.wait_for()
            box = last.bounding_box()
            assert box
            page.screenshot(
                path=PICTURE, clip={"x": 0, "y": 0, "width": 1040, "height": box["y"] + box["height"] + 12}
            )


if __name__ == "__main__":
    main()
