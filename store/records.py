"""Write a request's record, find it again, and attach its score."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from sqlalchemy import Connection, or_, select, update

from proberoute.store import batches
from proberoute.store.schema import requests
from proberoute.store.spend import Amount, correct_spend, utc_day

Record = Mapping[Any, Any]


def client_id(key_digest: str) -> str:
    return key_digest[:16]


def is_an_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 512 and value.isascii() and value.isprintable()


def add_records(connection: Connection, rows: Sequence[bytes]) -> list[Record]:
    """Safe to repeat. Returns the records whose score had come before them."""
    if batches.insert(connection, requests, rows) == len(rows):
        return []
    by_id = {record["id"]: record for record in map(orjson.loads, rows)}
    waiting = select(requests.c.id).where(requests.c.id.in_(by_id), requests.c.status.is_(None))
    fill = update(requests).returning(requests)
    return [
        connection.execute(fill.where(requests.c.id == early).values(by_id[early])).mappings().one()
        for early in connection.scalars(waiting).all()
    ]


def find_records(connection: Connection, client: str, any_id: str) -> Sequence[Record]:
    """By request id or completion id. Two come back if a backend gave the same id twice."""
    named = or_(requests.c.id == any_id, requests.c.completion_id == any_id)
    # Given the bare column, SQLite would pick its index, and read every record of that client.
    query = select(requests).where(named, requests.c.client + "" == client).limit(2)
    return connection.execute(query).mappings().all()


def add_score(connection: Connection, client: str, request_id: str, score: float) -> tuple[Record, bool]:
    """The record, and whether this score was its first. If the record is yet to come, a row waits for it."""
    now = time.time()
    batches.insert(connection, requests, [{"id": request_id, "client": client, "time": now}])
    own = requests.c.id == request_id, requests.c.client == client
    unscored = update(requests).where(*own, requests.c.score.is_(None))
    is_first = connection.execute(unscored.values(score=score, scored_at=now)).rowcount == 1
    return connection.execute(select(requests).where(*own)).mappings().one(), is_first


def correct_record(connection: Connection, record: Record, real: Mapping[str, Any]) -> float:
    """Put the `real` columns in place of a guess, in the record and the spend. Returns the change in cost."""
    guess_usd, values = record["cost_usd"] or 0, dict(real)
    if guess_usd and record["reference_cost_usd"] is not None:
        values["reference_cost_usd"] = record["reference_cost_usd"] * real["cost_usd"] / guess_usd
    still_a_guess = update(requests).where(requests.c.id == record["id"], requests.c.unseen_usd.is_not(None))
    if not connection.execute(still_a_guess.values(values | {"unseen_usd": None})).rowcount:
        return 0
    change = Amount(real["cost_usd"] - guess_usd, -record["unseen_usd"])
    correct_spend(connection, utc_day(record["time"] + (record["total_s"] or 0)), record["client"], change)
    return change.cost_usd
