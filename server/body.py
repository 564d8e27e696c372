"""Read a request's body within the limits on size and nesting."""

import asyncio
import json
import math
import zlib
from typing import Any

from proberoute.router.config import Limits
from proberoute.server.errors import HttpError
from proberoute.server.exchange import Exchange, too_large


async def read_body(exchange: Exchange, limits: Limits) -> bytes:
    encoding = exchange.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise HttpError(
            415, "unsupported_encoding", f"content-encoding {encoding[:40]!r} is not supported; use gzip"
        )
    max_bytes = int(limits.max_body_mb * 2**20)
    body = await exchange.read(max_bytes)
    return body if encoding == "identity" else await asyncio.to_thread(_inflate, body, max_bytes)


def parse_body(raw: bytes, limits: Limits) -> dict[str, Any]:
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


def _is_deeper(body: dict[str, Any], limit: int) -> bool:
    level: list[Any] = [body]
    for _ in range(limit):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True


def _inflate(data: bytes, max_bytes: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib, told by the header
    try:
        body = inflater.decompress(data, max_bytes + 1)
    except zlib.error as error:
        raise HttpError(400, "invalid_encoding", f"the body cannot be decompressed: {error}") from None
    if len(body) > max_bytes:
        raise too_large(max_bytes)
    if not inflater.eof or inflater.unused_data:
        raise HttpError(
            400, "invalid_encoding", "the compressed body is cut short, or has bytes after its end"
        )
    return body
