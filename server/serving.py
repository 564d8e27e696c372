"""Take the port, start the gateway, say how to call it, and drain on SIGTERM."""

import asyncio
import gc
import json
import math
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from proberoute.backends.apis import CHAT, MESSAGES, RESPONSES
from proberoute.probes.errors import ConfigError
from proberoute.router.config import AUTO, RouterConfig
from proberoute.router.known import is_loopback
from proberoute.router.router import Router
from proberoute.server.gate import KEYS_VARIABLE, client_keys
from proberoute.server.gateway import Gateway
from proberoute.server.logs import writing_logs

_QUESTION = "What is the capital of France?"


@contextmanager
def reserved_port(host: str, port: int) -> Iterator[socket.socket]:
    """Bind before anything slow. Connections are refused until the gateway is ready."""
    if not is_loopback(host) and not client_keys():
        raise ConfigError(
            f"on {host}, anyone who can reach this machine could spend your backends' keys; "
            f"set {KEYS_VARIABLE} to one or more comma-separated client keys"
        )
    # Exit by unwinding, so that whatever was started is stopped. uvicorn drains first, then calls this.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        try:
            listener.bind((host, port))
        except OSError as error:
            raise _port_error(host, port, error) from None
        yield listener


def run_gateway(config: RouterConfig, listener: socket.socket, note: str | None = None) -> None:
    router = Router.from_config(config)
    gateway = Gateway(config, router, client_keys(), router.probe.predict)
    router.probe.predict(["Warm up."])
    _allow_many_connections()
    gc.freeze()  # what is loaded by now stays, so collections need not walk it
    settings = uvicorn_config(gateway, config)
    try:
        listener.listen(settings.backlog)
    except OSError as error:  # another program bound the port while this one was loading
        host, port = listener.getsockname()[:2]
        raise _port_error(host, port, error) from None
    print(_banner(gateway, router, listener, note), flush=True)

    async def serve() -> None:
        server = uvicorn.Server(settings)
        try:
            await server.serve([listener])
        finally:
            if unfinished := server.server_state.tasks:  # a moment to tell their clients
                await asyncio.wait(unfinished, timeout=1)
            await gateway.aclose()

    with (
        writing_logs(),
        suppress(KeyboardInterrupt),
        asyncio.Runner(loop_factory=settings.get_loop_factory()) as runner,
    ):
        runner.run(serve())


def uvicorn_config(gateway: Gateway, config: RouterConfig) -> uvicorn.Config:
    return uvicorn.Config(
        gateway,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=75,  # longer than a load balancer's 60 s, so that it is the one to close
        timeout_graceful_shutdown=math.ceil(config.faults.drain_s),
    )


def _port_error(host: str, port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host} port {port}: {error.strerror}; choose another --port or --host"
    )


def _allow_many_connections() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _banner(gateway: Gateway, router: Router, listener: socket.socket, note: str | None) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    backends = gateway.planner.backends.values()
    width = max(len(backend.name) for backend in backends)
    key = f' -H "authorization: Bearer ${{{KEYS_VARIABLE}%%,*}}"' if client_keys() else ""
    api = next(api for api in (CHAT, MESSAGES, RESPONSES) if api.name in gateway.planner.reference.apis)
    asking = (
        {"input": _QUESTION} if api is RESPONSES else {"messages": [{"role": "user", "content": _QUESTION}]}
    )
    example = {"model": AUTO, **asking, **({"max_tokens": 1000} if api is MESSAGES else {})}
    return "\n".join(
        [
            f"proberoute is ready at {url}",
            "",
            *(
                f"  {backend.name:{width}}  {backend.config.model}, ${backend.price.input:g} in and "
                f"${backend.price.output:g} out a million tokens"
                + (" (reference)" if backend.is_reference else "")
                for backend in backends
            ),
            f"  {router.summary}",
            *([f"  {note}"] if note else []),
            "",
            "Try it. The x-proberoute-* headers give the backend, the reason and the estimated saving:",
            "",
            f"  curl -i {url}{api.path} -H 'content-type: application/json'{key} \\",
            f"    -d '{json.dumps(example)}'",
            "",
        ]
    )
