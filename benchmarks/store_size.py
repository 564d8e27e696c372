"""The store as it fills: `python benchmarks/store_size.py [--url postgresql://... of an empty database]`.

Times are the least of several tries: in CPU time for SQLite, and by the clock for a server.
"""

import argparse
import itertools
import os
import random
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import orjson
from sqlalchemy import text

from proberoute.router.store_config import StoreConfig
from proberoute.server.exchange import new_request_id, signed_id
from proberoute.store.database import Database
from proberoute.store.records import add_records, add_score, find_records
from proberoute.store.retention import DAY_S, Retention
from proberoute.store.spend import Spend

CLIENTS = [os.urandom(8).hex() for _ in range(100)]
BATCH = 2000


def record(age_days: float = 0) -> dict[str, Any]:
    figures = ("p_success", "output_tokens", "cost_usd", "utility")
    candidates = [{"name": name} | {key: random.random() for key in figures} for name in ("cheap", "strong")]
    return (
        {
            "id": signed_id(new_request_id(), ""),
            "completion_id": f"chatcmpl-{os.urandom(14).hex()}",
            "status": 200,
        }
        | {"time": time.time() - age_days * DAY_S, "client": random.choice(CLIENTS), "candidates": candidates}
        | {"expires": time.time() + (90 - age_days) * DAY_S}
        | {"endpoint": "chat", "probe": "0123456789ab", "reference": "strong", "input_tokens": 900}
        | {"backend": "cheap", "decided_backend": "cheap", "reason": "routed", "decided_reason": "routed"}
        | dict.fromkeys(
            ("p_success", "cost_usd", "reference_cost_usd", "decide_s", "total_s"), random.random()
        )
    )


def measure(database: Database, most_rows: int) -> None:
    def least_ms(work: Callable[[], object], tries: int = 50) -> str:
        timer = time.process_time if database.file else time.perf_counter
        return f"{min(timeit.repeat(work, timer=timer, number=1, repeat=tries)) * 1000:.3g}"

    def do(work: Callable[..., Any], *arguments: Any) -> Any:
        with database.transaction() as connection:
            return work(connection, *arguments)

    writer, retention, known = Spend(), Retention(database), []
    for client in CLIENTS:
        writer.add(client, 1)
    do(writer.save, writer.unsaved())
    print("| records | MB | write 2,000 | find | score | read spend | delete 2,000 |\n" + "|---" * 7 + "|")
    for rows in range(BATCH, most_rows + 1, BATCH):
        records = [record() for _ in range(BATCH)]
        known += [(each["client"], each["completion_id"], each["id"]) for each in records[:20]]
        do(add_records, list(map(orjson.dumps, records)))
        if rows not in (10_000, 100_000, most_rows):
            continue
        picks = itertools.cycle(random.sample(known, 100))
        old = [[orjson.dumps(record(100)) for _ in range(BATCH)] for _ in range(3)]
        cells = [
            least_ms(lambda old=old: do(add_records, old.pop()), 3),
            least_ms(lambda picks=picks: do(find_records, *next(picks)[:2])),
            least_ms(lambda picks=picks: do(add_score, *next(picks)[::2], 1.0)),
            least_ms(lambda: do(Spend().read_others)),
            least_ms(lambda: retention.sweep(), 3),
        ]
        query = text("SELECT pg_total_relation_size('requests')")
        size = database.file.stat().st_size if database.file else do(lambda db, query=query: db.scalar(query))
        print(f"| {rows:,} | {size / 1e6:.0f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(Database(StoreConfig(url=options.url or f"sqlite:///{folder}/store.db")), options.rows)


if __name__ == "__main__":
    main()
