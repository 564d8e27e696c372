"""Who may call the gateway, and how much."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ipaddress import ip_address

from proberoute.backends.errors import HttpError
from proberoute.router.config import Limits
from proberoute.router.keys import KEYS_VARIABLE, ClientKey, digest_of
from proberoute.router.known import is_loopback
from proberoute.server.exchange import Exchange
from proberoute.server.rates import Rates

DOCS_FILES = "/docs/files"
PAGE_FILES = "/page/"
_OPEN_PATHS = ("/", "/healthz", "/readyz", "/docs", "/openapi.json")
_PROXY_HEADERS = frozenset({"forwarded", "x-forwarded-for", "x-real-ip"})
_USAGE_A_MINUTE = 600  # enough for fifty open pages
_BYTES_A_REQUEST = 48 * 2**10  # its sockets, tasks and buffers, before any body


def is_open_to(exchange: Exchange) -> bool:
    """Whether it needs no key. Metrics show the spend, so they are open only to a scraper next door."""
    if exchange.path != "/metrics":
        return exchange.path in _OPEN_PATHS or exchange.path.startswith((DOCS_FILES, PAGE_FILES))
    return not is_proxied(exchange) and not ip_address(exchange.peer).is_global


def is_proxied(exchange: Exchange) -> bool:
    return not _PROXY_HEADERS.isdisjoint(exchange.headers)


class Gate:
    def __init__(self, keys: Sequence[ClientKey], needs_keys: bool, limits: Limits, rates: Rates) -> None:
        # Looking up a digest takes a time that says nothing about the key.
        self._keys = {digest: key for key in keys for digest in key.digests}
        self.needs_keys = needs_keys or bool(keys)
        self._limits, self._rates = limits, rates
        self.in_flight = 0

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

    @contextmanager
    def admitting(self, exchange: Exchange) -> Iterator[None]:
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
        if self.in_flight >= (most := self._limits.max_in_flight):
            message = f"{most} requests are in flight, the gateway's limits.max_in_flight"
            raise HttpError(503, "overloaded", message, headers=[(b"retry-after", b"1")])
        exchange.memory.take(_BYTES_A_REQUEST)
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def _identify(self, headers: dict[str, str]) -> ClientKey:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (
            bearer if scheme.lower() == "bearer" else "",
            headers.get("x-api-key"),
            headers.get("api-key"),
        ):
            if key and (known := self._keys.get(_digest(key.strip().encode("latin-1")))):
                return known
        message = f"send a key from `keys` or {KEYS_VARIABLE} as a bearer token, x-api-key or api-key"
        raise HttpError(401, "invalid_api_key", message, headers=[(b"www-authenticate", b"Bearer")])


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
