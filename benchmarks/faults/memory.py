"""Send a real gateway what takes the most memory, at its default limits, on Linux.

OMP_NUM_THREADS=1 python -m benchmarks.faults.memory [--only WORD] [--probe FOLDER]

Each case gets a new gateway. The table has its peak resident memory, the longest wait of a small request sent
meanwhile, and the status of a 40 MB body sent afterwards, which shows whether the memory for bodies was given
back. The exit status is 1 if a peak is over 2 GB, or that body or a small request is not answered.
A gateway cannot take more than 3 GB here, so one that would shows 500s or dies instead.
"""

import argparse
import asyncio
import gzip
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

from benchmarks.faults.site import KEY, Program
from benchmarks.faults.stand_ins import serve

MB = 2**20
MOST_MB = 2048
_PIECE = MB // 4
_THINKING_S = 3  # before the backend answers a large request, so that they are all in flight together
_USAGE = b'"usage":{"prompt_tokens":20,"completion_tokens":5}'
_OPENING = b'{"choices":[{"index":0,"finish_reason":"stop","message":{"role":"assistant","content":"'
_EVENT = b'data: {"choices":[{"index":0,"delta":{"%b":"'
_LAST_EVENTS = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


@dataclass(frozen=True)
class Reply:
    opening: bytes
    filling: bytes = b"a"
    size_mb: int = 0
    closing: bytes = b'"}}],%b}' % _USAGE
    status: int = 200


# A request picks one by its x-request-id.
REPLIES = {
    "usual": Reply(_OPENING + b"Hello"),
    "text": Reply(_OPENING, size_mb=60),
    "endless": Reply(_OPENING, size_mb=1000),
    "objects": Reply(_OPENING + b'Hello"},"logprobs":[', b"{},", 60, b"{}]}]}"),
    "error": Reply(b'{"error":{"message":"', size_mb=60, closing=b'"}}', status=500),
    "event": Reply(_EVENT % b"content", size_mb=300, closing=b'"}}]}\n\n' + _LAST_EVENTS),
    "reasoning": Reply(b": open\n\n", _EVENT % b"reasoning" + b"a" * 50_000 + b'"}}]}\n\n', 60, _LAST_EVENTS),
}


def chat(content: bytes = b'"What is 2 + 2?"', extra: bytes = b"0", model: bytes = b"auto") -> bytes:
    return b'{"model":"%b","messages":[{"role":"user","content":%b}],"extra":%b}' % (model, content, extra)


def array(value: bytes, size_mb: float) -> bytes:
    return b"[" + (value + b",") * int(size_mb * MB / (len(value) + 1)) + value + b"]"


