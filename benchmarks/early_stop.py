"""What it would cost to stop the encoder early for prompts that are clearly familiar there.

python -m benchmarks.early_stop DATA_FOLDER

A second probe, of fewer layers, answers for the prompts that lie well inside its own training prompts.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import SAVINGS_SETS, cell, print_row
from proberoute.lab.examples import training_examples
from proberoute.learn.features import cached_states
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.learn.fitting.metrics import aurocs, mean_over_models
from proberoute.probes.encoder import Encoder
from proberoute.probes.ngrams import log_length
from proberoute.probes.probe import Probe
from proberoute.probes.spec import DEFAULT_DEPTH, pin_encoder

EARLY = 3
STOPPING_SHARE = 0.75
MAX_TRAINING_PROMPTS = 2500


def read(probe: Probe, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each prompt's chances of success, and how far beyond the limit of familiarity it lies."""
    states, detector = cached_states(probe.encoder, texts), probe.familiarity
    limits = np.interp(list(map(log_length, texts)), detector.log_lengths, detector.limits)
    excess = detector.distances(states) @ detector.weights - limits
    return probe.predict_from_states(states, texts).p_success, excess


def main(data: Path) -> None:
    print_row("set", "AUROC", f"lost at {EARLY} layers", "lost by stopping early", heading=True)
    rows = []
    for name in SAVINGS_SETS:
        public = public_sets.load(data, name)
        is_test = public_sets.is_reserved(public.hashes)
        training = public.results.take(
            np.flatnonzero(~is_test)[np.argsort(public.hashes[~is_test])][:MAX_TRAINING_PROMPTS]
        )
        examples, test = replace(training_examples(training), responses=None), public.results.take(is_test)
        (deep, _), (shallow, excess) = (
            read(fit_probe(examples, Encoder(pin_encoder(depth=depth))), test.prompts.texts)
            for depth in (DEFAULT_DEPTH, EARLY)
        )
        mixed = np.where((excess <= np.quantile(excess, STOPPING_SHARE))[:, None], shallow, deep)
        bootstrap = Bootstrap.over(public.hashes[is_test], 300)
        full, *others = (
            mean_over_models(aurocs(each, test.score, bootstrap)) for each in (deep, shallow, mixed)
        )
        rows.append([full, *(full - each for each in others)])
        print_row(name, f"{full[0]:.3f}", *(cell(draws, 1, 3) for draws in rows[-1][1:]))
    full, *lost = np.mean(rows, axis=0)
    print_row("mean", f"{full[0]:.3f}", *(cell(draws, 1, 4) for draws in lost))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
