"""Scored traffic as a RESULTS table."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sqlalchemy import Connection

from proberoute.lab.tables import read_results
from proberoute.lab.tables.cells import ROW, Cells
from proberoute.lab.tables.reading import read_table
from proberoute.lab.traffic.balance import balanced, check_still_true
from proberoute.lab.traffic.prompts import NOTHING_CAPTURED, Exported, as_utc, frame_of, lots
from proberoute.probes.conversation import instructions_of
from proberoute.probes.errors import TableError
from proberoute.store.captured import captured_requests, captured_scores, captures_of
from proberoute.store.reading import Window

HOW_TO_LABEL = (
    "  proberoute export prompts --config router.yaml --out prompts.parquet\n"
    "  proberoute collect prompts.parquet --config router.yaml --out labelled.parquet"
)


def export_results(
    connection: Connection, window: Window, heads: dict[str, str], labelled: Path, limit: int
) -> Exported:
    """The labelled sample whole, and then the scored traffic that agrees with it, marked as biased."""
    sample = read_results(labelled)
    sample = sample.take(~sample.prompts.in_split("biased"))  # an older export's
    if not len(sample) or "routed_to" not in sample.prompts.columns:
        raise TableError(
            f"{labelled} is no labelled sample of traffic, with a routed_to column. Make one:\n\n"
            + HOW_TO_LABEL
        )
    scores = _scores(connection, window, heads)
    # By the store's times, as a spreadsheet may rewrite the table's. An expired sample is older than all.
    drawn = frame_of(connection, captured_requests(Window())).filter(pl.col("id").is_in(sample.prompts.ids))
    check_still_true(scores.filter(pl.col("time") > (drawn["time"].max() or 0)), sample, labelled)
    others = scores.filter(~pl.col("id").is_in(sample.prompts.ids), pl.col("model").is_in(sample.models))
    kept, notes = balanced(others, sample)
    if unknown := sorted(set(scores["model"]) - set(sample.models)):
        notes.append(f"Scores of {', '.join(unknown)}: left out, as {labelled} has no model of that name.")
    kept = _with_prompts(connection, kept, limit).select(
        "id", "prompt", "messages", "model", "score", "source"
    )
    notes.append(
        f"Added {len(kept):,} scores from traffic to {len(sample):,} labelled prompts. They help to fit the "
        "heads. Calibration, the promise and `evaluate` rest on the labelled prompts alone."
    )
    rows = [_labelled_rows(labelled), kept.with_columns(split=pl.lit("biased"))]
    return Exported(pl.concat(rows, how="diagonal_relaxed"), notes)


def export_raw(connection: Connection, window: Window, heads: dict[str, str], limit: int) -> Exported:
    """Every score as it was given. All are marked as biased, so `train` refuses them alone."""
    scores = _with_prompts(connection, _scores(connection, window, heads), limit)
    if scores.is_empty():
        raise TableError(f"no captured prompt has feedback or a spot check; {NOTHING_CAPTURED}")
    table = scores.select(
        *("id", "prompt", "messages", "model", "score", "source", "probability", "routed_to"),
        time=as_utc(scores["time"]),
        split=pl.lit("biased"),
    )
    return Exported(
        table, ["These scores are no fair sample of any model. To train, give --labelled instead."]
    )


def _scores(connection: Connection, window: Window, heads: dict[str, str]) -> pl.DataFrame:
    scores = pl.concat(frame_of(connection, query) for query in captured_scores(window))
    return scores.with_columns(pl.col("routed_to").replace(heads), model=pl.col("backend").replace(heads))


def _with_prompts(connection: Connection, scores: pl.DataFrame, limit: int) -> pl.DataFrame:
    ids = scores["id"].unique()
    ids = ids.gather(np.argsort(lots(ids, "results"))[:limit])
    rows = [(each.id, each.prompt, _instructed(each)) for each in captures_of(connection, ids.to_list())]
    prompts = pl.DataFrame(rows, dict.fromkeys(("id", "prompt", "messages"), pl.String), orient="row")
    return prompts.join(scores, "id", maintain_order="left_right")


def _instructed(capture: Any) -> str | None:
    """What a probe reads of a request, as messages. None: its prompt is all."""
    if not (instructions := instructions_of(capture.messages, capture.params.get("tools"))):
        return None
    return json.dumps(
        [{"role": "system", "content": instructions}, {"role": "user", "content": capture.prompt}]
    )


def _labelled_rows(path: Path) -> pl.DataFrame:
    """With every column, as answers and error types train heads of their own."""
    cells = Cells(read_table(path), path)
    table = cells.table.with_columns(cells.numbers("score", highest=1), id=cells.words("id"))
    is_fair = cells.spellings("split").ne_missing("biased")
    return table.filter(is_fair).drop(ROW).with_columns(source=pl.lit("labelled"))
