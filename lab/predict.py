"""A probe's predictions for the prompts of a table, and its checks of their answers."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from proberoute.lab.tables import Prompts, Results
from proberoute.lab.terminal import progress_bars
from proberoute.learn.checks import agreements, gists_of
from proberoute.learn.features import cached_descriptors, cached_states
from proberoute.probes.answers.checks import EMPTY, Checks
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.encoder import Encoder
from proberoute.probes.error_types import ERROR_TYPES
from proberoute.probes.errors import TableError
from proberoute.probes.hashing import find_prompts
from proberoute.probes.instructions import InstructionReader, encoder_text, jobs_of
from proberoute.probes.prediction import Bools, Floats, Prediction
from proberoute.probes.probe import Probe
from proberoute.probes.skim import Skim
from proberoute.router.router import Router

_CHUNK = 2048


def states_of(
    encoder: Encoder, texts: Sequence[str], skim: Skim | None = None, layers: Sequence[int] | None = None
) -> Floats:
    """Through the cache, with a progress bar."""
    with progress_bars() as show:
        return cached_states(encoder, texts, skim, layers, show)


def predict(probe: Probe, texts: Sequence[str], instructions: Sequence[str] = ()) -> Prediction:
    """What the gateway would predict."""
    states, reader = states_of(probe.encoder, texts, probe.skim), None
    if heads := probe.instruction_heads:
        jobs = list({encoder_text(job, heads.templates) for job in set(jobs_of(instructions or [""]))})
        known = dict(zip(jobs, states_of(probe.encoder, jobs), strict=True))
        reader = InstructionReader(heads, probe.instruction_familiarity, known.__getitem__)
    parts = [
        vars(probe.predict_from_states(states[chunk], texts[chunk], instructions[chunk], reader)).values()
        for chunk in _chunks(texts)
    ]
    return Prediction(*map(np.concatenate, zip(*parts, strict=True)))


def predict_unseen(
    probe: Probe, texts: Sequence[str], instructions: Sequence[str] = ()
) -> tuple[Prediction, Bools]:
    """Predictions that never rest on a prompt's own label, and which prompts the probe was trained on.

    Those get the prediction that was made for them while their fold was left out.
    """
    rows, trained_on = find_prompts(probe.held_out.hashes, probe.hashes_of(texts, instructions))
    prediction = probe.held_out.prediction.take(rows)
    if new := np.flatnonzero(~trained_on).tolist():
        theirs = [instructions[row] for row in new] if instructions else ()
        for name, values in vars(predict(probe, [texts[row] for row in new], theirs)).items():
            getattr(prediction, name)[new] = values
    return prediction, trained_on


def check_unseen(router: Router, results: Results, p_success: Floats, drafters: Sequence[int]) -> Checks:
    """The same for the drafters' answers: the router's checks, with a row for each prompt of `results`.

    A prompt that was trained on gets the answers that training read. Backends are the table's models.
    """
    probe, texts, responses = router.probe, results.prompts.texts, results.responses
    assert router.checks and responses
    hashes = probe.hashes_of(texts, results.prompts.instructions)
    rows, trained_on = find_prompts(probe.held_out.hashes, hashes)
    checks, new = router.checks.take(rows), np.flatnonzero(~trained_on)
    cells = np.ix_(new, np.array(router.heads))
    checks.score[cells], checks.output_tokens[cells] = responses.score[new], responses.output_tokens[new]
    checks.p_right[new], gists = np.nan, []
    for backend in drafters:
        head, written = router.heads[backend], responses.text[:, backend]
        answered = new[[text is not None for text in written[new]]]
        gists.append(gists_of(texts, responses, backend, answered))
        if not (read := list(gists[-1].values())):
            continue
        by_answer_head = np.full(len(read), np.nan)
        if checks.needs_encoder(head):
            answers = [Answer(texts[row], written[row]) for row in answered]
            by_answer_head = _answer_chances(probe, answers, [probe.heads[head]] * len(answers))
        chances = checks.chances(head, read, p_success[answered, backend], by_answer_head)
        is_empty = [not each.text.strip() for each in read]
        checks.p_right[answered, checks.place(head)] = np.where(is_empty, EMPTY, chances)
    places = np.array([checks.place(router.heads[backend]) for backend in drafters], int)
    checks.agreement[np.ix_(new, places, places)] = agreements(gists, len(texts))[new]
    return checks


def prediction_table(probe: Probe, prompts: Prompts, responses: pl.DataFrame | None = None) -> pl.DataFrame:
    """A row for each prompt and head, or for each of its answers where `responses` holds several."""
    prediction = predict(probe, prompts.texts, prompts.instructions)
    table = pl.DataFrame(
        {
            "id": [each for each in prompts.ids for _ in probe.heads],
            "model": probe.heads * len(prompts),
            "p_success": prediction.p_success.ravel(),
            "output_tokens": prediction.output_tokens.ravel(),
            "familiar": prediction.familiar.repeat(len(probe.heads)),
            **_error_type_columns(probe, prompts.texts),
        }
    )
    if not probe.answer_heads or responses is None or responses.is_empty():
        return table
    known = responses.filter(pl.col("model").is_in(probe.checked_heads))
    if known.is_empty():
        raise TableError(
            f"the responses are from {', '.join(responses['model'].unique(maintain_order=True)[:5])}, and "
            f"the probe can check only {', '.join(probe.checked_heads)}; fix `model`, or remove `response`"
        )
    texts = dict(zip(prompts.ids, prompts.texts, strict=True))
    answers = [Answer(texts[each], text) for each, text in known.select("id", "response").iter_rows()]
    chances = pl.Series(_answer_chances(probe, answers, known["model"].to_list()))
    checked = known.select("id", "model", p_answer_right=chances)
    return table.join(checked, ["id", "model"], "left", maintain_order="left_right")


def _answer_chances(probe: Probe, answers: Sequence[Answer], heads: Sequence[str]) -> Floats:
    """What the gateway would say of each answer, given the head of the model that wrote it."""
    chances = np.empty(len(answers))
    with progress_bars() as show:
        for chunk in _chunks(heads):
            descriptors = cached_descriptors(probe.encoder, answers[chunk], show)
            chances[chunk] = probe.check_answers(answers[chunk], heads[chunk], descriptors)
    return chances


def _error_type_columns(probe: Probe, texts: Sequence[str]) -> dict[str, pl.Series]:
    """The likeliest type, and each one's chance. They are empty for a head that had no types to learn."""
    if not (types := probe.type_heads):
        return {}
    chances = np.full((len(texts), len(probe.heads), len(ERROR_TYPES)), np.nan)
    for chunk in _chunks(texts):
        states = cached_states(probe.encoder, texts[chunk], probe.skim)
        chances[chunk, types.heads] = types.chances(states, texts[chunk])
    rows = chances.reshape(-1, len(ERROR_TYPES))
    likeliest = pl.Series(ERROR_TYPES).gather(rows.argmax(axis=1))
    return {
        "error_type": likeliest.set(pl.Series(np.isnan(rows[:, 0])), None),
        **{f"p_{name}": pl.Series(rows[:, at], nan_to_null=True) for at, name in enumerate(ERROR_TYPES)},
    }


def _chunks(texts: Sequence[str]) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, len(texts), _CHUNK)]
