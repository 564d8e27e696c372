"""A backend on a real loopback socket, which does what a test tells it to and records what it was sent."""

import asyncio
import json
import threading
from dataclasses import dataclass

from aiohttp import web

from tests.server import replies

DIE = object()  # in a stream: drop the connection
HANG = object()  # in a stream: wait until the gateway hangs up


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


def answer(body, status=200, headers=None, after=None):
    async def reply(request):
        await _pause(after)
        if isinstance(body, bytes):
            return web.Response(body=body, status=status, headers=headers)
        return web.json_response(body, status=status, headers=headers)

    return reply


def failure(status, message="It failed", headers=None):
    return answer({"error": {"message": message, "type": "backend_error"}}, status, headers)


def stream(*steps):
    """Each step is bytes to send, seconds or a threading.Event to wait for, DIE or HANG."""

    async def reply(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is DIE:
                await asyncio.sleep(0.02)
                request.transport.abort()
            elif isinstance(step, bytes):
                await response.write(step)
                await asyncio.sleep(0.001)
            else:
                await _pause(step)
        return response

    return reply


async def drop_connection(request):
    request.transport.abort()
    return web.Response()


async def _pause(step):
    if isinstance(step, threading.Event):
        await asyncio.to_thread(step.wait, 20)
    elif step is not None:
        await asyncio.sleep(60 if step is HANG else step)


class MockBackend:
    """Answers with its own name, in the API that it was asked in, unless `will` says otherwise."""

    def __init__(self, name):
        self.name = name
        self.seen = []
        self.hung_up = threading.Event()
        self._next = []

    def will(self, *replies):
        self._next += replies

    async def start(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        path = request.path.removeprefix("/v1")
        seen = Seen(request.method, path, dict(request.query), headers, await request.content.read())
        self.seen.append(seen)
        try:
            return await (self._next.pop(0) if self._next else self._usual(seen))(request)
        except asyncio.CancelledError:
            self.hung_up.set()
            raise

    def _usual(self, seen):
        if seen.path not in replies.PLAIN:
            return answer({"served_by": self.name})
        if seen.body.get("stream"):
            return stream(*replies.STREAMED[seen.path](self.name))
        return answer(replies.PLAIN[seen.path](self.name))
