"""A client that is slow to send, or that stops reading, holds nothing for long."""

import asyncio
import json
import select
import socket
import sys
import time
from contextlib import ExitStack, suppress

import pytest
import uvloop

from proberoute.server import exchange
from proberoute.server.process import connection
from proberoute.server.process.serving import Server, bound_socket, listen
from proberoute.store.schema import requests
from tests.server import replies
from tests.server.mock_backend import HANG, answer, stream
from tests.server.rig import eventually, request_body

HEALTH = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"


def head(length):
    return b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % length


def heard_until_dropped(rig, opening, trickle):
    heard, deadline = b"", time.monotonic() + 20
    with socket.create_connection(("127.0.0.1", rig.port)) as client, suppress(ConnectionError):
        client.sendall(opening)
        while True:
            assert time.monotonic() < deadline
            if not select.select([client], [], [], 0.02)[0]:
                client.sendall(trickle)
            elif data := client.recv(2**16):
                heard += data
            else:
                break
    return heard


@pytest.mark.parametrize(
    ("opening", "trickle"),
    [(b"", b""), (b"GET /healthz HTTP/1.1\r\nx: ", b"a"), (HEALTH + b"GET /healthz HTTP/1.1\r\nx: ", b"a")],
)
def test_headers_that_never_end_lose_their_connection(rig, monkeypatch, opening, trickle):
    monkeypatch.setattr(connection, "IDLE_S", 0.2)
    assert heard_until_dropped(rig, opening, trickle).count(b"200 OK") == opening.count(HEALTH)


def test_huge_headers_are_refused_but_a_slow_answer_to_a_large_body_is_not(rig, monkeypatch):
    monkeypatch.setattr(connection, "MAX_HEADER_BYTES", 5000)
    assert b"headers are over" in heard_until_dropped(rig, b"GET /healthz HTTP/1.1\r\nx: " + b"a" * 5000, b"")
    monkeypatch.setattr(connection, "IDLE_S", 0.5)
    rig.cheap.will(answer(replies.completion("late"), after=0.7))
    assert rig.ask("word " * 100_000, model="cheap").status_code == 200


def test_a_body_that_trickles_is_refused(rig, monkeypatch):
    monkeypatch.setattr(exchange, "UPLOAD_SILENCE_S", 0.3)
    assert heard_until_dropped(rig, head(10**6), b" ").startswith(b"HTTP/1.1 408")


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel does the timing")
def test_a_stream_that_nobody_reads_ends_and_is_recorded(rig, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_S", 0.3)
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "%s"}}]}\n\n' % (b"a" * 2**20)
    rig.cheap.will(stream(*[event] * 16, HANG))
    body = json.dumps(request_body(model="cheap", stream=True)).encode()
    with socket.create_connection(("127.0.0.1", rig.port)) as client:
        client.sendall(head(len(body)) + body)
        eventually(lambda: rig.cheap.seen)
        assert [row.status for row in rig.rows(requests)] == [499]


def test_a_busy_gateway_takes_all_waiting_connections_in_a_few_turns(rig):
    async def serve(listener, clients):
        server = Server(rig._service, listener)
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])
        await server.on_tick(0)
        for _ in range(20):
            await asyncio.sleep(0)
        taken = [each.transport.get_extra_info("socket") for each in server.server_state.connections]
        assert len(taken) == len(clients) == server.server_state.total_requests
        assert all(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for each in taken)
        await server.shutdown()

    with bound_socket("127.0.0.1", 0) as listener, ExitStack() as stack:
        listen(listener)
        clients = [stack.enter_context(socket.create_connection(listener.getsockname())) for _ in range(100)]
        for client in clients:
            client.sendall(HEALTH)
        uvloop.run(serve(listener, clients))
