"""Caps, with real stores. Each `Budget` here stands for one process."""

import asyncio
import random
import shutil
import sqlite3
import time
from contextlib import AsyncExitStack, closing
from unittest.mock import Mock

import pytest

from proberoute.backends.errors import HttpError
from proberoute.backends.usage import Usage
from proberoute.engine.budget import Budget
from proberoute.router.config import parse_config
from proberoute.router.keys import ClientKey
from proberoute.router.prices import Price
from proberoute.store import database, leases, writer
from proberoute.store.records import client_id
from proberoute.store.schema import requests
from proberoute.store.store import Store

A, B = "a" * 64, "b" * 64
BACKENDS = [{"name": "a", "base_url": "http://127.0.0.1:1/v1", "model": "m"}]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "PATIENCE_S", 0.2)
    monkeypatch.setattr(writer, "FLUSH_S", 0.05)
    stores = []

    def start(url=f"sqlite:///{tmp_path}/store.db", **caps):
        config = parse_config({"backends": BACKENDS, "store": url, "caps": caps}, "test")
        stores.append(Store(config, Mock()))
        return Budget(config.caps, [ClientKey(A, ()), ClientKey(B, ())], stores[-1])

    yield start
    for store in stores:
        store.close()


async def ask(budget, worst, cost, client=A, seconds=0.0, stated=0.0, unseen=0.0):
    """What the backend billed, or the refusal."""
    try:
        async with budget.holding(client, worst, stated):
            await asyncio.sleep(seconds)
            budget.charge(client, cost, unseen)
            return cost
    except HttpError as refusal:
        return refusal


def billed(results):
    return sum(each for each in results if not isinstance(each, HttpError))


def together(*asks):
    async def run():
        return await asyncio.gather(*asks)

    return asyncio.run(run())


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def kill(budget):
    """Nothing more reaches the store."""
    budget._store.writer._run = budget._store.writer._write_the_rest = lambda: None
    budget._store.writer._closing.set()
    budget._store.writer._thread.join()


def test_a_burst_at_several_processes_bills_at_most_twice_the_cap(start, store_url):
    budgets = [start(store_url, total={"day_usd": 1}) for _ in range(3)]
    results = together(*(ask(budgets[at % 3], 0.24, 0.24, seconds=0.05) for at in range(200)))
    assert 1 <= billed(results) <= 2
    assert {each.status for each in results if isinstance(each, HttpError)} == {429}


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_sizes_stays_within_twice_the_cap_or_the_cap_and_one_request(start, seed):
    budgets, draw = [start(each_key={"month_usd": 1}) for _ in range(2)], random.Random(seed)
    worsts = [10 ** draw.uniform(-2.5, 0.5) for _ in range(150)]

    async def later(worst):
        budget, cost, seconds = draw.choice(budgets), worst * draw.choice((0.01, 1)), draw.random() / 20
        await asyncio.sleep(draw.random() / 3)
        return await ask(budget, worst, cost, seconds=seconds)

    costs = [each for each in together(*map(later, worsts)) if not isinstance(each, HttpError)]
    assert 0 < sum(costs) <= max(2, 1 + max(costs))


def test_a_burst_whose_answers_turn_out_short_waits_and_is_served(start, monkeypatch):
    monkeypatch.setattr(leases, "PATIENCE_S", 5)
    budgets = [start(total={"day_usd": 1}) for _ in range(2)]
    results = together(*(ask(budgets[at % 2], 0.24, 0.001, seconds=0.01) for at in range(60)))
    assert results == [0.001] * 60


def test_a_request_too_large_for_the_cap_goes_alone_and_its_hold_is_not_used_again(start):
    budget = start(total={"day_usd": 1})

    async def run():
        async with budget.holding(A, 50, 0):
            assert (b"retry-after", b"1") in (await ask(budget, 0.1, 0.1)).headers
            budget.charge(A, 0.5)
        return await asyncio.gather(*(ask(budget, 0.2, 0.2, seconds=0.05) for _ in range(50)))

    assert 0.5 <= billed(asyncio.run(run())) <= 1.5


