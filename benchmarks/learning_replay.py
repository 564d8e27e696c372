"""A real gateway that learns, between a client and backends and a judge that replay a public table."""

import asyncio
import json
import random
import socket
import tempfile
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import polars as pl
import uvicorn
from aiohttp import web

from benchmarks.replay_judge import NoisyJudge
from proberoute.backends.judge import WHICH_ARE_RIGHT
from proberoute.engine.logs import log
from proberoute.learn.features import cached_states
from proberoute.learn.monitor.learner import Learner
from proberoute.learn.monitor.monitor import QualityMonitor
from proberoute.learn.refit import refit
from proberoute.probes.final_answer import after_thinking
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.probe import Probe
from proberoute.router.config import parse_config
from proberoute.server.process.serving import uvicorn_config
from proberoute.server.service import Service
from proberoute.server.setup import Setup

Json = dict[str, Any]

POOLS = {  # the first is the reference. None: all of the table's other models
    "mmlu-pro": ("gemini-1.5-pro-002", None),
    "zeroeval": (
        "o1-mini-2024-09-12",
        [
            "Meta-Llama-3.1-8B-Instruct",
            "gemini-1.5-flash",
            "gpt-4o-mini-2024-07-18",
            "gpt-4o-2024-08-06",
            "claude-3-5-sonnet-20241022",
        ],
    ),
    "bfcl": ("gpt-4o-2024-08-06-FC", ["gpt-4o-mini-2024-07-18-FC", "gemini-1.5-flash-preview-0514"]),
}
_VERDICTS = {meaning: word for word, meaning in WHICH_ARE_RIGHT.items()}
_VERDICT_TOKENS = 60
_AT_ONCE = 16


class Replay:
    """The backends and the judge. They keep the bill, and a request names its prompt in `user`."""

    def __init__(self, data: Path, name: str, judge: NoisyJudge, chance: random.Random) -> None:
        table = pl.read_parquet(data / f"{name}.parquet").with_columns(pl.col("response").fill_null(""))
        self.reference, others = POOLS[name]
        self.models = [self.reference, *(others or sorted(set(table["model"]) - {self.reference}))]
        self.prices = json.loads((data / f"{name}.prices.json").read_text())
        self.prices["judge"] = self.prices[self.reference]
        rows = table.filter(pl.col("model").is_in(self.models)).to_dicts()
        self.rows = {(str(row["id"]), row["model"]): row for row in rows}
        self.prompts = {str(row["id"]): row for row in rows}
        self._scores = {
            (row["prompt"], after_thinking(self._shown(row)).strip()): row["score"] for row in rows
        }
        self._judge, self._chance = judge, chance
        self.worse = 0.0  # the share of the cheaper models' right answers that turn wrong
        self.billed_usd = 0.0
        self.calls: Counter[str] = Counter()
        self.delivered: dict[str, float] = {}  # each answer's score, by its id

    def split(self) -> tuple[list[str], list[str]]:
        """Prompts to learn on, and a sixth that no choice of design has seen."""
        ids = np.array(list(self.prompts))
        is_reserved = prompt_hashes([row["prompt"] for row in self.prompts.values()]) % 6 == 0
        learned, reserved = ids[~is_reserved].tolist(), ids[is_reserved].tolist()
        self._chance.shuffle(learned)
        return learned, reserved

    def cost_usd(self, model: str, usage: Json) -> float:
        price = self.prices[model]
        return (usage["input_tokens"] * price["input"] + usage["output_tokens"] * price["output"]) / 1e6

    async def handle(self, request: web.BaseRequest) -> web.Response:
        body, name = await request.json(), uuid.uuid4().hex
        model, limit = body["model"], body.get("max_tokens") or body.get("max_completion_tokens") or 10**9
        row = self._verdict(body) if model == "judge" else self._answer(body["user"], model)
        usage = {
            "input_tokens": int(row["input_tokens"]),
            "output_tokens": int(min(row["output_tokens"], limit)),
        }
        self.billed_usd += self.cost_usd(model, usage)
        self.calls[model] += 1
        self.delivered[name] = row["score"] * (row["output_tokens"] <= limit)
        message, ending = self._message(row), "length" if row["output_tokens"] > limit else "stop"
        return web.json_response(
            {
                "id": name,
                "choices": [{"index": 0, "message": message, "finish_reason": ending}],
                "usage": {
                    "prompt_tokens": usage["input_tokens"],
                    "completion_tokens": usage["output_tokens"],
                },
            }
        )

    def _answer(self, prompt: str, model: str) -> Json:
        row = self.rows[prompt, model]
        if model == self.reference or not row["score"] or self._chance.random() >= self.worse:
            return row
        wrong = [each for other in self.models if not (each := self.rows[prompt, other])["score"]]
        return row | {
            "score": 0,
            "response": self._chance.choice(wrong)["response"] if wrong else "The answer is (Z).",
        }

    def _verdict(self, body: Json) -> Json:
        shown = json.loads(body["messages"][1]["content"])
        prompt = shown["conversation"][-1]["content"]
        truth = [self._scores.get((prompt, shown[f"answer_{side}"]), 0) >= 0.5 for side in "ab"]
        verdict = _VERDICTS[self._judge.verdict(*truth, self._chance)]
        tokens = sum(len(message["content"]) for message in body["messages"]) / 4
        return {
            "response": f"VERDICT: {verdict}",
            "input_tokens": tokens,
            "output_tokens": _VERDICT_TOKENS,
            "score": 1,
        }

    def _message(self, row: Json) -> Json:
        if not (calls := _tool_calls(row)):
            return {"role": "assistant", "content": row["response"]}
        functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in calls]
        made = [{"id": uuid.uuid4().hex, "type": "function", "function": each} for each in functions]
        return {"role": "assistant", "content": None, "tool_calls": made}

    def _shown(self, row: Json) -> str:
        """An answer as the judge is shown it."""
        calls = [{"name": call["name"], "arguments": call["arguments"]} for call in _tool_calls(row)]
        return "\n".join(json.dumps(call, ensure_ascii=False) for call in calls) or row["response"]


