"""One HTTP request and its reply, below the framework.

A proxy must control what a framework hides: how much of a body it reads, when the status is committed, and
whether the client is still there.
"""

import asyncio
import hashlib
import io
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.types import Message, Receive, Scope, Send

from proberoute.backends.client import Json
from proberoute.backends.errors import Headers, HttpError
from proberoute.backends.memory import Memory, MemoryShare, weight_of_body, work_on
from proberoute.engine.execute import ClientLeftError
from proberoute.router.config import Limits
from proberoute.server.process.connection import Connection

Result = TypeVar("Result")

UPLOAD_SILENCE_S = 60
SLOWEST_UPLOAD = 1000  # bytes a second, on average, after that first minute
JSON_TYPE = (b"content-type", b"application/json")
_BUFFERED_BYTES = 2**16  # of a reply, beyond which uvicorn waits for the client to read
_INFLATED_PIECE_BYTES = 2**20


class Exchange:
    client = ""  # the digest of the client's key, or of its name
    key_name = ""  # only a named key has one
    key_route: str | None = None  # the route that its key is tied to
    status: int | None = None  # set once it is committed

    def __init__(self, scope: Scope, receive: Receive, send: Send, memory: Memory, limits: Limits) -> None:
        self._receive, self._send, self._limits = receive, send, limits
        self.connection: Connection = scope["connection"]
        self.arrived = self.decided = time.monotonic()
        self.memory = MemoryShare(memory)
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix("/v1")
        self.query: str = scope["query_string"].decode("latin-1")
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if "anthropic-beta" in self.headers:  # it may come more than once
            betas = (value for name, value in scope["headers"] if name == b"anthropic-beta")
            self.headers["anthropic-beta"] = b",".join(betas).decode("latin-1")
        self.peer: str = (scope["client"] or ["::"])[0]  # unknown only if it has already left
        self.request_id = new_request_id()
        self.notes: dict[str, str] = {}  # sent as x-proberoute-* headers

    def accept(self) -> None:
        """It goes on to a backend, and will have a record."""
        self.request_id, self.decided = signed_id(self.request_id, self.client), time.monotonic()

    async def read_json(self, then: Callable[[Json, int], Result]) -> Result:
        """What `then` makes of the body and its size. For a large body, all this runs in a thread."""
        raw = await self.read_body()
        self.memory.take(await work_on(len(raw), lambda: weight_of_body(raw)))
        return await work_on(len(raw), lambda: then(_parse(raw, self._limits.max_nesting), len(raw)))

    async def read_body(self) -> bytes:
        encoding = self.headers.get("content-encoding", "").lower() or "identity"
        if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
            message = f"content-encoding {encoding[:40]!r} is not supported; use gzip"
            raise HttpError(415, "unsupported_encoding", message)
        self._check_size(int(self.headers.get("content-length", 0)))
        body = io.BytesIO()  # it grows in place, and gives its bytes with no copy
        inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib
        sent_bytes, has_more = 0, True
        while has_more and not (inflater and inflater.unused_data):
            chunk, has_more = await self._next_chunk(sent_bytes)
            self._check_size(sent_bytes := sent_bytes + len(chunk))
            for piece in _inflated(inflater, chunk) if inflater else [chunk]:
                self._check_size(body.tell() + len(piece))
                self.memory.take(2 * len(piece))  # once as it came, and once on its way to a backend
                body.write(piece)
                if inflater:  # a small chunk can hold a thousand times its size
                    await asyncio.sleep(0)
        if inflater and (inflater.unused_data or not inflater.eof):
            message = "the compressed body is cut short, or has bytes after its end"
            raise HttpError(400, "invalid_encoding", message)
        return body.getvalue()

    @contextmanager
    def while_client_waits(self) -> Iterator[None]:
        """End the block with a ClientLeftError, wherever it waits, when the client hangs up."""
        connection, task = self.connection, asyncio.current_task()
        assert task
        if connection.is_lost:
            raise ClientLeftError
        outer, connection.on_lost = connection.on_lost, task.cancel
        try:
            yield
        except asyncio.CancelledError:
            if not connection.is_lost:  # a shutdown
                raise
            task.uncancel()
            raise ClientLeftError from None
        finally:
            connection.on_lost = outer

    async def send(self, message: Message) -> None:
        """Every reply starts here, FastAPI's too, and so has our headers."""
        if message["type"] == "http.response.start":
            self.status, message["headers"] = message["status"], [*message["headers"], *self.note_headers()]
        await self._send(message)

    def note_headers(self) -> Headers:
        notes = {"request-id": self.request_id, **self.notes}
        return [(f"x-proberoute-{name}".encode(), value.encode()) for name, value in notes.items() if value]

    async def start(self, status: int, headers: Headers) -> None:
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def finish(self, data: bytes = b"") -> None:
        if len(data) > _BUFFERED_BYTES:  # so that it counts as this request's memory until it has been read
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            data = b""
        await self._send({"type": "http.response.body", "body": data})

    async def reply(self, status: int, body: bytes, headers: Headers) -> None:
        await self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.finish(body)

    async def reply_error(self, error: HttpError) -> None:
        await self.reply(error.status, error.as_body(self.path), [JSON_TYPE, *error.headers])

    async def _next_chunk(self, sent_bytes: int) -> tuple[bytes, bool]:
        """More of the body, and whether yet more will come."""
        behind_s = max(0, time.monotonic() - self.arrived - sent_bytes / SLOWEST_UPLOAD)
        try:
            async with asyncio.timeout(UPLOAD_SILENCE_S - behind_s):
                message = await self._receive()
        except TimeoutError:
            problem = f"the request body stopped arriving, or came at under {SLOWEST_UPLOAD} bytes a second"
            raise HttpError(408, "upload_timeout", problem, headers=[(b"connection", b"close")]) from None
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        return message["body"], message["more_body"]

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > (most_mb := self._limits.max_body_mb) * 2**20:
            message = f"the request body is over {most_mb:g} MB, the gateway's limits.max_body_mb"
            raise HttpError(413, "request_too_large", message)


def new_request_id() -> str:
    """It starts with the time, so the store's index grows at its end."""
    return f"req_{time.time_ns() // 10**6:012x}{os.urandom(6).hex()}"


def signed_id(request_id: str, client: str) -> str:
    """Its last digits tie it to a client key, so any replica can take feedback before its record exists."""
    return request_id + hashlib.blake2s((client + request_id).encode(), digest_size=4).hexdigest()


def _inflated(inflater: "zlib._Decompress", chunk: bytes) -> Iterator[bytes]:
    try:
        while piece := inflater.decompress(chunk, _INFLATED_PIECE_BYTES):
            yield piece
            chunk = inflater.unconsumed_tail
    except zlib.error as error:
        raise HttpError(400, "invalid_encoding", f"the body cannot be decompressed: {error}") from None


def _parse(raw: bytes, max_nesting: int) -> Json:
    too_deep = f"the body is nested more than {max_nesting} deep, the gateway's limits.max_nesting"
    try:
        body = _DECODER.decode(raw.decode("utf-8-sig"))
    except RecursionError:
        raise HttpError(400, "too_deep", too_deep) from None
    except ValueError as error:
        raise HttpError(400, "invalid_json", f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "invalid_json", "the body must be a JSON object")
    if _is_deeper(body, max_nesting):
        raise HttpError(400, "too_deep", too_deep)
    return body


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


# Unlike orjson, this keeps integers of any size and takes the half emoji that JavaScript's slice() leaves.
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _is_deeper(body: Json, limit: int) -> bool:
    level: list[Any] = [body]
    for _ in range(limit):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True
