"""`POST /v1/feedback` and `GET /v1/requests/ID`. To a client key, another key's request does not exist."""

import re
import time
from datetime import UTC, datetime
from functools import partial

from proberoute.backends.client import Json
from proberoute.backends.errors import HttpError
from proberoute.server.exchange import signed_id
from proberoute.server.schemas import RECORD_TIMES, Feedback
from proberoute.server.store_metrics import StoreMetrics
from proberoute.store.records import Record, add_score, client_id, find_records, is_an_id
from proberoute.store.store import Store
from proberoute.store.writer import FLUSH_S

_PATIENCE_S = 4 * FLUSH_S
_ID = re.compile(r"(req_([0-9a-f]{12})[0-9a-f]{12})[0-9a-f]{8}")
_LONGEST_REQUEST_S = 3600


async def take_feedback(store: Store, metrics: StoreMetrics, client: str, given: Feedback) -> Feedback:
    """Returns only once the score is committed."""
    given_id, score = given.id, given.score

    def count(scored: tuple[Record, bool]) -> None:
        record, is_first = scored
        if is_first:
            metrics.scored(record)

    # The record goes first if it can: after a crash, a score without it would say little.
    record = await _find(store, client, given_id)
    if record is None and not _is_recent_request_of(client, given_id):
        raise _not_found(given_id)
    request_id = record["id"] if record else given_id
    scoring = partial(add_score, client=client_id(client), request_id=request_id, score=score)
    record, _ = await store.write(scoring, then=count)
    if record["score"] != score:  # the same score again is a retry
        message = f"this request already has the score {record['score']:g}, and takes only one"
        raise HttpError(409, "already_scored", message, "id")
    return Feedback(id=request_id, score=score)


async def show_request(store: Store, client: str, given_id: str) -> Json:
    record = await _find(store, client, given_id)
    if record is None:
        raise _not_found(given_id)
    times = {name: record[name] and datetime.fromtimestamp(record[name], UTC) for name in RECORD_TIMES}
    shown = {str(name): value for name, value in record.items()}
    return shown | times | {"client": client[:8] or None, "candidates": record["candidates"] or []}


async def _find(store: Store, client: str, given_id: str) -> Record | None:
    if not is_an_id(given_id):
        return None
    search = partial(find_records, client=client_id(client), any_id=given_id)
    found = await store.wait_for(search, _PATIENCE_S, lambda rows: any(row["status"] for row in rows))
    if len(found) > 1:
        message = f"backends gave {given_id!r} to several answers; use the x-proberoute-request-id header"
        raise HttpError(409, "ambiguous_id", message, "id")
    return found[0] if found else None


def _not_found(given_id: str) -> HttpError:
    message = f"no finished request has the id {given_id[:100]!r}, among those of this client key"
    return HttpError(404, "request_not_found", message, "id")


def _is_recent_request_of(client: str, request_id: str) -> bool:
    if not (match := _ID.fullmatch(request_id)):
        return False
    age_s = time.time() - int(match[2], 16) / 1000
    return request_id == signed_id(match[1], client) and abs(age_s) < _LONGEST_REQUEST_S