def _tool_calls(row: Json) -> list[Json]:
    try:
        calls = [json.loads(line) for line in row["response"].splitlines()] if row.get("params") else []
    except ValueError:
        return []
    return (
        calls
        if all(isinstance(call, dict) and {"name", "arguments"} <= call.keys() for call in calls)
        else []
    )


@dataclass
class LearningGateway:
    replay: Replay
    service: Service
    session: aiohttp.ClientSession

    @property
    def monitor(self) -> QualityMonitor:
        return self.service.gateway.monitors["auto"]

    async def send(self, prompts: Sequence[str]) -> np.ndarray:
        """Each request's cost, the reference's cost, and the accuracy lost. It waits for any fit."""
        waiting, results = iter(prompts), []

        async def client() -> None:
            for prompt in waiting:
                results.append(await self._ask(prompt))

        await asyncio.gather(*(client() for _ in range(_AT_ONCE)))
        monitor = self.monitor
        await monitor.settle()
        while monitor.learner and (learning := monitor.ledger.learning):
            await monitor.learner.tick()
            if not learning.is_fit_due and monitor.learner.version == learning.version:
                break
            await asyncio.sleep(0.2)
            await monitor.settle()
        return np.array(results)

    async def _ask(self, prompt: str) -> tuple[float, float, float]:
        replay, row = self.replay, self.replay.prompts[prompt]
        body = json.loads(row.get("params") or "{}") | {"model": "auto", "user": prompt}
        body["messages"] = [{"role": "user", "content": row["prompt"]}]
        async with self.session.post("/v1/chat/completions", json=body) as reply:
            score, cost_usd = (
                replay.delivered[(await reply.json())["id"]],
                reply.headers["x-proberoute-cost-usd"],
            )
        theirs = replay.rows[prompt, replay.reference]
        return float(cost_usd), replay.cost_usd(replay.reference, theirs), theirs["score"] - score


@asynccontextmanager
async def learning(replay: Replay, rate: float) -> AsyncIterator[LearningGateway]:
    _spare_the_cpu()
    runner = web.ServerRunner(web.Server(replay.handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    place = {"base_url": f"http://127.0.0.1:{runner.addresses[0][1]}/v1", "context_window": 128_000}
    *backends, judge = [
        {"name": name, "model": name, "price": replay.prices[name], **place}
        for name in (*replay.models, "judge")
    ]
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        settings = {
            "backends": backends,
            "reference": replay.reference,
            "store": f"sqlite:///{folder}/learn.db",
        }
        # The cap is out of reach: weeks of traffic pass in minutes.
        settings["learn"] = {"rate": rate, "daily_cap_usd": 1e6, "judge": judge}
        service = Service([])
        service.switch(service.prepare(Setup.of(parse_config(settings, "the replay"))))
        server = uvicorn.Server(uvicorn_config(service))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with aiohttp.ClientSession(url, raise_for_status=True) as session:
                yield LearningGateway(replay, service, session)
        finally:
            server.should_exit = True
            await serving
            await service.aclose()
            await runner.cleanup()


def _spare_the_cpu() -> None:
    """The usual feature cache stands in for the encoder's work, and fits run in a thread."""

    async def fit(learner: Learner) -> None:
        log("fitted", result=await asyncio.to_thread(refit, learner.job))

    def predict(probe: Probe, texts: Sequence[str], instructions: Sequence[str] = ()) -> Any:
        return probe.predict_from_states(cached_states(probe.encoder, texts, probe.skim), texts, instructions)

    Probe.predict, Learner._fit = predict, fit
