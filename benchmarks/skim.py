"""What skimming costs: probes that skim a prompt, beside probes that read all of its 256 tokens.

python -m benchmarks.skim DATA_FOLDER
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import SAVINGS_SETS, PublicSet, cell, print_row
from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.predict import predict
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.learn.fitting.metrics import aurocs, mean_over_models
from proberoute.probes.skim import Skim
from proberoute.router.router import Router


def measure(public: PublicSet) -> np.ndarray:
    """Draws of the AUROC, and of the saving and loss of single calls, on the reserved third."""
    is_test = public_sets.is_reserved(public.hashes)
    test, bootstrap = public.results.take(is_test), Bootstrap.over(public.hashes[is_test], 1000)
    router = Router(public_sets.train(public.results.take(~is_test)), public.offers)
    evidence = public_sets.evidence(router, predict(router.probe, test.prompts.texts), test)
    promised = Frontier.of(evidence, [evidence.under(router.policy)], bootstrap)
    auroc = mean_over_models(aurocs(evidence.forecast.p_success, test.score, bootstrap))
    return np.array([auroc, promised.saving[:, 1], promised.loss[:, 1]])


def main(data: Path) -> None:
    found = {}
    for name in SAVINGS_SETS:
        public = public_sets.load(data, name)
        with patch.object(Skim, "of", return_value=None):
            whole = measure(public)
        found[name] = np.array([measure(public), whole])
    found["mean"] = np.mean(list(found.values()), axis=0)
    print_row(
        "set", "AUROC", "less the whole prompt's", "% saved", "less", "points lost", "less", heading=True
    )
    for name, (skimmed, whole) in found.items():
        auroc, saving, loss = skimmed - whole
        print_row(
            name,
            *(f"{skimmed[0, 0]:.3f}", cell(auroc, 1, 3)),
            *(f"{100 * skimmed[1, 0]:.1f}", cell(saving, digits=1)),
            *(f"{100 * skimmed[2, 0]:.1f}", cell(loss, digits=1)),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
