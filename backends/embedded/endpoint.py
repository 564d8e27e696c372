"""The embedded models' HTTP endpoint."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from proberoute.backends.embedded import CONTEXT_WINDOW
from proberoute.backends.embedded.answer import EmbeddedAnswer
from proberoute.backends.embedded.batcher import MAX_WAITING, Batcher
from proberoute.backends.embedded.model import ChatModel
from proberoute.backends.embedded.request import DEFAULT_MAX_TOKENS, ChatRequest
from proberoute.probes.errors import describe_invalid

MAX_BODY_BYTES = 1 << 20  # some thirty times what the context window holds
_CLIENT_LEFT = 499


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message)
        self.code = code


def create_app(models: Mapping[str, ChatModel]) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _error_reply, Exception: _error_reply})
    thread = ThreadPoolExecutor(1)  # the models take turns, as one step already uses every core
    batchers = {name: Batcher(model, thread) for name, model in models.items()}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        about = {"object": "model", "created": 0, "owned_by": "proberoute", "max_model_len": CONTEXT_WINDOW}
        return {"object": "list", "data": [{"id": name, **about} for name in models]}

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        request = await _parse(http)
        answer = await _start_answer(request, batchers)
        if request.stream:
            return StreamingResponse(answer.events(), media_type="text/event-stream")
        whole, leaving = asyncio.create_task(answer.whole()), asyncio.ensure_future(http.receive())
        done, pending = await asyncio.wait([whole, leaving], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return JSONResponse(whole.result()) if whole in done else Response(status_code=_CLIENT_LEFT)

    return app


async def _parse(http: Request) -> ChatRequest:
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise _too_long(f"over {MAX_BODY_BYTES:,} bytes")
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        raise Refusal(400, describe_invalid(error)) from error
    except ClientDisconnect as error:
        raise Refusal(_CLIENT_LEFT, "the client left") from error


async def _start_answer(request: ChatRequest, batchers: Mapping[str, Batcher]) -> EmbeddedAnswer:
    batcher = batchers.get(request.model)
    if batcher is None:
        raise Refusal(404, f"no such model; this server has {' and '.join(batchers)}", "model_not_found")
    if batcher.unfinished >= MAX_WAITING:
        raise Refusal(429, f"{MAX_WAITING} requests are already waiting", "rate_limit_exceeded")
    prompt = await asyncio.to_thread(batcher.model.render, [one.for_template() for one in request.messages])
    room = CONTEXT_WINDOW - len(prompt)
    if room < 1:
        raise _too_long(f"{len(prompt):,} tokens")
    wanted = request.max_completion_tokens or request.max_tokens or DEFAULT_MAX_TOKENS
    return EmbeddedAnswer(request, batcher, prompt, min(wanted, room))


def _too_long(size: str) -> Refusal:
    message = f"the request is {size}, and this model's maximum context length is {CONTEXT_WINDOW} tokens"
    return Refusal(400, message, "context_length_exceeded")


async def _error_reply(_: Request, error: Exception) -> Response:
    status, message = 500, f"the model failed: {type(error).__name__}"
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "server_error" if status >= 500 else "invalid_request_error"
    fields = {"message": message, "type": kind, "param": None, "code": getattr(error, "code", None)}
    return JSONResponse({"error": fields}, status)
