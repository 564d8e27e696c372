"""The encoder behind its queue. The real one runs; some tests make it wait or fail."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from proberoute.probes import queue
from tests.probes import planted
from tests.server.rig import EASY, HARD, eventually, route_of


class HeldEncoder:
    def __init__(self, predict):
        self._predict = predict
        self.batches = []
        self.release = threading.Event()

    def __call__(self, texts, instructions):
        self.batches.append(list(texts))
        self.release.wait(20)
        return self._predict(texts)


@pytest.fixture
def encoder(predict):
    held = HeldEncoder(predict)
    yield held
    held.release.set()


def test_a_lone_request_starts_at_once_and_those_that_wait_share_a_batch(start, encoder):
    rig = start(predict=encoder)
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(rig.ask, EASY)
        eventually(lambda: encoder.batches)
        rest = [pool.submit(rig.ask, text) for text in (HARD, planted.EASY[1], HARD, EASY)]
        eventually(lambda: rig.metric("requests_in_flight") == 5 and rig.metric("encoder_queue") == 3)
        assert rig.get("/healthz").status_code == 200
        encoder.release.set()
    assert [route_of(each.result())[0] for each in (first, *rest)] == [
        "cheap",
        "strong",
        "cheap",
        "strong",
        "cheap",
    ]
    assert [sorted(batch) for batch in encoder.batches] == [[EASY], sorted([HARD, planted.EASY[1]])]


def test_repeated_prompts_come_from_a_bounded_cache(start, encoder, monkeypatch):
    monkeypatch.setattr(queue, "CACHE_ENTRIES", 1)
    encoder.release.set()
    rig = start(predict=encoder)
    for text in (EASY, EASY, HARD, EASY):
        rig.ask(text)
    assert encoder.batches == [[EASY], [HARD], [EASY]]
    assert rig.metric("encoder_cache_hits_total") == 1


def test_a_full_queue_sends_traffic_to_the_reference(start, encoder):
    rig = start(predict=encoder, limits={"encoder_queue": 1})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rig.ask, HARD)
        eventually(lambda: encoder.batches)
        assert route_of(rig.ask(EASY)) == ("strong", "overload")
        encoder.release.set()


def test_a_slow_encoder_sends_traffic_to_the_reference(start, encoder):
    assert route_of(start(predict=encoder, limits={"encoder_timeout_s": 0.05}).ask()) == (
        "strong",
        "overload",
    )


def test_nobody_queues_behind_a_batch_that_has_taken_half_of_the_time_out(start, encoder):
    rig = start(predict=encoder, limits={"encoder_timeout_s": 1})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rig.ask, HARD)
        eventually(lambda: encoder.batches)
        time.sleep(0.5)
        assert route_of(rig.ask(EASY)) == ("strong", "overload")
        assert rig.metric("encoder_queue") == 1
        encoder.release.set()
    eventually(lambda: route_of(rig.ask(EASY)) == ("cheap", "routed"))


def test_a_failing_encoder_sends_traffic_to_the_reference_until_it_recovers(start, predict):
    encoders = iter([lambda texts: 1 / 0, predict])
    rig = start(predict=lambda texts, _: next(encoders)(texts))
    assert [route_of(rig.ask()) for _ in range(2)] == [("strong", "encoder_error"), ("cheap", "routed")]


def test_a_huge_prompt_is_cut_for_the_encoder_and_forwarded_whole(start, encoder):
    encoder.release.set()
    rig = start(predict=encoder)
    prompt = "start " + "word " * 150_000 + "end"
    assert route_of(rig.ask(prompt))[1] in ("routed", "unfamiliar")
    assert (rig.cheap.seen + rig.strong.seen)[0].body["messages"][0]["content"] == prompt
    [[scored]] = encoder.batches
    assert (scored[:5], scored[-3:], len(scored)) == ("start", "end", 2 * queue.KEPT_CHARS)
