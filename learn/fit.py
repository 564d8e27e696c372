"""From examples to a probe. `train` and the running gateway both call `fit_probe`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from proberoute.learn.checks import with_checks
from proberoute.learn.examples import Examples
from proberoute.learn.features import cached_states
from proberoute.learn.fitting.calibration import calibrate
from proberoute.learn.fitting.error_types import fit_error_types
from proberoute.learn.fitting.familiarity import fit_familiarity
from proberoute.learn.fitting.instructions import fit_jobs
from proberoute.learn.fitting.starter import can_build_on, starter_view
from proberoute.learn.fitting.sweep import LayerTrial, first_within_noise, try_layer
from proberoute.learn.fitting.threads import side_by_side
from proberoute.learn.fitting.views import View, layer_view, length_view, wording_view
from proberoute.learn.progress import Progress, counted, quiet
from proberoute.probes.conversation import text_tokens
from proberoute.probes.encoder import Encoder
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.heads import read_outputs, sigmoid
from proberoute.probes.ngrams import log_length
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import HeldOut, Probe, ProbeCard
from proberoute.probes.skim import Skim
from proberoute.probes.spec import DEFAULT_DEPTH
from proberoute.router.prices import Price

_SWEEP_PROMPTS = 3000


def fit_probe(
    examples: Examples,
    encoder: Encoder,
    starter: Probe | None = None,
    prices: Mapping[str, Price | None] | None = None,
    *,
    all_answers: bool | None = None,
    pooling: str | None = None,
    progress: Progress = quiet,
) -> Probe:
    """Fit the heads and, if the examples have responses, what plans need. Nothing is printed.

    It builds on `starter` if that predicts the examples better. `prices` only say whose answers are worth
    encoding; `all_answers` encodes every model's if true, and none if false. `pooling` overrules the sweep.
    """
    probe = _fit_heads(examples, encoder, starter, pooling, progress)
    if examples.responses is None:
        return probe
    return with_checks(probe, examples, prices or {}, all_answers, progress)


def _fit_heads(
    examples: Examples, encoder: Encoder, starter: Probe | None, pooling: str | None, progress: Progress
) -> Probe:
    text_hashes = prompt_hashes(examples.texts)
    if starter and not can_build_on(starter, encoder.spec, text_hashes):
        starter = None
    skim = Skim.of(examples.texts[:_SWEEP_PROMPTS], encoder.tokenizer)
    trials = _sweep(examples, encoder, skim, progress)
    chosen = _choose([[each for each in layer if pooling in (None, each.cell.pooling)] for layer in trials])
    starters_layers = starter.card.encoder.layers if starter else ()
    layers = tuple(sorted({*(trial.cell.layer for trial in chosen), *starters_layers}))
    states = cached_states(encoder, examples.texts, skim, layers, progress)
    log_lengths = np.array([log_length(text) for text in examples.texts])
    score, log_tokens, folds = examples.score, examples.log_tokens, examples.folds

    fair_score = examples.fair_score

    def views_of(labels: Floats, log_tokens: Floats, is_binary: bool = False) -> list[View]:
        return [
            *(
                layer_view(
                    states, layers.index(trial.cell.layer), trial, labels, log_tokens, folds, is_binary
                )
                for trial in chosen
            ),
            wording_view(states, examples.texts, np.hstack([labels, log_tokens]), folds),
            length_view(states, log_lengths, 2 * labels.shape[1]),
        ]

    encode = partial(cached_states, encoder, skim=None, layers=layers, progress=progress)
    jobs = fit_jobs(examples, chosen[-1], encode) if examples.jobs else None
    progress("Fitting the heads", 0, 1)
    views = [*(jobs.views if jobs else ()), *views_of(score, log_tokens, examples.is_binary)]
    options = [calibrate(views, fair_score, examples.lengths, folds)]
    if starter:
        views.append(starter_view(starter, states, layers, examples.texts, score))
        options.append(calibrate(views, fair_score, examples.lengths, folds))
    heads = min(
        options,
        key=lambda view: np.nansum((sigmoid(view.held_out[:, : score.shape[1]]) - fair_score) ** 2),
    )
    familiarity, familiar = fit_familiarity(states, log_lengths, folds)
    types = fit_error_types(examples, views_of)
    progress("Fitting the heads", 1, 1)

    cards = types.cards if types else {}
    card = ProbeCard(
        encoder=encoder.spec.model_copy(update={"layers": layers}),
        heads=tuple(
            head.model_copy(update={"error_types": cards.get(head.name, ())})
            for head in examples.head_cards()
        ),
        loss="logistic" if examples.is_binary else "squared",
        chosen=tuple(trial.cell for trial in chosen),
        sweep=tuple(trial.cell for layer in trials for trial in layer),
        exact_weights=encoder.engine.exact_weights,
        builds_on_starter=heads is not options[0],
    )
    p_success, output_tokens = read_outputs(heads.held_out, card.max_output_tokens)
    held_out = HeldOut(
        examples.hashes,
        examples.input_tokens,
        familiar,
        types.heads.with_gains(p_success, types.held_out) if types else p_success,
        output_tokens,
        fair_score,
        examples.billed_input_tokens,
        examples.billed_output_tokens,
        text_tokens(examples.texts),
    )
    fingerprint = encoder.known_states()[[encoder.spec.layers.index(layer) for layer in layers]]
    type_heads = types.heads if types else None
    probe = Probe(
        card, heads.linear, familiarity, held_out, fingerprint, encoder.server, type_heads, skim=skim
    )
    if not jobs:
        return probe
    return replace(
        probe,
        held_out=replace(held_out, familiar=familiar & jobs.familiar, text_hashes=text_hashes, folds=folds),
        instruction_heads=jobs.heads(heads),
        instruction_familiarity=jobs.familiarity,
    )


def _sweep(examples: Examples, encoder: Encoder, skim: Skim, progress: Progress) -> list[list[LayerTrial]]:
    """Each layer's trials. Examples are in the order of their hashes, so the first are a random sample."""
    rows = slice(_SWEEP_PROMPTS)
    states = cached_states(encoder, examples.texts[rows], skim, None, progress)
    layers, score, log_tokens = encoder.spec.layers, examples.score[rows], examples.log_tokens[rows]
    trials = side_by_side(
        lambda at: try_layer(layers[at], states[:, at], score, log_tokens), range(len(layers))
    )
    return list(counted(trials, "Trying layers", len(layers), progress))


def _choose(trials: Sequence[Sequence[LayerTrial]]) -> list[LayerTrial]:
    """The shallowest layer within noise of the best, and the deepest that will run anyway."""
    by_layer = [first_within_noise(poolings) for poolings in trials]
    shallowest = first_within_noise(by_layer)
    # Shallower layers tell one kind of prompt from another too poorly to catch the unfamiliar.
    floor = by_layer[:DEFAULT_DEPTH][-1]
    return [shallowest, floor] if shallowest.cell.layer < floor.cell.layer else [shallowest]
