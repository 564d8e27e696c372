"""Recorded traffic as tables: a fair sample of its prompts, and its scores with their bias undone."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import polars as pl
from sqlalchemy import Connection, Select

from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.translation import Translation
from proberoute.lab.tables import Results, read_results
from proberoute.lab.tables.cells import ROW, Cells
from proberoute.lab.tables.prompt_formats import Conversation, parse_conversation
from proberoute.lab.tables.prompts import SERVED_COLUMNS
from proberoute.lab.tables.reading import read_table
from proberoute.lab.tables.writing import PRIVATE, check_writable, write_table
from proberoute.lab.wording import percent, points
from proberoute.probes.conversation import instructions_of
from proberoute.probes.errors import TableError
from proberoute.probes.hashing import exact_hashes
from proberoute.probes.prediction import Bools, Floats
from proberoute.router.config import load_config
from proberoute.store.captured import captured_requests, captured_scores, captures_of
from proberoute.store.reading import Window, find_store, reading, utc

_NOTHING_CAPTURED = (
    "set `capture: {sample_rate: ...}` in the config, reload, and send requests whose model is `auto`; "
    "or give another --route, --since, --until or --client"
)
_KINDS = {"time": pl.Float64, "probability": pl.Float64, "score": pl.Float64}
_FEWEST = 20  # labelled prompts for a mean to aim at
_SCORE_COLUMNS = ("id", "prompt", "messages", "model", "score", "source")
_Z = 2.33  # one-sided 99%
HOW_TO_LABEL = (
    "  proberoute export prompts --config router.yaml --out prompts.parquet\n"
    "  proberoute collect prompts.parquet --config router.yaml --out labelled.parquet"
)


class Exported(NamedTuple):
    table: pl.DataFrame
    notes: list[str]


def write_export(
    export: Callable[[Connection, Window, dict[str, str]], Exported],
    config: Path,
    store: str | None,
    route: str,
    window: Window,
    out: Path,
) -> None:
    """`export` is given each backend's head, since `collect` files results under that."""
    check_writable(out)
    heads = {each.name: each.head or each.name for each in load_config(config).of_route(route).backends}
    with reading(find_store(config, store), window) as connection:
        table, notes = export(connection, replace(window, route=route), heads)
    write_table(table, out, PRIVATE)  # it holds users' prompts, as the store does
    print(*notes, f"Wrote {out}.", sep="\n")


def export_prompts(connection: Connection, window: Window, heads: dict[str, str], limit: int) -> Exported:
    """In random order, so that a `collect` that stops early has labelled a fair sample too."""
    captured = _frame_of(connection, captured_requests(window))
    if captured.is_empty():
        raise TableError(f"the store has no captured prompt that a probe would route; {_NOTHING_CAPTURED}")
    rates = captured["probability"].to_numpy()
    # A request is captured at its rate and then kept at lowest / rate, which comes to the lowest for all.
    ranks = _lots(captured["id"], "prompts") * rates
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
    table = table.with_columns(pl.col("routed_to").replace(heads), time=_as_utc(table["time"]))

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


def _frame_of(connection: Connection, query: Select[Any]) -> pl.DataFrame:
    columns = {name: _KINDS.get(name, pl.String) for name in query.selected_columns.keys()}  # noqa: SIM118
    parts = connection.execute(query, execution_options={"yield_per": 20_000}).partitions()
    frames = (pl.DataFrame(list(map(tuple, part)), columns, orient="row") for part in parts)
    return pl.concat([pl.DataFrame(schema=columns), *frames])


def _lots(ids: Sequence[str] | pl.Series, purpose: str) -> Floats:
    """A fixed random number from 0 to 1 for each request, so that a larger sample holds the smaller."""
    return exact_hashes(purpose + each for each in ids).view(np.uint64) / 2.0**64


def _as_utc(seconds: pl.Series) -> pl.Series:
    return pl.Series([utc(each) for each in seconds], dtype=pl.String)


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
    drawn = _frame_of(connection, captured_requests(Window())).filter(pl.col("id").is_in(sample.prompts.ids))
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
        raise TableError(f"no captured prompt has feedback or a spot check; {_NOTHING_CAPTURED}")
    table = scores.select(*_SCORE_COLUMNS, "probability", "routed_to", time=_as_utc(scores["time"]))
    note = "These scores are no fair sample of any model. To train, give --labelled instead."
    return Exported(table.with_columns(split=pl.lit("biased")), [note])


def _scores(connection: Connection, window: Window, heads: dict[str, str]) -> pl.DataFrame:
    scores = pl.concat(_frame_of(connection, query) for query in captured_scores(window))
    return scores.with_columns(pl.col("routed_to").replace(heads), model=pl.col("backend").replace(heads))


def _with_prompts(connection: Connection, scores: pl.DataFrame, limit: int) -> pl.DataFrame:
    ids = scores["id"].unique()
    ids = ids.gather(np.argsort(_lots(ids, "results"))[:limit])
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
        excess = weight * (score - fair.mean())
        kept.append(group.filter(_thinned(excess, _lots(group["id"], source + model))))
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
