"""Send a table's prompts through a real gateway, to backends that replay it and honour token limits."""

import asyncio
import json
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import numpy as np
import uvicorn
from aiohttp import web

from proberoute.lab.tables import Results
from proberoute.learn.features import cached_descriptors
from proberoute.probes.answers.structure import tool_calls
from proberoute.probes.prediction import Floats, Prediction
from proberoute.router.config import parse_config
from proberoute.router.router import Offer
from proberoute.server.process.serving import uvicorn_config
from proberoute.server.service import Service
from proberoute.server.setup import Setup

_AT_ONCE = 8


class ReplayingBackends:
    """A request names its row in `user`, and a reply its model in `id`."""

    def __init__(self, results: Results, offers: Sequence[Offer]) -> None:
        self.results, self.offers, self.bill_usd = results, offers, np.zeros(len(results))

    async def handle(self, request: web.BaseRequest) -> web.Response:
        body, results = await request.json(), self.results
        cell = row, model = int(body["user"]), results.models.index(body["model"])
        text, tokens = results.responses.text[cell], int(results.output_tokens[cell])
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or tokens
        if is_cut := tokens > limit:  # the thinking comes first, and then the words
            text, tokens = (text or "")[: max(len(text or "") - 4 * (tokens - limit), 0)], limit
        usage = {"prompt_tokens": int(results.input_tokens[cell]), "completion_tokens": tokens}
        self.bill_usd[row] += self.offers[model].price.text_usd(*usage.values())
        message = _message("An answer." if text is None else text, bool(body.get("tools")))
        finish = "length" if is_cut else "tool_calls" if "tool_calls" in message else "stop"
        envelope = {"id": f"{'cut' if is_cut else model}", "model": body["model"]}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return web.json_response({**envelope, "choices": [choice], "usage": usage})
        chunks = (
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
            {"choices": [], "usage": usage},
        )
        events = "".join(f"data: {json.dumps(envelope | chunk)}\n\n" for chunk in chunks)
        return web.Response(text=f"{events}data: [DONE]\n\n", content_type="text/event-stream")


def _message(text: str, has_tools: bool) -> dict[str, Any]:
    if not (has_tools and (calls := tool_calls(text))):
        return {"role": "assistant", "content": text}
    words = "\n".join(line for line in text.split("\n") if not tool_calls(line))
    functions = ({"name": each["name"], "arguments": json.dumps(each["arguments"])} for each in calls)
    listed = [
        {"index": at, "id": f"call_{at}", "type": "function", "function": each}
        for at, each in enumerate(functions)
    ]
    return {"role": "assistant", "content": words or None, "tool_calls": listed}


async def serve_table(
    probe: Path, results: Results, offers: Sequence[Offer], prediction: Prediction, streams: bool
) -> tuple[Floats, Floats]:
    """Each prompt's score, and what the backends billed for it, under default settings.

    Cached hidden states stand in for the encoder's work. An error or a cut answer scores nothing.
    """
    backends, score = ReplayingBackends(results, offers), np.zeros(len(results))
    rows = {
        key: row
        for row, key in enumerate(zip(results.prompts.texts, results.prompts.instructions, strict=True))
    }
    by_text = {text: row for (text, _), row in rows.items()}

    def predict(texts: Sequence[str], instructions: Sequence[str]) -> Prediction:
        return prediction.take(
            [rows.get(key, by_text[key[0]]) for key in zip(texts, instructions, strict=True)]
        )

    async def ask(session: aiohttp.ClientSession, waiting: list[int]) -> None:
        while waiting:
            row = waiting.pop()
            messages = results.prompts.messages[row] or [
                {"role": "user", "content": results.prompts.texts[row]}
            ]
            body = {**results.prompts.params[row], "model": "auto", "messages": messages}
            async with session.post(
                "/v1/chat/completions", json=body | {"user": str(row), "stream": streams}
            ) as reply:
                text = await reply.text()
            parts = [line[6:] for line in text.split("\n") if line.startswith("data: {")] or [text]
            ids = {json.loads(part).get("id", "error") for part in parts}
            if len(ids) == 1 and (model := ids.pop()).isdigit():
                score[row] = results.score[row, int(model)]

    runner = web.ServerRunner(web.Server(backends.handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        mock.patch("proberoute.probes.probe.describe", cached_descriptors),
    ):
        entries = [
            {"name": each.name, "model": each.name, "base_url": url, "price": each.price.model_dump()}
            for each in offers
        ]
        settings = {"probe": str(probe), "backends": entries, "store": f"sqlite:///{folder}/replay.db"}
        service = Service([])
        service.switch(service.prepare(Setup.of(parse_config(settings, "the replay")), predict))
        server = uvicorn.Server(uvicorn_config(service))
        serving, waiting = asyncio.create_task(server.serve([listener])), list(range(len(results)))
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
                await asyncio.gather(*(ask(session, waiting) for _ in range(_AT_ONCE)))
        finally:
            server.should_exit = True
            await serving
            await service.aclose()
            await runner.cleanup()
    return score, backends.bill_usd
