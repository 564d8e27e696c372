"""Find out which APIs an unknown host serves, with no call that could cost money."""

import asyncio

from proberoute.backends.apis import APIS, CHAT
from proberoute.backends.client import NETWORK_ERRORS, Deployment
from proberoute.router.config import BackendConfig, Faults
from proberoute.router.known import ApiName

_TIMEOUT_S = 2


async def missing_apis(backend: BackendConfig) -> list[ApiName]:
    """Most servers answer a GET with 405 where they take a POST, and with 404 where they take nothing.

    If this one does not, or is down, nothing is known to be missing.
    """
    deployment, statuses = Deployment(backend, Faults()), {}
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            for api in APIS.values():
                async with await deployment.send("GET", api.path) as response:
                    statuses[api.name] = response.status
    except NETWORK_ERRORS:  # a TimeoutError is one
        return []
    finally:
        await deployment.aclose()
    return [name for name, status in statuses.items() if status == 404 and statuses[CHAT.name] == 405]
