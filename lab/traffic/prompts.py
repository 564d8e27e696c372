"""Captured traffic as a PROMPTS table: a sample in which every request had the same chance."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import polars as pl
from sqlalchemy import Connection, Select

from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.translation import Translation
from proberoute.lab.tables.prompt_formats import Conversation, parse_conversation
from proberoute.lab.tables.prompts import SERVED_COLUMNS
from proberoute.lab.tables.writing import PRIVATE, check_writable, write_table
from proberoute.probes.errors import TableError
from proberoute.probes.hashing import exact_hashes
from proberoute.probes.prediction import Floats
from proberoute.router.config import load_config
from proberoute.store.captured import captured_requests, captures_of
from proberoute.store.reading import Window, find_store, reading, utc

NOTHING_CAPTURED = (
    "set `capture: {sample_rate: ...}` in the config, reload, and send requests whose model is `auto`; "
    "or widen --since, --until and --client"
)
_KINDS = {"time": pl.Float64, "probability": pl.Float64, "score": pl.Float64}


class Exported(NamedTuple):
    table: pl.DataFrame
    notes: list[str]


def write_export(
    export: Callable[[Connection, Window, dict[str, str]], Exported],
    config: Path,
    store: str | None,
    window: Window,
    out: Path,
) -> None:
    """`export` is given each backend's head, since `collect` files results under that."""
    check_writable(out)
    with reading(find_store(config, store), window) as connection:
        heads = {backend.name: backend.head or backend.name for backend in load_config(config).backends}
        table, notes = export(connection, window, heads)
    write_table(table, out, PRIVATE)  # it holds users' prompts, as the store does
    print(*notes, f"Wrote {out}.", sep="\n")


def export_prompts(connection: Connection, window: Window, heads: dict[str, str], limit: int) -> Exported:
    """In random order, so that a `collect` that stops early has labelled a fair sample too."""
    captured = frame_of(connection, captured_requests(window))
    if captured.is_empty():
        raise TableError(f"the store has no captured prompt that a probe would route; {NOTHING_CAPTURED}")
    rates = captured["probability"].to_numpy()
    # A request is captured at its rate and then kept at lowest / rate, which comes to the lowest for all.
    ranks = lots(captured["id"], "prompts") * rates
    drawn = captured[np.argsort(ranks)[: int((ranks <= rates.min()).sum())]]

    rows: list[tuple[object, ...]] = []
    unsendable = 0
    for capture in captures_of(connection, drawn["id"].to_list()):
        if len(rows) == limit:
            break
        if chat := as_chat(capture.endpoint, capture.messages, capture.params, capture.needs):
            messages, params = (orjson.dumps(part).decode() if part else None for part in chat)
            client = capture.key_name or capture.client[:8] or None
            served = capture.served_by, capture.answer, capture.input_tokens, capture.output_tokens
            reusable = served if capture.served_by else [None] * len(served)
            asked = capture.id, capture.prompt, messages, params
            rows.append((*asked, client, capture.cached_tokens, *reusable))
        else:
            unsendable += 1
    cannot = "hold what the chat API cannot ask again: a file, a provider's own tool or a begun answer"
    if not rows:
        raise TableError(f"all {unsendable:,} captured requests {cannot}")
    columns = dict.fromkeys(("id", "prompt", "messages", "params", "client"), pl.String)
    table = pl.DataFrame(rows, {**columns, "cached_tokens": pl.Int64, **SERVED_COLUMNS}, orient="row")
    table = table.join(drawn.drop("probability"), "id", maintain_order="left")
    table = table.with_columns(pl.col("routed_to").replace(heads), time=as_utc(table["time"]))

    notes = [f"Drew {len(table):,} of {len(captured):,} captured prompts at random."]
    if len(drawn) < min(limit, len(captured)):
        notes.append(
            f"The capture rate varied, so all traffic is sampled at the lowest, {rates.min():g}. "
            "For more prompts, choose a time of one rate with --since."
        )
    if unsendable:
        notes.append(f"Passed over {unsendable:,} that {cannot}. A promise will not cover such requests.")
    return Exported(table, notes)


def as_chat(
    api: Any, history: list[dict[str, Any]], params: dict[str, Any], needs: list[str]
) -> tuple[Conversation, dict[str, Any]] | None:
    """A capture in the API that `collect` speaks. None if that cannot ask the same."""
    # A provider's own tools are not captured, and a stored conversation's earlier turns never came by.
    is_stored = params.get("previous_response_id") or params.get("conversation")
    if is_stored or ("tools" in needs and "tools" not in params):
        return None
    try:
        if api != "chat":
            body = params | {"input" if api == "responses" else "messages": history}
            params = Translation(body, api, "chat").body
            history = params.pop("messages")
        orjson.dumps(params)  # a table cannot hold half of a surrogate pair
        messages, _ = parse_conversation(json.dumps(history))
    except (UntranslatableError, KeyError, TypeError, ValueError, AttributeError):
        return None
    return (messages, params) if len(messages) == len(history) else None


def frame_of(connection: Connection, query: Select[Any]) -> pl.DataFrame:
    columns = {name: _KINDS.get(name, pl.String) for name in query.selected_columns.keys()}  # noqa: SIM118
    parts = connection.execute(query, execution_options={"yield_per": 20_000}).partitions()
    frames = (pl.DataFrame(list(map(tuple, part)), columns, orient="row") for part in parts)
    return pl.concat([pl.DataFrame(schema=columns), *frames])


def lots(ids: Sequence[str] | pl.Series, purpose: str) -> Floats:
    """A fixed random number from 0 to 1 for each request, so that a larger sample holds the smaller."""
    return exact_hashes(purpose + each for each in ids).view(np.uint64) / 2.0**64


def as_utc(seconds: pl.Series) -> pl.Series:
    return pl.Series([utc(each) for each in seconds], dtype=pl.String)
