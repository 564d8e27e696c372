"""The gateway's peers, each a process that can be killed.

python -m benchmarks.faults.stand_ins backend RESULTS PORT     answers and judges from the table
python -m benchmarks.faults.stand_ins encoder PROBE PORT       the real encoder, behind vLLM's /pooling
"""

import asyncio
import json
import os
import sys
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from aiohttp import web

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

TICKET = " Ticket "  # a number follows, which makes every prompt new to the encoder
ENDLESS = "Never stop."
_CHUNKS, _PAUSE_S = 8, 0.04


def read_answers(results: Path) -> dict[tuple[str, str], tuple[str, float]]:
    """Each model's response to each prompt, and its score."""
    import polars as pl

    rows = pl.read_parquet(results).select("model", "prompt", "response", "score").drop_nulls().rows()
    return {(model, prompt): (response.strip(), score) for model, prompt, response, score in rows}


def backend(results: Path) -> Handler:
    answers = read_answers(results)
    scores = dict(answers.values())

    def verdict(question: str) -> str:
        pair = json.loads(question)
        a, b = (scores.get(pair[name].strip(), 0) for name in ("answer_a", "answer_b"))
        return "VERDICT: " + ("BOTH" if a and b else "A" if a else "B" if b else "NEITHER")

    async def complete(request: web.BaseRequest) -> web.StreamResponse:
        body = await request.json()
        prompt = body["messages"][-1]["content"]
        is_judging = prompt.startswith("{")
        text = (
            verdict(prompt)
            if is_judging
            else answers.get((body["model"], prompt.partition(TICKET)[0]), [""])[0]
        )
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": len(text) // 4}
        # A spot check's calls are the gateway's own, and have no ticket.
        call = {"id": uuid.uuid4().hex, "ticket": request.headers.get("x-request-id"), "model": body["model"]}
        _print(call)
        response = web.StreamResponse()
        if body.get("stream"):
            response.content_type = "text/event-stream"
            await response.prepare(request)
            while prompt == ENDLESS:
                await response.write(_event(call, {"content": "more " * 10_000}))
            for piece in np.array_split(list(text), _CHUNKS):
                await response.write(_event(call, {"content": "".join(piece)}))
                await asyncio.sleep(_PAUSE_S)
            last = _event(call, {}, "stop") + _event(call, None, usage=usage) + b"data: [DONE]\n\n"
        else:
            await asyncio.sleep(_CHUNKS * _PAUSE_S)
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            last = json.dumps({"id": call["id"], "choices": [choice], "usage": usage}).encode()
            response.content_type = "application/json"
            await response.prepare(request)
        await response.write_eof(last)
        _print(call | usage)
        return response

    return complete


def encoder(folder: Path) -> Handler:
    from proberoute.probes.encoder import unit_scales
    from proberoute.probes.folder import load_probe

    engine = load_probe(folder).encoder.engine

    async def pool(request: web.BaseRequest) -> web.StreamResponse:
        batch = engine.run((await request.json())["input"])
        tokens = [(states * unit_scales(states)[..., None]).swapaxes(0, 1) for states in batch]
        body = np.concatenate(tokens).astype("<f2").tobytes()
        return web.Response(body=body, content_type="application/octet-stream")

    return pool


def _event(call: dict[str, Any], delta: object, finish: str | None = None, **fields: object) -> bytes:
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return f"data: {json.dumps({'id': call['id'], 'choices': choices, **fields})}\n\n".encode()


def _print(call: dict[str, Any]) -> None:
    os.write(1, json.dumps(call).encode() + b"\n")  # unbuffered, so a kill loses none


async def serve(handler: Handler, port: int) -> None:
    runner = web.ServerRunner(web.Server(handler, access_log=None, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    kind, path, port = sys.argv[1:]
    uvloop.run(serve({"backend": backend, "encoder": encoder}[kind](Path(path)), int(port)))
