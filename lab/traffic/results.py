"""Scored traffic as a RESULTS table, brought into line with a fair sample of the same traffic."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sqlalchemy import Connection

from proberoute.lab.tables import Results, read_results
from proberoute.lab.tables.cells import ROW, Cells
from proberoute.lab.tables.reading import read_table
from proberoute.lab.traffic.prompts import NOTHING_CAPTURED, Exported, as_utc, frame_of, lots
from proberoute.lab.wording import percent, points
from proberoute.probes.conversation import instructions_of
from proberoute.probes.errors import TableError
from proberoute.probes.prediction import Bools, Floats
from proberoute.store.captured import captured_requests, captured_scores, captures_of
from proberoute.store.reading import Window

_FEWEST = 20  # labelled prompts for a mean to aim at
_SCORE_COLUMNS = ("id", "prompt", "messages", "model", "score", "source")
_Z = 2.33  # one-sided 99%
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
        problem = f"{labelled} is no labelled sample of traffic, with a routed_to column"
        raise TableError(f"{problem}. Make one:\n\n{HOW_TO_LABEL}")
    scores = _scores(connection, window, heads)
    # By the store's times, as a spreadsheet may rewrite the table's. An expired sample is older than all.
    drawn = frame_of(connection, captured_requests(Window())).filter(pl.col("id").is_in(sample.prompts.ids))
    _check_still_true(scores.filter(pl.col("time") > (drawn["time"].max() or 0)), sample, labelled)
    others = scores.filter(~pl.col("id").is_in(sample.prompts.ids), pl.col("model").is_in(sample.models))
    kept, notes = _balanced(others, sample)
    if unknown := sorted(set(scores["model"]) - set(sample.models)):
        notes.append(f"Scores of {', '.join(unknown)}: left out, as {labelled} has no model of that name.")
    kept = _with_prompts(connection, kept, limit).select(_SCORE_COLUMNS)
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
    table = scores.select(*_SCORE_COLUMNS, "probability", "routed_to", time=as_utc(scores["time"]))
    note = "These scores are no fair sample of any model. To train, give --labelled instead."
    return Exported(table.with_columns(split=pl.lit("biased")), [note])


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
    turns = {"system": instructions, "user": capture.prompt}
    return json.dumps([{"role": role, "content": content} for role, content in turns.items()])


def _labelled_rows(path: Path) -> pl.DataFrame:
    """With every column, as answers and error types train heads of their own."""
    cells = Cells(read_table(path), path)
    table = cells.table.with_columns(cells.numbers("score", highest=1), id=cells.words("id"))
    is_fair = cells.spellings("split").ne_missing("biased")
    return table.filter(is_fair).drop(ROW).with_columns(source=pl.lit("labelled"))


def _balanced(scores: pl.DataFrame, sample: Results) -> tuple[pl.DataFrame, list[str]]:
    """People score the answers that they choose to, and no logged probability says which. But where the
    chance of being scored depends on the score, it can be undone: drop high scores, or low ones, at random
    until the mean is that of the fair sample on the same side of the router's decision."""
    kept, notes, keys = [scores.clear()], [], ("source", "model", "routed_to")
    for (source, model, routed_to), group in scores.sort(keys).group_by(keys, maintain_order=True):
        fair = sample.score[_side(sample, routed_to), sample.models.index(model)]
        fair = fair[np.isfinite(fair)]
        kind = source.replace("_", " ").capitalize()
        subject = f"{kind} scores of {model}, where routing chose {routed_to}"
        if len(fair) < _FEWEST:
            notes.append(f"{subject}: left out, as only {len(fair)} labelled prompts could vouch for them.")
            continue
        score, weight = group["score"].to_numpy(), 1 / group["probability"].to_numpy()
        kept.append(group.filter(_thinned(weight * (score - fair.mean()), lots(group["id"], source + model))))
        notes.append(
            f"{subject}: {percent(float(np.average(score, weights=weight)))} against "
            f"{percent(fair.mean())} in the labelled sample, so {len(kept[-1]):,} of {len(group):,} are kept."
        )
    return pl.concat(kept), notes


def _check_still_true(later: pl.DataFrame, sample: Results, path: Path) -> None:
    """Spot checks are drawn at random. If later ones show more loss, balancing would only hide the change."""
    checks = later.filter(source="spot_check")
    is_cheap = pl.col("model") == pl.col("routed_to")
    pairs = checks.filter(is_cheap).join(checks.filter(~is_cheap), "id", suffix="_reference")
    for (cheap, reference), group in pairs.group_by("model", "model_reference"):
        if not {cheap, reference} <= set(sample.models):
            continue
        sides = sample.score[_side(sample, cheap)]
        then = sides[:, sample.models.index(reference)] - sides[:, sample.models.index(cheap)]
        then, now = then[np.isfinite(then)], (group["score_reference"] - group["score"]).to_numpy()
        if min(len(then), len(now)) < _FEWEST:
            continue
        weight = 1 / group["probability"].to_numpy()
        weight /= weight.sum()
        variance = then.var() / len(then) + weight**2 @ (now - weight @ now) ** 2
        if weight @ now - then.mean() > _Z * np.sqrt(variance):
            raise TableError(
                f"{path} is out of date. On the prompts routed to {cheap} it has a loss of "
                f"{points(then.mean())} points, but {len(now):,} later spot checks show "
                f"{points(weight @ now)}. Export prompts again, and collect them under a new --out"
            )


def _side(sample: Results, routed_to: str) -> Bools:
    is_test = sample.prompts.in_split("test")
    names = sample.prompts.columns["routed_to"].cast(pl.String).str.strip_chars().str.to_lowercase()
    side: Bools = names.eq_missing(routed_to.lower()).to_numpy() & ~is_test
    return side


def _thinned(excess: Floats, lot: Floats) -> Bools:
    """Which to keep, so that what lies over the aim cancels what lies under it."""
    over, under = excess[excess > 0].sum(), -excess[excess < 0].sum()
    is_surplus = excess > 0 if over > under else excess < 0
    keep: Bools = ~is_surplus | (lot * max(over, under) < min(over, under))
    return keep
