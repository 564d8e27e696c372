"""A client's connection. Each request's scope holds it.

uvicorn's own waits for ever on a client that sends no request or reads no reply. And through ASGI, only a
task can write a chunk or learn of a hang-up, and waking one for each chunk is dear.
"""

import asyncio
import socket
import time
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

IDLE_S = 75  # longer than a load balancer's 60 s, so that it is the one to close
UNREAD_S = 60
MAX_HEADER_BYTES = 2**20
_USUAL_HEADER_BYTES, _ALL_HEADER_BYTES = 2**13, 2**26  # beyond the second, only the first is allowed


class Connection(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle  # for the next request's headers
    all_header_bytes = 0  # of every request whose headers are still arriving
    _header_bytes: int | None = None  # of the request whose headers are arriving
    on_lost: Callable[[], object] | None = None
    is_lost, wrote_at = False, 0.0

    def write(self, data: bytes) -> bool:
        """More of a reply that has started with no length. Returns whether there is room for more."""
        if data and not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.wrote_at = time.monotonic()
        return not self.flow.write_paused

    async def wait_for_room(self) -> None:
        await self.flow.drain()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(IDLE_S, transport.close)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux, which then times every write for us
            client = transport.get_extra_info("socket")
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(UNREAD_S * 1000))

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._end_headers()
        super().connection_lost(exc)
        self.is_lost = True
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            Connection.all_header_bytes += len(data)
            most = (
                MAX_HEADER_BYTES if Connection.all_header_bytes < _ALL_HEADER_BYTES else _USUAL_HEADER_BYTES
            )
            if self._header_bytes > most and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over {most // 2**10:,} kB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["connection"] = self  # type: ignore[typeddict-unknown-key]
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._deadline.cancel()
        self._end_headers()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.transport.is_closing():  # else another is pipelined
            self._deadline = self.loop.call_later(IDLE_S, self.transport.close)

    def _end_headers(self) -> None:
        Connection.all_header_bytes -= self._header_bytes or 0
        self._header_bytes = None
