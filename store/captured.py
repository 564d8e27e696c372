"""Read captured requests, and the scores that they were given."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Select, case, func, literal, select

from proberoute.store.reading import Window
from proberoute.store.schema import captures, requests, spot_checks

# No probe decides these, so they say nothing of what a probe will meet.
_UNSCORED = "pinned", "passthrough", "backend_state", "tool_loop", "too_long", "unsupported", "no_text"
_CHUNK = 500
_CAPTURED = requests.join(captures, captures.c.request_id == requests.c.id)
_ROUTED_TO = func.coalesce(requests.c.shadow_backend, requests.c.decided_backend).label("routed_to")
_REASON = func.coalesce(requests.c.shadow_reason, requests.c.decided_reason)


def captured_requests(window: Window) -> Select[Any]:
    """Without their text, which may be large."""
    columns = requests.c.id, requests.c.time, _ROUTED_TO, requests.c.capture_probability.label("probability")
    is_wanted = window.holds(), captures.c.expires > time.time(), _REASON.not_in(_UNSCORED)
    return select(*columns).select_from(_CAPTURED).where(*is_wanted)


def captured_scores(window: Window) -> list[Select[Any]]:
    """Feedback, then each side of the spot checks. `probability` is that of capture and check together."""
    base = captured_requests(window)
    checked = base.join(spot_checks, spot_checks.c.request_id == requests.c.id)
    both = requests.c.capture_probability * spot_checks.c.probability * spot_checks.c.judge_chance
    answered = base.where(requests.c.status == 200)
    return [
        query.with_only_columns(
            *(requests.c.id, requests.c.time, _ROUTED_TO, probability.label("probability")),
            *(literal(source).label("source"), backend.label("backend"), score.label("score")),
        ).where(score.is_not(None))
        for query, probability, source, backend, score in (
            (answered, requests.c.capture_probability, "feedback", requests.c.backend, requests.c.score),
            (checked, both, "spot_check", spot_checks.c.backend, spot_checks.c.score),
            (checked, both, "spot_check", spot_checks.c.reference, spot_checks.c.reference_score),
        )
    ]


def captures_of(connection: Connection, ids: Sequence[str]) -> Iterator[Any]:
    """In the order of `ids`, and read only as far as the caller goes."""
    columns = captures.c.prompt, captures.c.messages, captures.c.params, captures.c.needs
    own = (requests.c[name] for name in ("id", "endpoint", "client", "key_name", "cached_tokens"))
    # An answer that a plan kept was picked for looking right, so it is no fair sample of its model.
    is_fair = requests.c.added_wait_s.is_(None) & requests.c.check.is_(None)
    served = case((is_fair, requests.c.backend)).label("served_by"), captures.c.answer
    query = select(*own, *columns, *served, requests.c.input_tokens, requests.c.output_tokens).select_from(
        _CAPTURED
    )
    for start in range(0, len(ids), _CHUNK):
        chunk = ids[start : start + _CHUNK]
        found = {row.id: row for row in connection.execute(query.where(requests.c.id.in_(chunk)))}
        yield from (found[each] for each in chunk if each in found)
