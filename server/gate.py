"""Who may call the gateway, and how much."""

import hashlib
import math
import os
import struct
import sys
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from time import monotonic

from proberoute.backends.errors import HttpError
from proberoute.router.config import Limits
from proberoute.router.keys import KEYS_VARIABLE, ClientKey, digest_of
from proberoute.router.known import is_loopback
from proberoute.server.exchange import Exchange

if sys.platform != "win32":
    import fcntl

DOCS_FILES = "/docs/files"
PAGE_FILES = "/page/"
_OPEN_PATHS = ("/", "/healthz", "/readyz", "/docs", "/openapi.json")
_PROXY_HEADERS = frozenset({"forwarded", "x-forwarded-for", "x-real-ip"})
_USAGE_A_MINUTE = 600  # enough for fifty open pages
_BYTES_A_REQUEST = 48 * 2**10  # its sockets, tasks and buffers, before any body
_MOST_LAG_S, _BURST_S = 0.2, 5  # a worker that stays this late for this long lets fewer requests in
_ALWAYS_ROOM = 200  # requests. With fewer, the lag has another cause
_TIME, _NAME_BYTES = struct.Struct("d"), 64  # of a bucket in the workers' file


def is_open_to(exchange: Exchange) -> bool:
    """Whether it needs no key. Metrics show the spend, so they are open only to a scraper next door."""
    if exchange.path != "/metrics":
        return exchange.path in _OPEN_PATHS or exchange.path.startswith((DOCS_FILES, PAGE_FILES))
    return not is_proxied(exchange) and not ip_address(exchange.peer).is_global


def is_proxied(exchange: Exchange) -> bool:
    return not _PROXY_HEADERS.isdisjoint(exchange.headers)


class Gate:
    def __init__(self, keys: Sequence[ClientKey], needs_keys: bool, limits: Limits, rates: "Rates") -> None:
        # Looking up a digest takes a time that says nothing about the key.
        self._keys = {digest: key for key in keys for digest in key.digests}
        self.needs_keys = needs_keys or bool(keys)
        self._limits, self._rates = limits, rates
        self.in_flight = 0
        self._room, self._kept_up_at = math.inf, monotonic()

    def note_lag(self, lag_s: float) -> None:
        """Each second, how late the event loop is. Short of CPU, it would queue until every request hung."""
        if lag_s < _MOST_LAG_S:
            self._room, self._kept_up_at = 1.25 * self._room, monotonic()
        elif monotonic() - self._kept_up_at > _BURST_S:
            self._room = max(0.75 * min(self._room, self.in_flight), _ALWAYS_ROOM)

    def refuse_other_sites(self, exchange: Exchange) -> None:
        """Without client keys, any page open in the user's browser could reach a loopback port."""
        if self.needs_keys:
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

    def admit(self, exchange: Exchange) -> None:
        """Refuse the request, or note its key and count it in `in_flight`. The caller counts it out."""
        own_rate = None
        if self.needs_keys:
            key = self._identify(exchange.headers)
            exchange.client, exchange.key_name, exchange.key_route = key.client, key.name, key.settings.route
            own_rate = key.settings.requests_per_minute
        bucket, per_minute = exchange.client, own_rate or self._limits.requests_per_minute
        limit = "its requests_per_minute" if own_rate else "the gateway's limits.requests_per_minute"
        if exchange.path == "/usage":  # an open page must not use up its key's requests
            bucket, per_minute, limit = digest_of(f"usage {bucket}"), _USAGE_A_MINUTE, "its reads a minute"
        if wait_s := self._rates.take(bucket, per_minute):
            message = f"this key is over {limit}, {per_minute}"
            retry = [(b"retry-after", b"%d" % math.ceil(wait_s))]
            raise HttpError(429, "rate_limit_exceeded", message, headers=retry)
        if exchange.key_name and exchange.path == "/metrics":
            message = f"the metrics show every key's traffic, so they need one of {KEYS_VARIABLE}"
            raise HttpError(403, "key_not_allowed", message)
        if self.in_flight >= min(most := self._limits.max_in_flight, self._room):
            message = f"{most} requests are in flight, the gateway's limits.max_in_flight"
            if self.in_flight < most:
                message = "the gateway has too little CPU for this traffic; try again, or add workers"
            raise HttpError(503, "overloaded", message, headers=[(b"retry-after", b"1")])
        exchange.memory.take(_BYTES_A_REQUEST)
        self.in_flight += 1

    def _identify(self, headers: dict[str, str]) -> ClientKey:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (
            bearer if scheme.lower() == "bearer" else "",
            headers.get("x-api-key"),
            headers.get("api-key"),
        ):
            if key and (known := self._keys.get(hashlib.sha256(key.strip().encode("latin-1")).hexdigest())):
                return known
        message = f"send a key from `keys` or {KEYS_VARIABLE} as a bearer token, x-api-key or api-key"
        raise HttpError(401, "invalid_api_key", message, headers=[(b"www-authenticate", b"Bearer")])


class Rates:
    """Of one process: a bucket for each client, which holds one minute's requests and refills evenly.

    A bucket is one number, the time at which it will be full again. So workers can share it through a small
    file, where the usual libraries need a server, or keep a row for each request.
    """

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def take(self, client: str, per_minute: int) -> float:
        """Count a request and return 0, or return the seconds until there is room for one."""
        self._full_at[client], wait_s = _take(self._full_at.get(client, 0), per_minute)
        return wait_s


class SharedRates(Rates):
    """Of all workers. The file holds each client's digest and time. A worker that dies frees its lock."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
        self._offsets: dict[str, int] = {}

    def take(self, client: str, per_minute: int) -> float:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            offset = self._offsets.get(client) or self._find(client)
            full_at, wait_s = _take(_TIME.unpack(os.pread(self._file, _TIME.size, offset))[0], per_minute)
            os.pwrite(self._file, _TIME.pack(full_at), offset)
            return wait_s
        except OSError:  # a full disk must fail no request, so this worker counts alone meanwhile
            return super().take(client, per_minute)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _find(self, client: str) -> int:
        name, size = client.encode().ljust(_NAME_BYTES), os.fstat(self._file).st_size
        if (start := os.pread(self._file, size, 0).find(name)) < 0:
            os.pwrite(self._file, name + _TIME.pack(0), start := size)
        self._offsets[client] = start + _NAME_BYTES
        return self._offsets[client]


def _take(full_at: float, per_minute: int) -> tuple[float, float]:
    now, step_s = monotonic(), 60 / per_minute
    wait_s = max(full_at - now, 0) - (60 - step_s)
    return (full_at, wait_s) if wait_s > 1e-6 else (max(full_at, now) + step_s, 0)
