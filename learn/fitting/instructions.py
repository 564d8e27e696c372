"""Learn what each job adds to a prompt's difficulty, and which jobs the evidence speaks for."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from proberoute.learn.examples import MIN_PROMPTS, Examples, folds_of
from proberoute.learn.fitting.familiarity import fit_familiarity
from proberoute.learn.fitting.regression import cross_fit, sparse_ridge
from proberoute.learn.fitting.sweep import LayerTrial
from proberoute.learn.fitting.views import View, blank, layer_view, wording_view
from proberoute.probes.familiarity import Familiarity
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.instructions import (
    InstructionHeads,
    encoder_text,
    openings_of,
    sentence_buckets,
    template_of,
)
from proberoute.probes.ngrams import BUCKETS, log_length
from proberoute.probes.prediction import Bools, Floats, Ints

_FEWEST_PROMPTS = 3  # with a job, for it to be known
_FEWEST_FILLINGS = 5  # of a template's blanks, for any other filling to be known too
_USUAL_SHARE = 0.05  # of new jobs, for an opening to be usual
_STATES_PENALTY, _SENTENCE_PENALTY = 4.0, 10.0


@dataclass(frozen=True)
class JobViews:
    """Readings of the examples' jobs, to be calibrated beside those of their texts."""

    views: list[View]  # each adds only its bias to the heads that read the text
    parts: list[InstructionHeads]  # the rest of each view
    familiarity: Familiarity | None
    familiar: Bools  # (prompts,): whether each one's job would be familiar without it

    def heads(self, calibrated: View) -> InstructionHeads:
        """`calibrated` was fitted with these views first."""
        weighed = list(zip(self.parts, calibrated.view_weights, strict=False))
        states, ngrams, sentences = (
            np.sum([getattr(part, name) @ weights for part, weights in weighed], axis=0).astype(np.float32)
            for name in ("states", "ngrams", "sentences")
        )
        return replace(self.parts[0], states=states, ngrams=ngrams, sentences=sentences)


def fit_jobs(examples: Examples, trial: LayerTrial, encode: Callable[[Sequence[str]], Floats]) -> JobViews:
    """`encode` gives the states of texts, and `trial` is one of the deepest of their layers."""
    jobs = examples.jobs
    assert jobs
    is_fair = np.isfinite(examples.fair_score).sum(axis=1) > 0
    counts = Counter(job for job, fair in zip(jobs, is_fair, strict=True) if fair)
    fillings = Counter(map(template_of, counts))
    templates = prompt_hashes(each for each, count in fillings.items() if count >= _FEWEST_FILLINGS)
    known = prompt_hashes(job for job, count in counts.items() if count >= _FEWEST_PROMPTS)

    places = {job: at for at, job in enumerate(dict.fromkeys(jobs))}
    rows, texts = np.array([places[job] for job in jobs]), [encoder_text(job, templates) for job in places]
    states = encode(texts)

    # A prompt is no evidence for its own job. The jobs that are new without it show what new ones are like.
    familiar = np.array(
        [counts[job] > _FEWEST_PROMPTS or fillings[template_of(job)] > _FEWEST_FILLINGS for job in places]
    )
    rare, familiarity = np.flatnonzero(~familiar & [job in counts for job in places]), None
    openings = np.zeros(0, int)
    if len(rare) >= MIN_PROMPTS:
        log_lengths = np.array([log_length(texts[at]) for at in rare])
        familiarity, familiar[rare] = fit_familiarity(states[rare], log_lengths, folds_of(rare))
        own = _usual_openings([texts[at] for at in rare])
        openings, which, sizes = np.unique(own, return_inverse=True, return_counts=True)
        familiar[rare] &= sizes[which] > _FEWEST_PROMPTS
        openings = openings[sizes >= _FEWEST_PROMPTS]

    score, log_tokens, folds = examples.score, examples.log_tokens, examples.folds
    targets, cell = np.hstack([score, log_tokens]), {"pooling": "all", "penalty": _STATES_PENALTY}
    trial = replace(trial, cell=trial.cell.model_copy(update=cell), length_penalty=_STATES_PENALTY)
    nothing = blank(states, targets.shape[1])
    by_sentence = cross_fit(
        _sentences(list(places))[rows], targets, folds, partial(sparse_ridge, penalty=_SENTENCE_PENALTY)
    )
    fitted = [
        (layer_view(states[rows], -1, trial, score, log_tokens, folds, examples.is_binary), nothing.ngrams),
        (wording_view(states, jobs, targets, folds), nothing.ngrams),
        (View(nothing, by_sentence.held_out, by_sentence.nested), by_sentence.weights),
    ]
    zeros = nothing.bias
    return JobViews(
        [replace(view, linear=replace(nothing, bias=view.linear.bias)) for view, _ in fitted],
        [
            InstructionHeads(
                view.linear.states, view.linear.ngrams, zeros, zeros, sentences, known, templates, openings
            )
            for view, sentences in fitted
        ],
        familiarity,
        familiar[rows],
    )


def _usual_openings(jobs: Sequence[str]) -> Ints:
    """The hash of the longest opening that each job shares with many others."""
    openings = [openings_of(job) for job in jobs]
    hashes, counts = np.unique(np.concatenate(openings), return_counts=True)
    usual = hashes[counts > max(_FEWEST_PROMPTS, _USUAL_SHARE * len(jobs))]
    return np.array([each[np.isin(each, usual)][-1] for each in openings])


def _sentences(jobs: Sequence[str]) -> sparse.csr_array:
    buckets: list[Ints] = [sentence_buckets(job) for job in jobs]
    starts = np.cumsum([0, *map(len, buckets)])
    ones = np.ones(starts[-1], np.float32)
    return sparse.csr_array((ones, np.concatenate(buckets), starts), (len(jobs), BUCKETS))