def test_far_from_a_cap_requests_go_on_while_the_store_is_locked_but_a_restart_refuses(start, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT_S", 0.1)
    budget = start(total={"day_usd": 100})
    until(lambda: budget._leases.renewed_at)
    with closing(sqlite3.connect(budget._store.database.file)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert together(*(ask(budget, 0.02, 0.01) for _ in range(50))) == [0.01] * 50
        (refusal,) = together(ask(start(total={"day_usd": 100}), 0.02, 0.01))
        assert (refusal.status, refusal.code) == (503, "store_unavailable")


def test_what_a_killed_process_had_in_flight_stays_spent(start, monkeypatch):
    monkeypatch.setattr(leases, "DEAD_S", 0)
    killed = start(total={"day_usd": 1})

    async def run():
        async with AsyncExitStack() as in_flight:
            for _ in range(8):
                await in_flight.enter_async_context(killed.holding(A, 0.24, 0))
            kill(killed)

    asyncio.run(run())
    (refusal,) = together(ask(start(total={"day_usd": 1}), 0.24, 0.24))
    assert "used up" in str(refusal)


def test_an_idle_process_that_is_killed_costs_little_and_one_that_stops_costs_nothing(start, monkeypatch):
    monkeypatch.setattr(leases, "DEAD_S", 0)
    for end in (kill, lambda budget: budget._store.close()):
        budget = start(total={"day_usd": 100})
        until(lambda budget=budget: budget._leases.renewed_at)
        end(budget)
    last = start(total={"day_usd": 100})
    assert together(ask(last, 1, 0)) == [0]
    assert last.spent_usd(last.limits[0]) == pytest.approx(1)


def test_a_key_takes_no_more_of_the_total_than_its_own_cap(start):
    budget = start(total={"day_usd": 5}, each_key={"day_usd": 1})

    async def run():
        assert "could cost $56" in str(await ask(budget, 56, 56, stated=56))
        async with budget.holding(A, 500, 0.1):
            assert await ask(budget, 0.5, 0.25, B) == 0.25
            budget.charge(A, 0.1, 400)
        assert "this key's" in str(await ask(budget, 0.1, 0.1))
        assert await ask(budget, 0.5, 0.25, B) == 0.25

    asyncio.run(run())
    assert budget.spent_usd(budget.limits[0]) == pytest.approx(1.5)


def test_many_keys_whose_one_answer_passes_their_own_cap_stay_near_the_total(start):
    keys = [ClientKey(f"{at:02}" * 32, ()) for at in range(40)]
    caps = {"total": {"day_usd": 1}, "each_key": {"day_usd": 0.01}}
    budget = Budget(parse_config({"backends": BACKENDS, "caps": caps}, "test").caps, keys, start()._store)
    results = together(*(ask(budget, 0.3, 0.3, key.client, seconds=0.05) for key in keys))
    assert 0.9 <= billed(results) <= 2 + 0.3


def test_a_request_that_is_cancelled_while_it_waits_holds_nothing(start):
    budget = start(total={"day_usd": 1})

    async def run():
        for wait_s in (0, 0.001, 0.005, 0.01, 0.02):
            task = asyncio.create_task(ask(budget, 10, 0, seconds=9))
            await asyncio.sleep(wait_s)
            task.cancel()
        return await ask(budget, 10, 0.5)

    assert asyncio.run(run()) == 0.5


def test_a_lower_cap_holds_from_the_first_request_after_a_reload(start):
    budget = start(total={"day_usd": 1000})
    assert together(ask(budget, 2, 2)) == [2]
    caps = parse_config({"backends": BACKENDS, "caps": {"total": {"day_usd": 1}}}, "test").caps
    (refusal,) = together(ask(Budget(caps, [], budget._store), 0.01, 0.01))
    assert "$1 a day is used up" in str(refusal)


def test_real_usage_replaces_a_guess_once_whoever_sees_it(start, store_url):
    one, other = budgets = [start(store_url, each_key={"day_usd": 1}) for _ in range(2)]
    together(ask(one, 2, 0.1, unseen=1.9))
    guess = {"cost_usd": 0.1, "unseen_usd": 1.9, "reference_cost_usd": 0.2, "completion_id": "resp_1"}
    one._store.writer.add(requests, {"id": "r", "time": time.time(), "client": client_id(A)} | guess)
    assert together(ask(one, 0.1, 0.1))[0].status == 429
    changes = together(
        *(
            each.correct(A, "resp_1", Usage(10, 900), lambda _: Price(input=60_000, output=0))
            for each in budgets * 3
        )
    )
    assert sorted(changes) == [0] * 5 + [0.5]
    assert together(ask(other, 0.1, 0.1)) == [0.1]
    until(lambda: one.spent_usd(one.limits[0]) == pytest.approx(0.7))
    with one._store.database.transaction() as connection:
        record = connection.execute(requests.select()).one()
    assert (record.cost_usd, record.output_tokens, record.unseen_usd) == (0.6, 900, None)
    assert record.reference_cost_usd == pytest.approx(1.2)


@pytest.mark.parametrize("loss", ["folder", "file", "replaced"])
def test_a_store_that_is_deleted_or_replaced_gets_the_spend_and_what_is_written_next(start, tmp_path, loss):
    file, spare = tmp_path / "data" / "store.db", tmp_path / "spare.db"
    start(f"sqlite:///{spare}")._store.close()
    earlier, *running = [start(f"sqlite:///{file}", total={"day_usd": 1}) for _ in range(3)]
    together(*(ask(each, 0.2, 0.2) for each in (earlier, *running)))
    earlier._store.close()
    until(lambda: all(each.spent_usd(each.limits[0]) > 0.59 for each in running))
    {
        "folder": lambda: shutil.rmtree(file.parent),
        "file": file.unlink,
        "replaced": lambda: spare.replace(file),
    }[loss]()
    for each in running:
        until(lambda each=each: each._leases._replacements and each._store.writer.is_up)
        each._store.add_pin(str(id(each)), "a")
    for each in running:
        each._store.close()
    restarted = start(f"sqlite:///{file}", total={"day_usd": 1})
    assert restarted.spent_usd(restarted.limits[0]) == pytest.approx(0.6)
    assert len(asyncio.run(restarted._store.find_pins([str(id(each)) for each in running], 0))) == 2


def test_what_was_spent_in_an_outage_stays_spent_if_the_gateway_stops_in_it(start, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT_S", 0.1)
    monkeypatch.setattr(writer, "LAST_WRITE_S", 0.2)
    monkeypatch.setattr(leases, "DEAD_S", 0)
    budget = start(total={"day_usd": 100})
    until(lambda: budget._leases.renewed_at)
    with closing(sqlite3.connect(budget._store.database.file)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        results = together(*(ask(budget, 0.6, 0.3) for _ in range(5)))
        budget._store.close()
        budget._store.writer._thread.join()
    restarted = start(total={"day_usd": 100})
    assert together(ask(restarted, 1, 0)) == [0]
    assert restarted.spent_usd(restarted.limits[0]) >= billed(results) == pytest.approx(0.9)
