"""HTTP to a backend: a deployment with its connections, key and health, and one call to it."""

import asyncio
import hashlib
import io
import json
import re
import ssl
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import Any, cast
from urllib.parse import parse_qsl, urlencode, urlsplit

import aiohttp
import certifi
import orjson
from yarl import URL

from proberoute.backends.errors import Headers, HttpError
from proberoute.backends.faults import BackendFault, network_fault
from proberoute.backends.memory import LARGE_BYTES, MemoryShare, weight_of
from proberoute.router.config import BackendConfig, Faults
from proberoute.router.known import is_loopback

Json = dict[str, Any]

CONNECT_TIMEOUT_S, _CONNECT_WAITS = 5, 50
ANTHROPIC_VERSION = "2023-06-01"
NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
CALL_ERRORS = (HttpError, *NETWORK_ERRORS)

_MASKED_KEY = re.compile(rb"[\w-]{2,24}\*{4}\**[\w-]{2,8}")  # how providers quote a key that they refuse
_KEPT_BACK = (
    *(b"connection", b"keep-alive", b"transfer-encoding", b"trailer", b"upgrade", b"proxy-", b"date"),
    *(b"server", b"content-length", b"content-encoding", b"set-cookie", b"location", b"alt-svc"),
    *(b"strict-transport-security", b"access-control-", b"x-proberoute-"),
)


class Breaker:
    """Skips an endpoint that keeps failing, and lets one request try it again after each pause.

    A request can cause its own failure, so each client key has its own count. Only a failure to connect
    counts for everyone.
    """

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._failures: Counter[str | None] = Counter()  # in a row, by client. None: everyone
        self._retry_at: dict[str | None, float] = {}

    @property
    def is_up(self) -> bool:
        return max(self._failures.values(), default=0) < self._faults.skip_after_failures

    def admits(self, client: str) -> bool:
        for scope in (None, client):
            if self._failures[scope] >= self._faults.skip_after_failures:
                if time.monotonic() < self._retry_at[scope]:
                    return False
                self._pause(scope)
        return True

    def succeeded(self, client: str) -> None:
        for scope in (None, client):
            self._failures.pop(scope, None)

    def failed(self, client: str | None) -> None:
        self._failures[client] += 1
        self._pause(client)

    def _pause(self, scope: str | None) -> None:
        self._retry_at[scope] = time.monotonic() + self._faults.skip_for_s


def account_of(config: BackendConfig) -> tuple[str, str | None]:
    """What is stored in an account, its other models can read."""
    return config.base_url.rstrip("/"), config.resolved_key_env()


class _Connector(aiohttp.TCPConnector):
    """Times a connect in many short waits, each of which takes at least one turn of the event loop.

    In a gateway that is short of CPU one turn can take seconds, and a plain deadline would blame the backend.
    """

    async def _wrap_create_connection(self, *arguments: Any, **options: Any) -> Any:
        async def expire() -> None:
            for _ in range(_CONNECT_WAITS):
                await asyncio.sleep(CONNECT_TIMEOUT_S / _CONNECT_WAITS)
            deadline.reschedule(0)

        async with asyncio.timeout(None) as deadline:
            timer = asyncio.create_task(expire())
            try:
                return await super()._wrap_create_connection(*arguments, **options)
            finally:
                timer.cancel()


