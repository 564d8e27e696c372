"""A real gateway on loopback, between a client and backends that answer from a results table."""

import asyncio
import json
import random
import socket
import tempfile
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import uvicorn
from aiohttp import web

from benchmarks import public_sets
from benchmarks.replay_judge import NoisyJudge
from proberoute.backends.judge import WHICH_ARE_RIGHT
from proberoute.lab.predict import predict
from proberoute.lab.tables import Results
from proberoute.probes.folder import load_probe, save_probe
from proberoute.probes.prediction import Bools, Prediction
from proberoute.router.config import parse_config
from proberoute.router.router import Router
from proberoute.server.process.serving import uvicorn_config
from proberoute.server.service import Service
from proberoute.server.setup import Setup

Json = dict[str, Any]

_VERDICTS = {meaning: word for word, meaning in WHICH_ARE_RIGHT.items()}
_VERDICT_TOKENS = 60


class Table:
    """A probe trained on some rows of a public set, and the other rows, which are replayed."""

    def __init__(
        self,
        public: public_sets.PublicSet,
        trains: Bools,
        replays: Bools,
        folder: Path,
        reference: str | None = None,
    ) -> None:
        self.training, self.results = public.results.take(trains), public.results.take(replays)
        self.offers, self.folder = public.offers, folder
        if not folder.exists():
            save_probe(public_sets.train(self.training), folder)
        self.router = Router(load_probe(folder), self.offers, reference)
        self.reference = self.router.names[self.router.reference]
        self._prediction = predict(self.router.probe, self.results.prompts.texts)
        self._rows = {text: row for row, text in enumerate(self.results.prompts.texts)}
        self.familiar = self._prediction.familiar
        self.chosen = self.choices(self.results, self._prediction)
        self.output_tokens = np.nan_to_num(self.results.output_tokens, nan=500).astype(int)

    def choices(self, results: Results, prediction: Prediction) -> np.ndarray:
        return self.router.decide(self.router.forecast(prediction))

    def predict(self, texts: Sequence[str], instructions: Sequence[str] = ()) -> Prediction:
        """Cached hidden states stand in for the encoder's work on the table's own prompts."""
        if all(text in self._rows for text in texts):
            return self._prediction.take([self._rows[text] for text in texts])
        return self.router.probe.predict(texts)


def reserved_table(data: Path, probes: Path, name: str) -> Table:
    public = public_sets.load(data, name)
    is_reserved = public_sets.is_reserved(public.hashes)
    return Table(public, ~is_reserved, is_reserved, probes / name)


class Backends:
    """Every model of a table, and a judge. A request names its row in `user`."""

    def __init__(self, table: Table, chance: random.Random) -> None:
        self.table, self.chance, self.score = table, chance, table.results.score

    async def handle(self, request: web.BaseRequest) -> web.Response:
        body = await request.json()
        message, usage = self.judge(body) if body["model"] == "judge" else self.answer(body)
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
        return web.json_response({"id": uuid.uuid4().hex, "choices": [choice], "usage": usage})

    def answer(self, body: Json) -> tuple[Json, Json]:
        cell = int(body["user"]), self.table.router.names.index(body["model"])
        usage = {
            "prompt_tokens": int(self.table.results.input_tokens[cell]),
            "completion_tokens": int(self.table.output_tokens[cell]),
        }
        return {"content": "right" if self.chance.random() < self.score[cell] else "wrong"}, usage

    def judge(self, body: Json) -> tuple[Json, Json]:
        shown = json.loads(body["messages"][1]["content"])
        verdict = NoisyJudge().verdict(
            shown["answer_a"] == "right", shown["answer_b"] == "right", self.chance
        )
        # It is billed for two answers of the usual length, not for the one word that stands for each.
        tokens = len(json.dumps(body["messages"])) // 4 + 2 * int(self.table.output_tokens.mean())
        return {"content": f"VERDICT: {_VERDICTS[verdict]}"}, {
            "prompt_tokens": tokens,
            "completion_tokens": _VERDICT_TOKENS,
        }


@dataclass
class Running:
    service: Service
    session: aiohttp.ClientSession

    async def ask(self, row: int, messages: Sequence[Json], **fields: Any) -> tuple[Json, dict[str, str]]:
        """The answer, and the gateway's notes on it."""
        body = {"model": "auto", "messages": messages, "user": str(row), **fields}
        async with self.session.post("/v1/chat/completions", json=body) as reply:
            notes = {name.removeprefix("x-proberoute-"): value for name, value in reply.headers.items()}
            return (await reply.json())["choices"][0]["message"], notes

    def metric(self, name: str, **labels: str) -> float:
        self.service.metrics.refresh_gauges()
        samples = (sample for family in self.service.metrics.collect() for sample in family.samples)
        return sum(
            each.value
            for each in samples
            if each.name == f"proberoute_{name}" and labels.items() <= each.labels.items()
        )


@asynccontextmanager
async def gateway(
    backends: Backends, rate: float | None, cached_share: Mapping[str, float] = {}
) -> AsyncIterator[Running]:
    """`rate` is that of the spot checks. `cached_share` prices a cached token against a fresh one."""
    table, runner = backends.table, web.ServerRunner(web.Server(backends.handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    entries = {}
    for offer in table.offers:
        price = offer.price.model_dump() | {
            "cached_input": cached_share.get(offer.name, 1) * offer.price.input
        }
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        entries[offer.name] = {
            "name": offer.name,
            "model": offer.name,
            "base_url": url,
            "price": price,
            "context_window": 128_000,
        }
    judge = entries[table.reference] | {"name": "judge", "model": "judge"}  # as dear as the default judge

    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        settings = {
            "probe": str(table.folder),
            "backends": list(entries.values()),
            "store": f"sqlite:///{folder}/replay.db",
        }
        settings["reference"] = table.reference
        # The cap is out of reach: a day's traffic passes in seconds.
        settings["spot_checks"] = rate and {"rate": rate, "daily_cap_usd": 1e9, "judge": judge}
        service = Service([])
        service.switch(service.prepare(Setup.of(parse_config(settings, "the replay")), table.predict))
        server = uvicorn.Server(uvicorn_config(service))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{listener.getsockname()[1]}", raise_for_status=True
            ) as session:
                yield Running(service, session)
        finally:
            server.should_exit = True
            await serving
            await service.aclose()
            await runner.cleanup()
