"""The page's figures on a large store: `python -m benchmarks.page [--url postgresql://... of an empty one]`.

The store is made as release 0.1.0 left it, and then migrated. Times are the least of several tries: in CPU
time for SQLite, and by the clock for a server.
"""

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import closing

import orjson
from alembic import command, config
from sqlalchemy import NullPool, create_engine, func, select, text

from benchmarks.store_size import record
from proberoute.router.store_config import StoreConfig
from proberoute.savings.figures import report_traffic
from proberoute.store.clock import DAY_S, HOUR_S
from proberoute.store.database import Database
from proberoute.store.reading import Window
from proberoute.store.records import add_records
from proberoute.store.retention import Retention
from proberoute.store.schema import requests
from proberoute.store.sums import newest_records
from proberoute.store.totals import totals

BATCH = 100
# Each request has one of eight outcomes and one of the keys, so every hour holds many kinds.
_REQUESTS = """
WITH RECURSIVE numbers(n) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows})
INSERT INTO requests (id, completion_id, time, client, status, endpoint, probe, reference, backend, reason,
    decided_backend, decided_reason, candidates, cost_usd, reference_cost_usd, p_success, predicted_loss)
SELECT 'req_' || (1000000000000000000 + n), 'chatcmpl-' || n, {first} + n * {gap_s},
    (10000000 + n * 7919 % 104729 % {keys}) || '00000000', 200, 'chat', '0123456789ab', 'strong',
    CASE WHEN n % 2 = 0 THEN 'cheap' ELSE 'strong' END,
    CASE n / 2 % 4 WHEN 0 THEN 'routed' WHEN 1 THEN 'tool_loop' WHEN 2 THEN 'pinned' ELSE 'unfamiliar' END,
    'cheap', 'routed', '{candidates}', 0.001 + n % 2 * 0.009, 0.01, 0.8, 0.01
FROM numbers
"""
_CHECKS = """
INSERT INTO spot_checks (request_id, time, evidence, backend, reference, probability, result, cost_usd, score,
    reference_score)
SELECT id, time, 'e', 'cheap', 'strong', 0.05, 'judged', 0.015, 1, 1 FROM requests
WHERE CAST(substr(id, 5) AS BIGINT) % 20 = 0
"""


def fill_as_released(url: str, rows: int, days: float, keys: int) -> None:
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    with engine.begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "proberoute.store:migrations")
        command.upgrade(settings, "0001")
        candidates = orjson.dumps(record()["candidates"]).decode().replace(":", r"\:")
        times = {"first": time.time() - days * DAY_S, "gap_s": days * DAY_S / rows}
        connection.execute(text(_REQUESTS.format(rows=rows, keys=keys, candidates=candidates, **times)))
        connection.execute(text(_CHECKS))


def measure(database: Database) -> None:
    timer = time.process_time if database.file else time.perf_counter

    def least_s(work: Callable[[], object], tries: int = 3) -> float:
        return min(timeit.repeat(work, timer=timer, number=1, repeat=tries))

    def load(window: Window) -> None:
        with database.transaction() as connection:
            orjson.dumps(report_traffic(connection, window, {}))
            newest_records(connection, window.viewer or "", window.viewer is None, 20)

    def write_s() -> float:
        batches = [[orjson.dumps(record()) for _ in range(BATCH)] for _ in range(20)]

        def write() -> None:
            with database.transaction() as connection:
                add_records(connection, batches.pop())

        return least_s(write, 20) / BATCH

    started = timer()
    with database.transaction():
        print(f"migration: {timer() - started:.1f} s")
    started, retention = timer(), Retention(database)
    while retention.sweep():
        pass
    with database.transaction() as connection:
        print(f"summing the old records, as a gateway does in the background: {timer() - started:.1f} s")
        count, summed = (
            connection.scalar(select(func.count()).select_from(each)) for each in (requests, totals)
        )
        print(f"{count:,} records, in {summed:,} rows of totals")
        if not database.file:
            connection.execute(text("ANALYZE"))  # as autovacuum does within a minute
    now = time.time()
    windows = {
        "24 hours": Window(now // HOUR_S * HOUR_S - 23 * HOUR_S),
        "30 days": Window(now // DAY_S * DAY_S - 29 * DAY_S),
        "all": Window(),
        "all, for one named key": Window(viewer="1000000100000000"),
        "from 12 hours ago to the second": Window(now - 12 * HOUR_S),
    }
    for name, window in windows.items():
        print(f"{name}: {least_s(lambda window=window: load(window)) * 1000:.0f} ms", flush=True)

    with_totals_s = write_s()
    with database.transaction() as connection:
        connection.execute(text("DROP TRIGGER requests_insert" + ("" if database.file else " ON requests")))
        connection.execute(text("DROP INDEX ix_requests_client"))  # which finds a key's recent requests
    print(f"writing a record: {with_totals_s * 1e6:.0f} µs, and {write_s() * 1e6:.0f} without the page")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=89, help="that the requests are spread over")
    parser.add_argument("--keys", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        url = options.url or f"sqlite:///{folder}/store.db"
        fill_as_released(url, options.rows, options.days, options.keys)
        with closing(Database(StoreConfig(url=url))) as database:
            measure(database)


if __name__ == "__main__":
    main()
