"""The embedded models' process: an HTTP endpoint. Its one line of output is "ready", or why it is not."""

import asyncio
import json
import os
import socket
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from proberoute.backends.embedded import CONTEXT_WINDOW
from proberoute.backends.embedded.answer import ChatRequest, EmbeddedAnswer
from proberoute.backends.embedded.model import Batcher, ChatModel
from proberoute.backends.errors import HttpError
from proberoute.probes.errors import ProberouteError, describe_invalid

MAX_BODY_BYTES = 1 << 20  # some thirty times what the context window holds
MAX_WAITING = 1024
_CLIENT_LEFT = 499


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        with redirect_stdout(sys.stderr):
            models = {name: ChatModel(Path(folder)) for name, folder in json.loads(sys.argv[1]).items()}
    except ProberouteError as error:
        print(error)
        return
    config = uvicorn.Config(create_app(models), log_level="error", timeout_keep_alive=75)
    print("ready", flush=True)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])


def create_app(models: Mapping[str, ChatModel]) -> FastAPI:
    handled = HttpError, ClientDisconnect, Exception  # the last is also logged
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(handled, _error_reply))
    thread = ThreadPoolExecutor(1)  # the models take turns, as one step already uses every core
    batchers = {name: Batcher(model, thread) for name, model in models.items()}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        about = {"object": "model", "created": 0, "owned_by": "proberoute", "max_model_len": CONTEXT_WINDOW}
        return {"object": "list", "data": [{"id": name, **about} for name in models]}

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        request = await _read_request(http)
        answer = await _start_answer(request, batchers)
        if request.stream:
            return StreamingResponse(answer.events(), media_type="text/event-stream")
        whole, leaving = asyncio.create_task(answer.whole()), asyncio.ensure_future(http.receive())
        done, pending = await asyncio.wait([whole, leaving], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return JSONResponse(whole.result()) if whole in done else Response(status_code=_CLIENT_LEFT)

    return app


async def _read_request(http: Request) -> ChatRequest:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise _too_long(f"over {MAX_BODY_BYTES:,} bytes")
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        raise HttpError(400, "invalid_request", describe_invalid(error)) from error


async def _start_answer(request: ChatRequest, batchers: Mapping[str, Batcher]) -> EmbeddedAnswer:
    if (batcher := batchers.get(request.model)) is None:
        raise HttpError(404, "model_not_found", f"no such model; this server has {' and '.join(batchers)}")
    if len(batcher.unfinished) >= MAX_WAITING:
        raise HttpError(429, "rate_limit_exceeded", f"{MAX_WAITING} requests are already waiting")
    prompt = await asyncio.to_thread(batcher.model.render, [one.for_template() for one in request.messages])
    if len(prompt) >= CONTEXT_WINDOW:
        raise _too_long(f"{len(prompt):,} tokens")
    return EmbeddedAnswer(request, batcher, prompt)


def _too_long(size: str) -> HttpError:
    message = f"the request is {size}, and this model's maximum context length is {CONTEXT_WINDOW} tokens"
    return HttpError(400, "context_length_exceeded", message)


async def _error_reply(_: Request, error: Exception) -> Response:
    if not isinstance(error, HttpError):
        error = HttpError(500, "model_failed", f"the model failed: {type(error).__name__}")
    return JSONResponse({"error": error.as_object()}, error.status)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