class Deployment:
    """One place that serves a backend's model."""

    def __init__(self, config: BackendConfig, faults: Faults, is_first: bool = True) -> None:
        self.config, self.breaker = config, Breaker(faults)
        self._key = config.api_key()
        # A short key such as "EMPTY" is a placeholder, and a word that an answer may well use.
        self._secret = self._key.encode() if self._key and len(self._key) >= 12 else None
        self._auth = config.auth or config.host.auth
        self.account = account_of(config)
        # Pins hold this beside the backend's name, since a reload may give the name to another host.
        self.id = digest(self.account[0] if is_first else repr(self.account)).hex()
        self._url = lru_cache(maxsize=32)(self._build_url)  # parsing a URL costs a tenth of a request

    async def send(
        self, method: str, path: str, content: bytes = b"", headers: Mapping[str, str] = {}, query: str = ""
    ) -> aiohttp.ClientResponse:
        """Returns once the reply's headers have come. The caller reads or closes its body."""
        all_headers = {"content-type": "application/json", **headers, **self._key_headers(path)}
        if path.startswith("/messages") or self._auth == "x-api-key":
            all_headers.setdefault("anthropic-version", ANTHROPIC_VERSION)
        return await self._session.request(
            method, self._url(path, query), data=content, headers=all_headers, allow_redirects=False
        )

    def redact(self, data: bytes) -> bytes:
        """An error's text without this backend's key, whole or masked."""
        if self._key is None or len(self._key) < 4:  # replacing a stand-in such as "x" would garble it
            return data
        return _MASKED_KEY.sub(b"[key]", data.replace(self._key.encode(), b"[key]"))

    def redact_answer(self, data: bytes) -> bytes:
        return data.replace(self._secret, b"[key]") if self._secret else data

    async def aclose(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """It keeps no cookies and follows no redirects, so neither can carry a key astray."""
        is_secure = self.config.base_url.startswith("https")
        return aiohttp.ClientSession(
            # Idle connections are dropped before the 5 s after which uvicorn, and so vLLM, drops them.
            connector=_Connector(limit=0, keepalive_timeout=4, ssl=_tls() if is_secure else True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding",),
            timeout=aiohttp.ClientTimeout(sock_read=self.config.timeout_s),
            proxy=_proxy(self.config.base_url),
        )

    def _key_headers(self, path: str) -> dict[str, str]:
        if self._key is None:
            return {}
        bearer = {"authorization": f"Bearer {self._key}"}
        if self._auth is None and path.startswith("/messages"):
            return bearer | {"x-api-key": self._key}  # vLLM reads the first, Anthropic's imitators the second
        if self._auth is None or self._auth == "bearer":
            return bearer
        return {self._auth: self._key}

    def _build_url(self, path: str, query: str) -> URL:
        base = urlsplit(self.config.base_url)
        root = base.path.rstrip("/")
        if path.startswith("/messages") and not root.endswith("/v1"):
            root += "/v1"  # Anthropic's base URLs are written without it
        own = parse_qsl(base.query)
        params = [pair for pair in parse_qsl(query) if pair[0] not in dict(own)] + own
        return URL(base._replace(path=root + path, query=urlencode(params)).geturl())


class Call:
    """One call to a deployment. Always `close` it."""

    status = 200
    headers: Headers = ()  # those that the client may see
    fault: BackendFault | None = None
    is_over = False  # all of the reply has been read, or it failed
    _response: aiohttp.ClientResponse | None = None
    _ended: float | None = None

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    def close(self) -> None:
        """Hang up, if the backend is still writing."""
        self._ended = self._ended or time.monotonic()
        if self._response:
            self._response.close()

    async def _send(
        self, method: str, path: str, content: bytes, headers: Mapping[str, str], query: str
    ) -> str:
        """Returns the reply's content type, once its headers have come."""
        response = self._response = await self.deployment.send(method, path, content, headers, query)
        self.status, self._body = response.status, response.content
        redact = self.deployment.redact_answer if self.status < 300 else self.deployment.redact
        lowered = [(name.lower(), value) for name, value in response.raw_headers]
        self.headers = [(name, redact(value)) for name, value in lowered if not name.startswith(_KEPT_BACK)]
        return response.headers.get("content-type", "")

    async def _read_whole(self, memory: MemoryShare) -> bytes:
        content = io.BytesIO()
        while chunk := await self._body.readany():
            memory.take(2 * len(chunk) + weight_of(chunk))
            content.write(chunk)
        return content.getvalue()

    def _fail(self, error: Exception) -> None:
        """Note one of CALL_ERRORS as this call's fault."""
        if isinstance(error, BackendFault):
            self.fault = error
        elif isinstance(error, HttpError):  # there is no memory to hold the reply in
            self.fault = BackendFault(error.status, "botched", str(error), error.headers)
        else:
            self.fault = network_fault(self.deployment, error)
        self.fault.__traceback__ = self.fault.__context__ = None  # or its frames would keep the body alive
        self.is_over = True
        self.close()


class Tap:
    """Offers a stream's chunks to `take` straight from the socket, ahead of aiohttp.

    Much of a paced stream's CPU time would otherwise go on aiohttp's parser and timer, and on waking a task.
    A stream that lacks some whole HTTP chunks is still a valid one, so aiohttp reads what is not taken.
    """

    def __init__(
        self, response: aiohttp.ClientResponse, take: Callable[[bytes], bool], timeout_s: float
    ) -> None:
        self._take, self._longest_s, self._until = take, timeout_s / 100, 0.0
        if response.connection and (transport := response.connection.transport):
            self._protocol = cast(asyncio.Protocol, transport.get_protocol())
            transport.set_protocol(cast(asyncio.Protocol, self))
            response.content.on_eof(lambda: self._leave(transport))  # before another call uses it

    def __enter__(self) -> None:
        """Open it, once all that aiohttp has read has been handed on."""
        # aiohttp must see a chunk now and then, since it times the backend's silence.
        self._until = time.monotonic() + self._longest_s

    def __exit__(self, *_: object) -> None:
        self._until = 0

    def data_received(self, data: bytes) -> None:
        size, _, rest = data.partition(b"\r\n")
        chunk = rest[:-2]
        is_one_chunk = size.lower() == b"%x" % len(chunk) and rest[-2:] == b"\r\n"
        if not (is_one_chunk and time.monotonic() < self._until and self._take(chunk)):
            self._until = 0  # or later chunks would overtake this one
            self._protocol.data_received(data)

    def __getattr__(self, name: str) -> Any:
        """All else that happens to the connection is for aiohttp."""
        return getattr(self._protocol, name)

    def _leave(self, transport: asyncio.Transport) -> None:
        if not transport.is_closing():
            transport.set_protocol(self._protocol)


def encode_json(body: Any) -> bytes:
    with suppress(orjson.JSONEncodeError):
        data = orjson.dumps(body)
        # orjson reserves many times the room that it fills, which a copy gives back.
        return bytes(memoryview(data)) if len(data) > LARGE_BYTES else data
    # This also keeps integers of any size and, as an escape, half of a surrogate pair.
    text = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def json_value(data: bytes) -> Any:
    """A backend's JSON; None if it sent something else."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        with suppress(ValueError, RecursionError):
            # Python servers write -Infinity, which is no JSON, where OpenAI's least log-probability is -9999.
            return json.loads(data, parse_constant={"-Infinity": -9999.0}.get)
    return None


def json_object(data: bytes) -> Json:
    return value if isinstance(value := json_value(data), dict) else {}


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=11).digest()


@cache
def _tls() -> ssl.SSLContext:
    """The system's authorities and certifi's: some Pythons have none of the first."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context


def _proxy(base_url: str) -> str | None:
    url = urlsplit(base_url)
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or is_loopback(url.hostname or "") or urllib.request.proxy_bypass(url.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
