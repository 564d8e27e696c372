"""An error as a client sees it."""

from collections.abc import Sequence
from typing import Any

import orjson

from proberoute.probes.errors import ProberouteError

Headers = Sequence[tuple[bytes, bytes]]

# Anthropic's names. OpenAI's shape takes any.
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class HttpError(ProberouteError):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Headers = ()
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def as_object(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        return {"message": message, "type": kind, "param": self.param, "code": self.code}

    def as_body(self, path: str) -> bytes:
        """OpenAI's error object. One more field makes it Anthropic's too."""
        wrapper = {"type": "error"} if path.startswith("/messages") else {}
        return orjson.dumps({**wrapper, "error": self.as_object()})
