"""Train the embedded models' probe, and report on the test rows.

python scripts/collect_embedded.py embedded-results.parquet
python -m scripts.build_embedded embedded-results.parquet
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import cell, print_row
from proberoute.backends.embedded.config import embedded_config
from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.predict import predict
from proberoute.lab.tables import read_results
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.probes.folder import save_probe
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.shipped import EMBEDDED_PROBE
from proberoute.router.router import Router


def main(table: Path) -> None:
    results = read_results(table, ["cheap", "strong"])
    results = results.take(np.isfinite(results.score).all(axis=1))
    save_probe(public_sets.train(results), EMBEDDED_PROBE)

    router = Router.from_config(embedded_config("http://127.0.0.1"))
    test = results.take(np.array(results.prompts.splits) == "test")
    evidence = public_sets.evidence(router, predict(router.probe, test.prompts.texts), test)
    chosen, bootstrap = router.decide(evidence.forecast), Bootstrap.over(prompt_hashes(test.prompts.texts))
    cheap_alone = evidence.score[:, 0], evidence.cost_usd[:, 0]
    measured = Frontier.of(evidence, [cheap_alone, evidence.under(router.policy)], bootstrap)
    strong, cheap, routed = np.stack([measured.accuracy, measured.saving]).transpose(2, 0, 1)
    cheap_share = bootstrap.mean(chosen == 0)
    mixed = cheap_share * cheap + (1 - cheap_share) * strong

    print(f"{len(test)} test prompts, of which {cell(cheap_share)}% go cheap.")
    print_row("", "accuracy, %", "saved, %", heading=True)
    for name, figures in {"strong": strong, "routed": routed, "random mix": mixed, "cheap": cheap}.items():
        print_row(name, *(cell(draws, digits=1) for draws in figures))
    print("\nRouted less the random mix, paired:", cell(routed[0] - mixed[0], digits=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
