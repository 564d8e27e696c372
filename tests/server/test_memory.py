"""Bodies that would take too much memory are refused. benchmarks/faults/memory.py has the gigabyte cases."""

import gc
import gzip
import json
import tracemalloc
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from tests.server.cases import MESSAGES, RESPONSES, Cases, served_by
from tests.server.replies import PATHS
from tests.server.rig import CHAT, eventually, request_body

MOST_VALUES = 400_000
TOO_MANY = MOST_VALUES + 20_000


def with_extra(raw, path=CHAT):
    return json.dumps(request_body(path=path, model="strong"))[:-1].encode() + b',"extra":%b}' % raw


def array_of(value, count):
    return b"[" + b",".join([value] * count) + b"]"


def send(rig, path, body, is_packed=False):
    headers = {"content-type": "application/json"} | ({"content-encoding": "gzip"} if is_packed else {})
    return rig.post(path, content=gzip.compress(body, 1) if is_packed else body, headers=headers)


def test_a_body_with_too_many_values_of_any_kind_is_a_413(rig):
    kinds = {
        "objects": array_of(b"{}", TOO_MANY),
        "arrays": array_of(b"[]", TOO_MANY),
        "strings": array_of(b'"ab"', TOO_MANY),
        "numbers": array_of(b"1.5", TOO_MANY),
        "nested, with few commas": array_of(b"[" * 100 + b"]" * 100, TOO_MANY // 100),
        "fields": b"{" + b",".join(b'"%d":0' % at for at in range(TOO_MANY)) + b"}",
        "after a string that ends in a backslash": b'["\\\\",%b,"\\""]' % array_of(b"{}", TOO_MANY),
    }
    with Cases() as case:
        for at, (name, extra) in enumerate(kinds.items()):
            with case(name):
                path = PATHS[at % len(PATHS)]
                reply = send(rig, path, with_extra(extra, path), is_packed=at % 2 == 0)
                assert reply.status_code == 413
                assert reply.json()["error"]["message"]
    assert not rig.strong.seen
    assert served_by(rig.ask()) == (200, "cheap")


def test_a_refused_body_is_freed_without_a_collection(rig):
    body = gzip.compress(b"x" * 2**24, 1)
    gc.disable()
    tracemalloc.start()
    try:
        assert rig.post(CHAT, content=body, headers={"content-encoding": "gzip"}).status_code == 400
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**23)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_every_path_that_reads_json_counts_its_values(rig):
    body = with_extra(array_of(b"{}", TOO_MANY))
    with Cases() as case:
        for path in (
            "/route",
            "/feedback",
            "/embeddings",
            f"{MESSAGES}/count_tokens",
            f"{RESPONSES}/compact",
        ):
            with case(path):
                assert send(rig, path, body, is_packed=True).status_code == 413


def test_twenty_megabytes_of_short_turns_are_a_413(rig):
    turns = array_of(b'{"role":"user","content":"Hi"}', 650_000)
    assert send(rig, CHAT, b'{"model":"auto","messages":%b}' % turns).status_code == 413


def test_a_large_body_with_fewer_values_arrives_whole(rig):
    kinds = {
        "just under the limit": array_of(b"1", MOST_VALUES - 20_000),
        "JSON inside a string": json.dumps(array_of(b'{"a":[]}', TOO_MANY).decode()).encode(),
        "emoji": json.dumps("Fine, 🙂 " * TOO_MANY, ensure_ascii=False).encode(),
    }
    with Cases() as case:
        for name, extra in kinds.items():
            with case(name):
                assert served_by(send(rig, CHAT, with_extra(extra), is_packed=True)) == (200, "strong")
                is_whole = rig.strong.seen[-1].body["extra"] == json.loads(extra)
                assert is_whole  # pytest would take long to show the difference


def test_uploads_that_promise_much_and_send_little_keep_nobody_out(rig):
    with ExitStack() as uploads:
        # Whatever the large ones leave of the memory for bodies, the smaller ones would fill.
        for size in [60 * 2**20] * 16 + [2**power for power in range(25, 6, -1) for _ in range(2)]:
            client = uploads.enter_context(closing(HTTPConnection("127.0.0.1", rig.port)))
            client.request("POST", f"/v1{CHAT}", b'{"model":', {"content-length": str(size)})
        assert [served_by(rig.ask(path=path)) for path in PATHS] == [(200, "cheap")] * 3
