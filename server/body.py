"""Read a request's body within the limits on its size, its nesting, and the memory of all bodies together."""

import asyncio
import io
import json
import math
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from proberoute.backends.client import Json
from proberoute.backends.errors import HttpError
from proberoute.backends.memory import (
    LARGE_BYTES,
    character_bytes,
    most_values,
    parsed_bytes,
    weight_of,
    work_on,
)
from proberoute.router.config import Limits
from proberoute.server.exchange import Exchange

Result = TypeVar("Result")

MAX_VALUES = 400_000  # parsing holds up every other request, for about a tenth of a second at this size
_PIECE_BYTES = 2**20


async def read_body(exchange: Exchange, limits: Limits) -> bytes:
    encoding = exchange.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        message = f"content-encoding {encoding[:40]!r} is not supported; use gzip"
        raise HttpError(415, "unsupported_encoding", message)
    body = _Body(exchange, limits)
    body.check_size(int(exchange.headers.get("content-length", 0)))
    if encoding == "identity":
        async for chunk in exchange.chunks():
            body.add(chunk)
    else:
        await _inflate(exchange, body)
    return body.buffer.getvalue()


async def read_json(exchange: Exchange, limits: Limits, then: Callable[[Json, int], Result]) -> Result:
    """What `then` makes of the body and its size. For a large body it runs in a thread, as parsing does."""
    raw = await read_body(exchange, limits)
    exchange.memory.take(
        await work_on(len(raw), lambda: _weigh(raw)) if len(raw) > LARGE_BYTES else weight_of(raw)
    )
    return await work_on(len(raw), lambda: then(_parse(raw, limits), len(raw)))


class _Body:
    def __init__(self, exchange: Exchange, limits: Limits) -> None:
        self._memory, self._max_mb = exchange.memory, limits.max_body_mb
        self.buffer = io.BytesIO()  # it grows in place, and gives its bytes with no copy

    def add(self, piece: bytes) -> None:
        self.check_size(self.buffer.tell() + len(piece))
        self._memory.take(2 * len(piece))  # once as it came, and once on its way to a backend
        self.buffer.write(piece)

    def check_size(self, size: int) -> None:
        if size > self._max_mb * 2**20:
            message = f"the request body is over {self._max_mb:g} MB, the gateway's limits.max_body_mb"
            raise HttpError(413, "request_too_large", message)


async def _inflate(exchange: Exchange, body: _Body) -> None:
    inflater, sent = zlib.decompressobj(zlib.MAX_WBITS | 32), 0  # gzip or zlib, told by the header
    try:
        async for chunk in exchange.chunks():
            body.check_size(sent := sent + len(chunk))
            while piece := inflater.decompress(inflater.unconsumed_tail + chunk, _PIECE_BYTES):
                body.add(piece)
                chunk = b""
                await asyncio.sleep(0)  # a small chunk can hold a thousand times its size
            if inflater.unused_data:
                break
    except zlib.error as error:
        raise HttpError(400, "invalid_encoding", f"the body cannot be decompressed: {error}") from None
    if not inflater.eof or inflater.unused_data:
        raise HttpError(
            400, "invalid_encoding", "the compressed body is cut short, or has bytes after its end"
        )


def _weigh(raw: bytes) -> int:
    """The memory that a large body will take. It is counted a piece at a time, so other threads can run."""
    values, width = 0, 1
    in_string, carried = False, b""
    for start in range(0, len(raw), LARGE_BYTES):
        piece = (carried + raw[start : start + LARGE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" * piece.endswith(b"\\")
        parts = piece.split(b'"')
        values += most_values(b"".join(parts[in_string::2]))
        in_string ^= len(parts) % 2 == 0
        width = max(width, character_bytes(piece))
        if values > MAX_VALUES:
            raise HttpError(
                413, "request_too_large", f"the request body holds over {MAX_VALUES:,} JSON values"
            )
    return parsed_bytes(len(raw), values, width)


def _parse(raw: bytes, limits: Limits) -> Json:
    too_deep = f"the body is nested more than {limits.max_nesting} deep, the gateway's limits.max_nesting"
    try:
        body = _DECODER.decode(raw.decode("utf-8-sig"))
    except RecursionError:
        raise HttpError(400, "too_deep", too_deep) from None
    except ValueError as error:
        raise HttpError(400, "invalid_json", f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "invalid_json", "the body must be a JSON object")
    if _is_deeper(body, limits.max_nesting):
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
