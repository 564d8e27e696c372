"""The page's own files. They hold no figures, so they need no key."""

from functools import cache
from importlib.resources import files

from fastapi import Response

from proberoute.backends.errors import HttpError

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# The page may load and call only the gateway, no other site may frame it, and no string can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
PRIVATE_HEADERS = {
    "content-security-policy": _POLICY,
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def asset(name: str) -> Response:
    if (content := _assets().get(name)) is None:
        raise HttpError(404, "unknown_url", "the page has no such file")
    return Response(content, headers=PRIVATE_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


@cache
def _assets() -> dict[str, bytes]:
    found = [*(files(__package__) / "files").iterdir(), files("proberoute.savings") / "look.css"]
    return {each.name: each.read_bytes() for each in found if each.name.rpartition(".")[2] in _TYPES}
