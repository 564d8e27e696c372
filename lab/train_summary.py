"""What `train` tells its user: how good each head is, what to expect, and the config to serve."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from proberoute.lab.explain import steps_table
from proberoute.lab.train_config import config_for
from proberoute.learn.examples import ASSUMED_OUTPUT_TOKENS
from proberoute.learn.fitting.metrics import mean_auroc
from proberoute.probes.error_types import ERROR_TYPES
from proberoute.probes.errors import ConfigError
from proberoute.probes.probe import Probe
from proberoute.router.prices import Price
from proberoute.router.router import Offer, Router


def print_summary(probe: Probe, folder: Path, prices: Mapping[str, Price | None]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    held_out = probe.held_out
    read = " and ".join(f"layer {cell.layer} ({cell.pooling} pooling)" for cell in probe.card.chosen)
    console.print(f"Trained on {len(held_out.hashes):,} prompts, from {read} of {probe.card.encoder.model}.")
    if probe.instruction_heads:
        console.print("Their instructions vary, so it reads those too. Unfamiliar ones go to the reference.")
    fits = {"held-out AUROC": (held_out.score, held_out.p_success)}
    if (checks := probe.checks) and checks.drafts.any():
        p_right = np.full(checks.score.shape, np.nan)
        p_right[:, checks.drafts] = checks.p_right
        fits["given the answer"] = np.where(np.isnan(p_right), np.nan, checks.score), p_right
    figures = (Column(name, justify="right") for name in ("labels", "accuracy", *fits))
    table = Table(Column("model", overflow="fold"), *figures, box=box.SIMPLE)
    for at, head in enumerate(probe.card.heads):
        aurocs = [mean_auroc(score[:, [at]], chance[:, [at]]) for score, chance in fits.values()]
        ranked = (f"{one.value:.3f} ({one.low:.2f}-{one.high:.2f})" if one else "-" for one in aurocs)
        table.add_row(head.name, f"{head.labels:,}", f"{head.accuracy:.1%}", *ranked)
    console.print(table)
    if probe.type_heads:
        console.print("Error types: the share of prompts, and the held-out AUROC of predicting it.")
        console.print(_error_types(probe))
    for note in _notes(probe, prices):
        console.print(note)
    console.print(
        "\nAdd the first line to the config that you collected with, or save all this as router.yaml "
        "and check each base_url and model. Then run `proberoute serve --config router.yaml`.\n"
    )
    console.print(config_for(probe, folder, prices), soft_wrap=True, end="")


def _error_types(probe: Probe) -> Table:
    figures = (Column(name.replace("_", " "), justify="right") for name in ERROR_TYPES)
    table = Table(Column("model", overflow="fold"), *figures, box=box.SIMPLE)
    for head in probe.card.heads:
        if cells := [
            f"{one.share:.0%}" + (f" ({one.auroc:.2f})" if one.auroc else "") for one in head.error_types
        ]:
            table.add_row(head.name, *cells)
    return table


def _sampling_notes(probe: Probe) -> Iterator[str]:
    from_types = probe.type_heads.sampled if probe.type_heads else ()
    for at, head in enumerate(probe.card.heads):
        if head.samples and at not in from_types:
            yield (
                f"{head.name} is predicted by its own head. With {head.samples.of} in the table too, and "
                "`collect --samples K`, it is chosen only where the error type says that resampling helps."
            )


def _notes(probe: Probe, prices: Mapping[str, Price | None]) -> Iterator[str | Table]:
    if probe.card.builds_on_starter:
        yield "It builds on the starter probe, which improved its held-out predictions."
    for head in probe.card.heads:
        if head.accuracy == 1:
            yield f"{head.name} is always right here. If it is also the cheapest, use it with no router."
        elif head.accuracy == 0:
            yield f"{head.name} is always wrong here. Check its answers and the grader."
        if head.absurd_lengths:
            yield (
                f"{head.absurd_lengths:,} of {head.name}'s output_tokens dwarf all the others, and count as "
                f"missing. The longest kept is {head.max_output_tokens:,.0f}."
            )
    yield from _sampling_notes(probe)
    if unmeasured := [head.name for head in probe.card.heads if not head.measured_lengths]:
        is_all = len(unmeasured) == len(probe.heads)
        assumed = f"{ASSUMED_OUTPUT_TOKENS} tokens" if is_all else "the others' mean length"
        which = "any model" if is_all else ", ".join(unmeasured)
        yield f"No output_tokens for {which}: answers count as {assumed}."
    if len(probe.heads) == 1:
        yield "One model leaves nothing to route. `predict` works; to save, add another model's results."
        return
    if unpriced := [name for name, price in prices.items() if price is None]:
        yield f"No price is known for {', '.join(unpriced)}. Give --prices to see the saving."
        return
    try:
        router = Router(probe, [Offer(name, price) for name, price in prices.items() if price])
        yield router.summary
        if router.plans:
            yield steps_table(router.plans.steps)
    except ConfigError as error:
        yield f"Note: {error}."
