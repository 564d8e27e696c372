"""One HTTP request and its reply, at the level of ASGI.

A proxy must control two things that a framework hides: when the status is committed, and whether the client
is still there.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from starlette.types import Message, Receive, Scope, Send

from proberoute.backends.errors import Headers, HttpError
from proberoute.backends.memory import Memory, MemoryShare
from proberoute.engine.execute import ClientLeftError

UPLOAD_SILENCE_S = 60
SLOWEST_UPLOAD = 1000  # bytes a second, on average, after that first minute
JSON_TYPE = (b"content-type", b"application/json")
_BUFFERED_BYTES = 2**16  # of a reply, beyond which uvicorn waits for the client to read


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, memory: Memory) -> None:
        self._receive, self._send = receive, send
        self.arrived = time.monotonic()
        self.memory = MemoryShare(memory)
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix("/v1")
        self.query: str = scope["query_string"].decode("latin-1")
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if "anthropic-beta" in self.headers:  # it may come more than once
            betas = (value for name, value in scope["headers"] if name == b"anthropic-beta")
            self.headers["anthropic-beta"] = b",".join(betas).decode("latin-1")
        self.peer: str = (scope["client"] or ["::"])[0]  # unknown only if it has already left
        self.client = ""  # the digest of the client's key, or of its name
        self.key_name = ""  # only a named key has one
        self.key_route: str | None = None  # the route that its key is tied to
        self.request_id = "req_" + os.urandom(12).hex()
        self.notes: dict[str, str] = {}  # sent as x-proberoute-* headers
        self.status: int | None = None  # set once it is committed
        self.is_finished = False

    async def chunks(self) -> AsyncIterator[bytes]:
        """The request's body, as it arrives."""
        size, more = 0, True
        while more:
            behind_s = max(0, time.monotonic() - self.arrived - size / SLOWEST_UPLOAD)
            try:
                async with asyncio.timeout(UPLOAD_SILENCE_S - behind_s):
                    message = await self._receive()
            except TimeoutError:
                problem = (
                    f"the request body stopped arriving, or came at under {SLOWEST_UPLOAD} bytes a second"
                )
                raise HttpError(408, "upload_timeout", problem, headers=[(b"connection", b"close")]) from None
            if message["type"] == "http.disconnect":
                raise ClientLeftError
            size, more = size + len(message["body"]), message["more_body"]
            yield message["body"]

    @asynccontextmanager
    async def while_client_waits(self) -> AsyncIterator[None]:
        """Cancel the block, wherever it waits, when the client hangs up. Read the body first."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if not self.is_finished:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                # A block that never waits needs no watcher, and a task costs more than this does.
                watchers: list[asyncio.Handle | asyncio.Task[None]] = []
                soon = asyncio.get_running_loop().call_soon
                watchers.append(soon(lambda: watchers.append(asyncio.create_task(watch()))))
                try:
                    yield
                finally:
                    watchers.pop().cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientLeftError from None
            raise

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

    def write(self, data: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, data: bytes = b"") -> None:
        if len(data) > _BUFFERED_BYTES:  # so that it counts as this request's memory until it has been read
            await self.write(data)
            data = b""
        self.is_finished = True
        await self._send({"type": "http.response.body", "body": data})

    async def reply(self, status: int, body: bytes, headers: Headers) -> None:
        await self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.finish(body)

    async def reply_error(self, error: HttpError) -> None:
        await self.reply(error.status, error.as_body(self.path), [JSON_TYPE, *error.headers])
