"""Reasoning that a backend needs back, carried through a client of another API.

A client returns a `signature` or an `encrypted_content` unread. So what the backend will need is packed into
that field, under a mark which says that the gateway wrote it, and for which API.
"""

import base64
import secrets
from typing import Any

from proberoute.backends.apis.api import Json
from proberoute.backends.client import encode_json, json_object
from proberoute.router.known import ApiName

MARK = "proberoute"


def sealed(api: ApiName, needed: Json) -> str:
    # The random part makes each seal new, so that the gateway can remember which backend it came from.
    return f"{MARK}.{api}.{secrets.token_hex(6)}.{base64.urlsafe_b64encode(encode_json(needed)).decode()}"


def opened(api: ApiName, seal: Any) -> Json | None:
    """None if it was made for another API, or by a provider, which alone can read it."""
    if not isinstance(seal, str) or not seal.startswith(f"{MARK}.{api}."):
        return None
    return json_object(base64.urlsafe_b64decode(seal.rpartition(".")[2]))


def new_id(prefix: str) -> str:
    return f"{prefix}_{MARK}_{secrets.token_hex(10)}"


def is_ours(value: str) -> bool:
    """Whether the gateway made this seal or id, so that no provider would know it."""
    return value.startswith(f"{MARK}.") or f"_{MARK}_" in value[:20]
