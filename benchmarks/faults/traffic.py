"""Clients that keep coming at a fixed rate, whatever becomes of the earlier ones."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.faults.site import KEY, LEARNER_KEY, Site
from benchmarks.faults.stand_ins import ENDLESS, TICKET

HUNG_AFTER_S = 120
_tickets = itertools.count(1)
_LAST_EVENTS = {
    "/chat/completions": b"data: [DONE]\n\n",
    "/messages": b"event: message_stop\n",
    "/responses": b"event: response.completed\n",
}


@dataclass
class Sent:
    ticket: str
    key: str
    path: str
    streams: bool
    # Else: whole, refused (as overloaded), failed (it was told so), or cut (its connection broke).
    result: str = "hung"
    request_id: str | None = None
    reason: str | None = None
    seconds: float = 0
    ended_at: float = 0
    score: float | None = None  # once the gateway has acknowledged it


class Traffic:
    def __init__(self, site: Site, session: aiohttp.ClientSession, prompts: list[str]) -> None:
        self.sent: list[Sent] = []
        self._site, self._session, self._prompts, self._chance = site, session, prompts, random.Random(0)

    @asynccontextmanager
    async def flowing(self, per_s: float) -> AsyncIterator[None]:
        async def arrive() -> None:
            due = time.monotonic()
            while True:
                clients.create_task(self._client())
                due += self._chance.expovariate(per_s)
                await asyncio.sleep(due - time.monotonic())

        async with asyncio.TaskGroup() as clients:
            arrivals = clients.create_task(arrive())
            yield
            arrivals.cancel()

    async def route(self) -> None:
        async with self._post("/route", self._body("/chat/completions", str(next(_tickets))), KEY) as reply:
            assert (await reply.json())["candidates"]

    async def metrics(self) -> Counter[str]:
        """Each family's sum, and each of its sums by one label, as `name:value`."""
        async with self._session.get(f"{self._site.gateway.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        sums: Counter[str] = Counter()
        for sample in (sample for family in families for sample in family.samples):
            for suffix in ("", *(f":{value}" for value in sample.labels.values())):
                sums[sample.name.removeprefix("proberoute_") + suffix] += sample.value  # type: ignore[assignment]
        return sums

    async def _client(self) -> None:
        key, path = self._chance.choice([KEY, LEARNER_KEY]), self._chance.choice(list(_LAST_EVENTS))
        sent, started = Sent(str(next(_tickets)), key, path, self._chance.random() < 0.5), time.monotonic()
        self.sent.append(sent)
        with suppress(TimeoutError):
            async with asyncio.timeout(HUNG_AFTER_S):
                try:
                    await self._ask(sent)
                except aiohttp.ClientError:
                    sent.result = "cut"
        sent.ended_at, sent.seconds = time.monotonic(), time.monotonic() - started
        if sent.result == "whole" and self._chance.random() < 0.2:
            score = self._chance.choice([0, 1])
            with suppress(aiohttp.ClientError):
                async with self._post("/feedback", {"id": sent.request_id, "score": score}, key) as reply:
                    sent.score = score if reply.status == 200 else None

    async def _ask(self, sent: Sent) -> None:
        body = self._body(sent.path, sent.ticket) | {"stream": sent.streams}
        async with self._post(sent.path, body, sent.key, sent.ticket) as reply:
            sent.request_id = reply.headers["x-proberoute-request-id"]
            sent.reason = reply.headers.get("x-proberoute-reason")
            content = await reply.read()
        is_whole = _LAST_EVENTS[sent.path] in content if sent.streams else reply.status == 200
        assert is_whole != (b'"error":{' in content), content[-300:]
        sent.result = "whole" if is_whole else "refused" if b'"overloaded"' in content else "failed"

    def _body(self, path: str, ticket: str) -> dict[str, object]:
        prompt = self._chance.choice(self._prompts) + TICKET + ticket
        if path == "/responses":
            return {"model": "auto", "input": prompt, "store": False}
        return {"model": "auto", "messages": [{"role": "user", "content": prompt}], "max_tokens": 2000}

    def _post(self, path: str, body: object, key: str, ticket: str = ""):  # type: ignore[no-untyped-def]
        headers = {"authorization": f"Bearer {key}", "x-request-id": ticket}
        return self._session.post(f"{self._site.gateway.url}/v1{path}", json=body, headers=headers)


async def seconds_until_dropped(port: int, habit: str) -> float | None:
    """Be a client with one of SLOW_HABITS. None: the gateway put up with it for HUNG_AFTER_S."""
    opening, trickle = SLOW_HABITS[habit]
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    ours, started = writer.get_extra_info("sockname"), time.monotonic()
    writer.write(opening)
    try:
        while time.monotonic() - started < HUNG_AFTER_S:
            await asyncio.sleep(2)
            if not _is_established(port, ours[1]):
                return time.monotonic() - started
            writer.write(trickle)
        return None
    finally:
        writer.transport.abort()


def _is_established(port: int, peer_port: int) -> bool:
    """At the gateway's end. A client that does not read would never learn of it."""
    with open("/proc/net/tcp") as table:  # noqa: PTH123
        return f"0100007F:{port:04X} 0100007F:{peer_port:04X} 01" in table.read()


def _head(length: int) -> bytes:
    lines = "POST /v1/chat/completions HTTP/1.1", "host: localhost", f"x-api-key: {KEY}", "x-request-id: slow"
    return "\r\n".join([*lines, f"content-length: {length}", "", ""]).encode()


_ENDLESS = b'{"model":"cheap","stream":true,"messages":[{"role":"user","content":"%s"}]}' % ENDLESS.encode()
SLOW_HABITS = {  # what it sends at first, and then every two seconds
    "sends nothing": (b"", b""),
    "trickles its headers": (b"POST /v1/route HTTP/1.1\r\nx-slow: ", b"a"),
    "trickles its body": (_head(10**6), b" "),
    "never reads its stream": (_head(len(_ENDLESS)) + _ENDLESS, b""),
}
