"""From a RESULTS table to a probe, and what `train` then says: how good it is, and how to serve it."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic import ValidationError
from rich.table import Table

from proberoute.lab.prices import prices_of
from proberoute.lab.tables import Results
from proberoute.lab.terminal import figures_table, plain_console, progress_bars
from proberoute.learn.answers import graded_answers
from proberoute.learn.examples import ASSUMED_OUTPUT_TOKENS, MIN_PROMPTS, Examples, check_enough
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting.metrics import mean_auroc
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.error_types import ERROR_TYPES
from proberoute.probes.errors import ConfigError, TableError
from proberoute.probes.folder import load_probe, save_probe
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.instructions import jobs_of, whole_texts
from proberoute.probes.probe import Probe
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.probes.spec import EncoderSpec
from proberoute.router.config import BackendConfig
from proberoute.router.known import makers_url
from proberoute.router.policies import DEFAULT_QUALITY_LOSS
from proberoute.router.prices import Price
from proberoute.router.router import Offer, Router

_LOCAL_URL = "http://127.0.0.1:8001/v1"
_ALIKE_SAMPLE = 500


def train_on_table(
    table: Results, given: Mapping[str, Price], answers: bool, load_encoder: Callable[[], Encoder], out: Path
) -> None:
    """The encoder loads late, since a bad table should be refused before any download."""
    examples, prices = training_examples(table), prices_of(table, given)
    del table  # it can be the size of all the rest
    if answers and not graded_answers(examples):
        raise TableError(
            f"--answers needs a `response` column that holds, with their scores, one model's answers to "
            f"{MIN_PROMPTS} prompts or more; `proberoute collect` writes one"
        )
    encoder, starter = load_encoder(), load_probe(STARTER_PROBE)
    with progress_bars() as show:
        probe = fit_probe(examples, encoder, starter, prices, all_answers=answers or None, progress=show)
    save_probe(probe, out)
    sample = set(examples.texts[:_ALIKE_SAMPLE])
    if len({str(encoder.tokens(text, probe.skim)) for text in sample}) < len(sample) / 2:
        plain_console().print(
            "Most of these prompts look the same to the encoder, so more labels will not help it. "
            "Put the part that varies at the start or the end of the template."
        )
    print_summary(probe, out, prices)


def training_examples(results: Results) -> Examples:
    """Its distinct prompts, less any that equals a test prompt."""
    texts = prompt_hashes(results.prompts.texts)
    hashes = prompt_hashes(whole_texts(results.prompts.texts, jobs_of(results.prompts.instructions)))
    is_test, is_biased = results.prompts.in_split("test"), results.prompts.in_split("biased")
    left_out = np.isin(hashes, hashes[is_test]) | (is_biased & np.isin(texts, texts[~is_biased]))
    kept = results.take(~left_out & results.prompts.have_text & results.is_scored)
    examples = Examples.from_rows(
        kept.models,
        kept.prompts.texts,
        kept.prompts.input_tokens,
        kept.score,
        kept.input_tokens,
        kept.output_tokens,
        instructions=kept.prompts.instructions,
        responses=kept.responses,
        is_biased=kept.prompts.in_split("biased"),
        error_types=kept.error_types,
        sampled=kept.sampled,
    )
    check_enough(examples, " outside the test split" if is_test.any() else "")
    return examples


def encoder_to_train_on(spec: EncoderSpec, server: EncoderServer | None) -> Encoder:
    if server is None:
        return Encoder(spec)
    # No probe vouches for the server yet, so the real weights do, on one prompt. The GPU is vLLM's.
    local = Encoder(spec.deepest_only())
    local.engine = local.local_engine("cpu")
    return Encoder(local.spec, local.known_states(), server)


def print_summary(probe: Probe, folder: Path, prices: Mapping[str, Price | None]) -> None:
    say, card = plain_console().print, probe.card
    read = " and ".join(f"layer {cell.layer} ({cell.pooling} pooling)" for cell in card.chosen)
    say(f"Trained on {len(probe.held_out.hashes):,} prompts, from {read} of {card.encoder.model}.")
    if probe.instruction_heads:
        say("Their instructions vary, so it reads those too. Unfamiliar ones go to the reference.")
    say(_heads_table(probe))
    if probe.type_heads:
        say("Error types: the share of prompts, and the held-out AUROC of predicting it.")
        say(_error_types_table(probe))
    for note in (*_notes(probe), *_expectations(probe, prices)):
        say(note)
    say(
        "\nAdd the first line to the config that you collected with, or save all this as router.yaml "
        "and check each base_url and model. Then run `proberoute serve --config router.yaml`.\n"
    )
    say(_config_for(probe, folder, prices), end="")


def _heads_table(probe: Probe) -> Table:
    fits = {"held-out AUROC": (probe.held_out.score, probe.held_out.p_success)}
    if (checks := probe.checks) and checks.drafts.any():
        p_right = np.full(checks.score.shape, np.nan)
        p_right[:, checks.drafts] = checks.p_right
        fits["given the answer"] = np.where(np.isnan(p_right), np.nan, checks.score), p_right
    table = figures_table("model", "labels", "accuracy", *fits)
    for at, head in enumerate(probe.card.heads):
        aurocs = [mean_auroc(score[:, [at]], chance[:, [at]]) for score, chance in fits.values()]
        cells = (f"{one.value:.3f} ({one.low:.2f}-{one.high:.2f})" if one else "-" for one in aurocs)
        table.add_row(head.name, f"{head.labels:,}", f"{head.accuracy:.1%}", *cells)
    return table


def _error_types_table(probe: Probe) -> Table:
    table = figures_table("model", *(name.replace("_", " ") for name in ERROR_TYPES))
    for head in probe.card.heads:
        cells = [
            f"{one.share:.0%}" + (f" ({one.auroc:.2f})" if one.auroc else "") for one in head.error_types
        ]
        if cells:
            table.add_row(head.name, *cells)
    return table


def _notes(probe: Probe) -> Iterator[str]:
    if probe.card.builds_on_starter:
        yield "It builds on the starter probe, which improved its held-out predictions."
    for at, head in enumerate(probe.card.heads):
        if head.accuracy == 1:
            yield f"{head.name} is always right here. If it is also the cheapest, use it with no router."
        elif head.accuracy == 0:
            yield f"{head.name} is always wrong here. Check its answers and the grader."
        if head.absurd_lengths:
            yield (
                f"{head.absurd_lengths:,} of {head.name}'s output_tokens dwarf all the others, and count as "
                f"missing. The longest kept is {head.max_output_tokens:,.0f}."
            )
        if head.samples and not (probe.type_heads and at in probe.type_heads.sampled):
            yield (
                f"{head.name} is predicted by its own head. With {head.samples.of} in the table too, and "
                "`collect --samples K`, it is chosen only where the error type says that resampling helps."
            )
    unmeasured = [head.name for head in probe.card.heads if not head.measured_lengths]
    if len(unmeasured) == len(probe.heads):
        yield f"No output_tokens for any model: answers count as {ASSUMED_OUTPUT_TOKENS} tokens."
    elif unmeasured:
        yield f"No output_tokens for {', '.join(unmeasured)}: answers count as the others' mean length."


def _expectations(probe: Probe, prices: Mapping[str, Price | None]) -> list[str | Table]:
    """What a gateway with these prices would promise, and the steps of its plans."""
    if len(probe.heads) == 1:
        return ["One model leaves nothing to route. `predict` works; to save, add another model's results."]
    if unpriced := [name for name, price in prices.items() if price is None]:
        return [f"No price is known for {', '.join(unpriced)}. Give --prices to see the saving."]
    try:
        router = Router(probe, [Offer(name, price) for name, price in prices.items() if price])
        if not router.plans:
            return [router.summary]
    except ConfigError as error:
        return [f"Note: {error}."]
    table = figures_table("step", "role", "token cap", "asked", "delivered", "USD in 1,000")
    for step in router.plans.steps:
        cap = f"{step.max_output_tokens:,}" if step.max_output_tokens else ""
        shares = f"{step.asked_share:.0%}", f"{step.delivered_share:.0%}"
        table.add_row(step.backend, step.role, cap, *shares, f"{1000 * step.cost_usd:.3g}")
    return [router.summary, table]


def _config_for(probe: Probe, folder: Path, prices: Mapping[str, Price | None]) -> str:
    best = max(probe.card.heads, key=lambda head: head.accuracy).name
    names = {model: _backend_name(model, number) for number, model in enumerate(prices, 1)}
    # A name pins its backend, so clients that ask for the best model are routed only if it has another.
    if "reference" not in prices:
        names[best] = "reference"
    backends = []
    for head in probe.card.heads:
        backend: dict[str, Any] = {"name": names[head.name]}
        if names[head.name] != head.name:
            backend["head"] = head.name
        if samples := head.samples:
            backend["samples"] = samples.model_dump() | {"of": names.get(samples.of, samples.of)}
        else:
            price = prices[head.name]
            backend |= {"base_url": makers_url(head.name) or _LOCAL_URL, "model": head.name}
            backend["price"] = price.model_dump(exclude_none=True) if price else {"input": "?", "output": "?"}
        backends.append(backend)
    config = {
        "probe": str(folder.resolve()),
        "backends": backends,
        "reference": names[best],
        "policy": {"max_quality_loss": DEFAULT_QUALITY_LOSS},
    }
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True, width=1000)


def _backend_name(model: str, number: int) -> str:
    """A backend's name travels in a header, so not every model's name can be one."""
    try:
        return BackendConfig(name=model, base_url=_LOCAL_URL, model=model).name
    except ValidationError:
        return f"backend-{number}"