def text(piece: str, size_mb: int, ending: str = "") -> bytes:
    return b'"%b%b"' % (piece.encode() * (size_mb * MB // len(piece.encode())), ending.encode())


def image(size_mb: int) -> bytes:
    part = b'{"type":"image_url","image_url":{"url":"data:image/png;base64,%b"}}' % (b"A" * size_mb * MB)
    return chat(b'[{"type":"text","text":"What is this?"},%b]' % part)


def turns(count: int) -> bytes:
    return b'{"model":"auto","messages":[%b]}' % b",".join([b'{"role":"user","content":"Hi"}'] * count)


def streamed() -> bytes:
    return chat()[:-1] + b',"stream":true}'


@dataclass(frozen=True)
class Load:
    clients: int
    body: Callable[[], bytes]
    is_gzipped: bool = False
    reply: str = "usual"
    stall_s: float = 0  # before the body's last piece
    has_length: bool = True


LOADS = {
    "nothing large": Load(1, chat, stall_s=3),
    "3 x 60 MB of {}, gzipped": Load(3, lambda: chat(extra=array(b"{}", 60)), is_gzipped=True),
    "80 x a 20 MB image": Load(80, lambda: image(20)),
    "20 MB of short turns": Load(1, lambda: turns(650_000)),
    "20 x 130,000 short turns": Load(20, lambda: turns(130_000)),
    "3 x 60 MB of arrays, gzipped": Load(3, lambda: chat(extra=array(b"[[]]", 60)), is_gzipped=True),
    "3 x 60 MB of short strings": Load(3, lambda: chat(extra=array(b'"ab"', 60))),
    "120 x 190,000 empty objects": Load(120, lambda: chat(extra=array(b"{}", 0.54))),
    # One emoji makes Python keep a whole string at four bytes a character.
    "12 x 60 MB of text with one emoji": Load(12, lambda: chat(text("word ", 60, "🙂"))),
    "12 x the same, escaped": Load(12, lambda: chat(text("word ", 60, r"\ud83d\ude42"))),
    "12 x 60 MB of emoji-laden text": Load(12, lambda: chat(text("so 🙂 ", 60))),
    "60 x 60 MB of text, gzipped": Load(60, lambda: chat(text("word ", 60)), is_gzipped=True),
    "100 slow uploads of 30 MB": Load(100, lambda: image(30), stall_s=5),
    "100 slow uploads with no length": Load(100, lambda: image(30), stall_s=5, has_length=False),
    "40 replies of 60 MB": Load(40, chat, reply="text"),
    "3 replies of 1 GB": Load(3, chat, reply="endless"),
    "3 replies of 60 MB of {}": Load(3, chat, reply="objects"),
    "40 error replies of 60 MB": Load(40, chat, reply="error"),
    "10 replies with a 300 MB event": Load(10, streamed, reply="event"),
    "40 replies with 60 MB of reasoning": Load(40, streamed, reply="reasoning"),
}


async def backend(request: web.BaseRequest) -> web.StreamResponse:
    size = sum([len(piece) async for piece in request.content.iter_any()])
    await asyncio.sleep(_THINKING_S if size > MB else 0)
    reply = REPLIES[request.headers.get("x-request-id", "usual")]
    response = web.StreamResponse(status=reply.status)
    response.content_type = "application/json" if reply.opening.startswith(b"{") else "text/event-stream"
    piece = reply.filling * (_PIECE // len(reply.filling))
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(reply.opening)
        for _ in range(reply.size_mb * MB // _PIECE):
            await response.write(piece)
            await asyncio.sleep(0)  # or a small request would wait here, not in the gateway
        await response.write_eof(reply.closing)
    return response


async def send(session: aiohttp.ClientSession, load: Load, body: bytes) -> str:
    """The reply's status, or how the connection failed."""

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _PIECE):
            await asyncio.sleep(load.stall_s if start + _PIECE >= len(body) else 0)
            yield body[start : start + _PIECE]

    headers = {"content-type": "application/json", "x-api-key": KEY, "x-request-id": load.reply}
    headers |= {"content-length": str(len(body))} if load.has_length else {}
    headers |= {"content-encoding": "gzip"} if load.is_gzipped else {}
    try:
        async with session.post("/v1/chat/completions", data=pieces(), headers=headers) as response:
            async for _ in response.content.iter_any():
                pass
            return str(response.status)
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__


def peak_mb(gateway: Program) -> float | None:
    """None if the gateway has died."""
    with suppress(psutil.NoSuchProcess, OSError, IndexError):
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in gateway.family]
        return max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) / 1024
    return None


async def measure(name: str, load: Load, gateway: Program) -> bool:
    body = gzip.compress(load.body(), 1) if load.is_gzipped else load.body()
    small, plain = chat(model=b"cheap"), Load(1, chat)
    async with aiohttp.ClientSession(gateway.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await send(session, plain, chat())
        large = asyncio.gather(*(send(session, load, body) for _ in range(load.clients)))
        longest_s, unanswered = 0.0, 0
        while not large.done():
            began = time.monotonic()
            unanswered += await send(session, plain, small) != "200"
            longest_s = max(longest_s, time.monotonic() - began)
            await asyncio.sleep(0.02)
        peak = peak_mb(gateway)
        afterwards = await send(session, plain, image(40))
    statuses = ", ".join(f"{count} x {status}" for status, count in sorted(Counter(large.result()).items()))
    shown = "died" if peak is None else f"{peak:,.0f}"
    print(f"| {name} | {shown} | {longest_s:.2f} | {unanswered} | {statuses} | {afterwards} |", flush=True)
    return peak is not None and peak <= MOST_MB and not unanswered and afterwards == "200"


async def measure_all(only: str, probe: str | None, folder: Path) -> bool:
    async with AsyncExitStack() as stack:
        await (stand_in := Program("benchmarks.faults.memory", "--backend-port")).start()
        stack.push_async_callback(stand_in.kill)
        backends = [
            {"name": name, "base_url": f"{stand_in.url}/v1", "model": name, "price": price}
            for name, price in [
                ("cheap", {"input": 0.2, "output": 0.8}),
                ("strong", {"input": 5, "output": 30}),
            ]
        ]
        settings = {"probe": probe, "backends": backends, "store": "sqlite:///s.db"}
        (config := folder / "router.yaml").write_text(json.dumps(settings))
        print("| case | peak MB | longest stall, s | small requests failed | statuses | 40 MB afterwards |")
        print("|---|---|---|---|---|---|")
        passed = []
        for name in (name for name in LOADS if only in name):
            await (gateway := Program("proberoute", "serve", "--config", config, "--port")).start()
            try:
                passed.append(await measure(name, LOADS[name], gateway))
            finally:
                await gateway.kill()
        return bool(passed) and all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose names have this in them")
    parser.add_argument(
        "--probe", type=os.path.abspath, help="with heads named cheap and strong; default: the starter"
    )
    parser.add_argument("--backend-port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.backend_port:
        uvloop.run(serve(backend, arguments.backend_port))
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if uvloop.run(measure_all(arguments.only, arguments.probe, Path(folder))) else 1)


if __name__ == "__main__":
    main()
