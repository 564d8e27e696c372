"""What better predictions would save in hindsight, on the reserved third of five public sets.

python -m benchmarks.ceiling DATA_FOLDER

The paper's probes cannot read closed models, so their quality is imitated: our predictions get a noisy look
at the labels, just clear enough to raise mean AUROC by the authors' lead on pika-math.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import brentq
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks import public_sets
from benchmarks.public_sets import SAVINGS_SETS, cell, print_row
from benchmarks.savings import LIMIT, in_hindsight
from proberoute.lab.evaluation.frontier import utility_frontier
from proberoute.lab.predict import predict
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.probes.prediction import Floats
from proberoute.router.promise import Evidence
from proberoute.router.router import Router

AUTHORS_LEAD = 0.057
LOOKS = 5


def sharpened(evidence: Evidence, only_difficulty: bool, seed: int) -> Floats:
    """Calibrated again after the look, which is at each model's own label or at the mean of all."""
    p_success, right = evidence.forecast.p_success, evidence.score >= 0.5
    surprise = (right - p_success).mean(axis=1, keepdims=True) if only_difficulty else right - p_success
    noise = np.random.default_rng(seed).normal(size=surprise.shape)

    def after(blur: float) -> Floats:
        inputs = np.dstack(np.broadcast_arrays(logit(p_success), surprise + blur * noise)).swapaxes(0, 1)
        fits = (
            LogisticRegression(C=100).fit(x, y).predict_proba(x) for x, y in zip(inputs, right.T, strict=True)
        )
        return np.column_stack([fit[:, 1] for fit in fits])

    wanted = roc_auc_score(right, p_success) + AUTHORS_LEAD
    return after(brentq(lambda blur: roc_auc_score(right, after(blur)) - wanted, 0.05, 5, xtol=0.01))


def measure(data: Path, name: str) -> dict[str, Floats]:
    public = public_sets.load(data, name)
    is_test = public_sets.is_reserved(public.hashes)
    probe, test = public_sets.train(public.results.take(~is_test)), public.results.take(is_test)
    prediction, bootstrap = predict(probe, test.prompts.texts), Bootstrap.over(public.hashes[is_test], 300)
    evidence = in_hindsight(public_sets.evidence(Router(probe, public.offers), prediction, test))

    def saving(**told: Floats) -> Floats:
        better = replace(evidence, forecast=replace(evidence.forecast, **told))
        return utility_frontier(better, bootstrap).hindsight_saving(LIMIT)

    def with_looks(only_difficulty: bool) -> Floats:
        return np.mean([saving(p_success=sharpened(evidence, only_difficulty, at)) for at in range(LOOKS)], 0)

    return {
        "ours": saving(),
        "sharper on difficulty": with_looks(only_difficulty=True),
        "sharper on each model": with_looks(only_difficulty=False),
        "told each answer's cost": saving(cost_usd=evidence.cost_usd),
    }


if __name__ == "__main__":
    rows = {name: measure(Path(sys.argv[1]), name) for name in SAVINGS_SETS}
    columns = list(rows[SAVINGS_SETS[0]])
    rows["mean"] = {key: np.mean([row[key] for row in rows.values()], axis=0) for key in columns}
    print_row("reserved third", *columns, heading=True)
    for name, row in rows.items():
        print_row(name, *map(cell, row.values()))
