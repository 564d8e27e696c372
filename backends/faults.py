"""The ways a backend fails. What a fault means is told by its status, never by its wording."""

import json
import re
from typing import TYPE_CHECKING, Any

import aiohttp
import orjson

from proberoute.backends.errors import Headers, HttpError

if TYPE_CHECKING:
    from proberoute.backends.client import Deployment

_OUTAGE_STATUSES = (401, 402, 403, 408, 429)  # the first three are about the gateway's own key
_BACKENDS_OWN_STATUSES = (404, 413)  # it lacks the model, or takes smaller bodies
_QUOTED_BYTES = 4000
# An error inside a 200 has no status. Its code or type gives one; any other code names the request's fault.
_STATUS_BY_CODE = {
    re.compile(r"rate.?limit|too.?many.?requests|quota|exhausted|throttl|slow.?down", re.I): 429,
    re.compile(r"overload|unavailable|capacity", re.I): 503,
    re.compile(r"server|internal|upstream|provider|backend|time.?out|api_error|unknown", re.I): 502,
    re.compile(r"invalid|bad.?request|too.?large", re.I): 400,
}


class BackendFault(HttpError):
    """`code` names the kind of fault. The backend's own error, where it gave one, is relayed as `body`."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Headers = (),
        body: bytes | None = None,
        is_billed: bool = True,
    ) -> None:
        super().__init__(status, code, message, headers=headers)
        self.body = body
        self.is_billed = is_billed  # whether the backend may have worked on the request

    @property
    def is_outage(self) -> bool:
        return self.code != "botched" and (self.status >= 500 or self.status in _OUTAGE_STATUSES)

    @property
    def blames_the_request(self) -> bool:
        return self.status < 500 and self.status not in (*_OUTAGE_STATUSES, *_BACKENDS_OWN_STATUSES)

    def as_body(self, path: str) -> bytes:
        return self.body or super().as_body(path)

    def as_object(self) -> dict[str, Any]:
        return _error_object(self.body or b"") or super().as_object()


def network_fault(deployment: "Deployment", error: BaseException) -> BackendFault:
    # The library's message is left out: it can quote a URL or a reply, and so a key.
    config = deployment.config
    if isinstance(error, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)):
        status = 504 if isinstance(error, TimeoutError) else 502
        message = f"backend {config.name!r} cannot be reached"
        return BackendFault(status, "unreachable", message, is_billed=False)
    if isinstance(error, TimeoutError):
        message = f"backend {config.name!r} was silent for {config.timeout_s:g} s, its timeout_s"
        return BackendFault(504, "timeout", message)
    return broken_reply(deployment, "its connection broke")


def broken_reply(deployment: "Deployment", how: str, code: str = "broken_reply") -> BackendFault:
    return BackendFault(502, code, f"backend {deployment.config.name!r} gave no whole answer: {how}")


def status_fault(deployment: "Deployment", status: int, headers: Headers, body: bytes) -> BackendFault:
    config, body = deployment.config, deployment.redact(body[: 2**20])
    message = f"backend {config.name!r} answered {status}: {body[:_QUOTED_BYTES].decode(errors='replace')}"
    if status == 404 and "/v1" not in config.base_url:
        message += ". Its base_url may lack /v1"
    return BackendFault(
        status if 400 <= status < 600 else 502,
        "rate_limited" if status == 429 else "rejected" if 400 <= status < 500 else "server_error",
        message,
        [(name, value) for name, value in headers if name != b"content-type"],
        body if _error_object(body) else None,
        is_billed=False,
    )


def reported_fault(deployment: "Deployment", error: Any) -> BackendFault:
    """An error inside a reply whose status was 200."""
    name = deployment.config.name
    if not isinstance(error, dict):
        error = {"message": f"backend {name!r}: {error}", "type": "api_error", "param": None, "code": None}
    body = deployment.redact(orjson.dumps({"type": "error", "error": error}))
    return BackendFault(_status_of(error), "error_event", f"backend {name!r} reported an error", body=body)


def _status_of(error: dict[str, Any]) -> int:
    code = str(error.get("code") or "")
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    names = f"{code} {error.get('type')}"
    otherwise = 400 if code and not code.isdigit() else 502
    return next((status for known, status in _STATUS_BY_CODE.items() if known.search(names)), otherwise)


def _error_object(body: bytes) -> dict[str, Any] | None:
    try:
        reply = json.loads(body)
    except (ValueError, RecursionError):
        return None
    reply = reply[0] if isinstance(reply, list) and reply else reply  # Gemini's comes in a list
    error = reply.get("error") if isinstance(reply, dict) else None
    return error if isinstance(error, dict) else None
