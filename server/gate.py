"""Who may call the gateway, and how much."""

import hashlib
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address

from proberoute.backends.errors import HttpError
from proberoute.router.config import Limits
from proberoute.router.known import is_loopback
from proberoute.server.exchange import Exchange

KEYS_VARIABLE = "PROBEROUTE_API_KEYS"
DOCS_FILES = "/docs/files"
_OPEN_PATHS = ("/healthz", "/readyz", "/docs", "/openapi.json")
_PROXY_HEADERS = frozenset({"forwarded", "x-forwarded-for", "x-real-ip"})
_BYTES_A_REQUEST = 48 * 2**10  # its sockets, tasks and buffers, before any body


def key_digests(keys: Iterable[str]) -> list[str]:
    return [_digest(key.encode()) for key in keys]


def client_keys() -> list[str]:
    return [key.strip() for key in os.environ.get(KEYS_VARIABLE, "").split(",") if key.strip()]


def is_open_to(exchange: Exchange) -> bool:
    """Whether it needs no key. Metrics show the spend, so they are open only to a scraper next door."""
    if exchange.path != "/metrics":
        return exchange.path in _OPEN_PATHS or exchange.path.startswith(DOCS_FILES)
    return _PROXY_HEADERS.isdisjoint(exchange.headers) and not ip_address(exchange.peer).is_global


class Allowance:
    """A token bucket that holds one minute's requests."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._left = float(per_minute)
        self._updated = time.monotonic()

    def spend(self) -> None:
        now = time.monotonic()
        self._left = min(self._left + (now - self._updated) * self._per_minute / 60, self._per_minute)
        self._updated = now
        if self._left < 1:
            wait_s = math.ceil((1 - self._left) * 60 / self._per_minute)
            message = f"this key is over the gateway's limits.requests_per_minute, {self._per_minute}"
            raise HttpError(429, "rate_limit_exceeded", message, headers=[(b"retry-after", b"%d" % wait_s)])
        self._left -= 1


class Gate:
    def __init__(self, keys: Iterable[str], limits: Limits) -> None:
        # Looking up a digest takes a time that says nothing about the key.
        self._digests = set(key_digests(keys))
        self._allowances = {client: Allowance(limits.requests_per_minute) for client in self._digests or [""]}
        self._max_in_flight = limits.max_in_flight
        self.in_flight = 0

    def refuse_other_sites(self, exchange: Exchange) -> None:
        """Without client keys, any page open in the user's browser could reach a loopback port."""
        if self._digests:
            return
        headers = exchange.headers
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        is_our_page = headers.get("origin", f"http://{host}").lower() == f"http://{host}"
        is_our_page &= headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        is_a_visit = exchange.method == "GET" and headers.get("sec-fetch-dest") == "document"
        if not is_loopback(name):  # a page whose own name was made to point here
            sign = "a Host header other than localhost"
        elif not (is_our_page or (is_a_visit and exchange.path in _OPEN_PATHS)):
            sign = "requests from other sites' pages"
        elif headers.get("content-type", "").lower().startswith("text/plain"):
            sign = "text/plain, which web pages can send; use application/json"
        else:
            return
        raise HttpError(403, "browser_refused", f"without {KEYS_VARIABLE} set, this gateway refuses {sign}")

    @contextmanager
    def admitting(self, exchange: Exchange) -> Iterator[None]:
        if self._digests:
            exchange.client = self._identify(exchange.headers)
        self._allowances[exchange.client].spend()
        if self.in_flight >= self._max_in_flight:
            message = f"{self._max_in_flight} requests are in flight, the gateway's limits.max_in_flight"
            raise HttpError(503, "overloaded", message, headers=[(b"retry-after", b"1")])
        exchange.memory.take(_BYTES_A_REQUEST)
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def _identify(self, headers: dict[str, str]) -> str:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (
            bearer if scheme.lower() == "bearer" else "",
            headers.get("x-api-key"),
            headers.get("api-key"),
        ):
            if key and (digest := _digest(key.strip().encode("latin-1"))) in self._digests:
                return digest
        message = f"send one of the gateway's {KEYS_VARIABLE} as a bearer token, x-api-key or api-key"
        raise HttpError(401, "invalid_api_key", message, headers=[(b"www-authenticate", b"Bearer")])


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
