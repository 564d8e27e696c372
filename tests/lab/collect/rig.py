"""Backends on a real socket that answer as a test says, and a folder in which to run `collect` on them."""

import asyncio
import inspect
import json
import sys
import threading
from contextlib import contextmanager

import polars as pl
from aiohttp import web

from proberoute.lab.collect.job import Job
from proberoute.lab.collect.run import run_collect
from proberoute.router.config import load_config
from tests.server.replies import completion

CALL_USD = {"cheap": 120e-6, "strong": 1200e-6}  # the mock reports 120 tokens a call


def error(status, message="It failed", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def question(body):
    return body["messages"][-1]["content"]


def judged(body):
    """What a judge was shown, or None if this is an ordinary call."""
    return json.loads(question(body)) if "VERDICT" in body["messages"][0]["content"] else None


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.out = folder / "results.parquet"
        self.reply = lambda body: "4"  # gives text, a whole reply or a web.Response, and may be async
        self.calls = []
        self.in_flight = self.most_in_flight = 0

    def configure(self, cheap=(), strong=(), **settings):
        backends = [
            {"name": name, "model": name, "base_url": self.url, "price": {"input": price, "output": price}}
            | dict(own)
            for name, price, own in (("cheap", 1, cheap), ("strong", 10, strong))
        ]
        (self.folder / "router.yaml").write_text(json.dumps({"backends": backends, **settings}))

    def write(self, rows):
        (self.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def write_sums(self, count):
        self.write({"prompt": f"Sum {n}: what is 2 + 2?", "reference": 4} for n in range(count))

    def run(self, max_cost_usd=None, backends=(), judge=None, **options):
        config = load_config(self.folder / "router.yaml")
        job = Job(self.folder / "prompts.jsonl", config, judge_name=judge, backend_names=backends, **options)
        run_collect(job, self.out, max_cost_usd)

    def collect(self, **options):
        self.run(**options)
        return pl.read_parquet(self.out) if self.out.exists() else None

    def scores(self, **options):
        results = self.collect(**options)
        return dict(results.group_by("model").agg("score").iter_rows())

    def command(self, *options):
        files = [self.folder / "prompts.jsonl", "--config", self.folder / "router.yaml", "--out", self.out]
        return [sys.executable, "-m", "proberoute", "collect", *map(str, [*files, *options])]

    async def handle(self, request):
        self.request = request
        self.calls.append(body := await request.json())
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            reply = self.reply(body)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        if isinstance(reply, web.Response):
            return reply
        return web.json_response(completion(reply) if isinstance(reply, str) else reply)


@contextmanager
def running_rig(folder):
    rig, loop = Rig(folder), asyncio.new_event_loop()

    async def start():
        runner = web.ServerRunner(web.Server(rig.handle, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        return runner

    runner = loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    rig.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    rig.configure()
    try:
        yield rig
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
