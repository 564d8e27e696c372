"""Encoder size and depth against quality and time, on pika-math's test rows.

OMP_NUM_THREADS=1 python -m benchmarks.encoders DATA_FOLDER
"""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import cell, print_row
from proberoute.lab.evaluation.baselines import tfidf_prediction
from proberoute.lab.predict import predict
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.probes.encoder import Encoder
from proberoute.probes.prediction import Prediction
from proberoute.probes.probe import Probe
from proberoute.probes.spec import pin_encoder

WEAK, STRONG = "Qwen/Qwen2.5-Math-1.5B-Instruct", "openai/gpt-oss-20b"
DEPTHS = {
    "SmolLM2-135M-Instruct": (12, 6, 3),
    "SmolLM2-360M-Instruct": (10, 5),
}  # deepest first: one pass


def cpu_ms(probe: Probe) -> float:
    times = []
    for prompt in np.random.default_rng(0).integers(100, 40_000, (21, 128)).tolist():
        start = time.process_time()
        probe.encoder.encode([probe.skim.shortened(prompt)])
        times.append(time.process_time() - start)
    return 1000 * float(np.median(times))


def main(data: Path) -> None:
    examples, test = public_sets.small_pika_math(data)
    texts, bootstrap = test.prompts.texts, Bootstrap.over(np.arange(len(test)))
    pair = [test.models.index(model) for model in (WEAK, STRONG)]

    def quality(prediction: Prediction) -> np.ndarray:
        auroc = metrics.mean_over_models(metrics.aurocs(prediction.p_success, test.score, bootstrap))
        gains = (np.diff(values[:, pair])[:, 0] for values in (prediction.p_success, test.score))
        return np.array([auroc, metrics.apgr(*gains, bootstrap)])

    baseline = quality(tfidf_prediction(examples, texts))
    print_row("encoder", "layers", "CPU ms", "mean AUROC", "APGR", "APGR over TF-IDF", heading=True)
    print_row("TF-IDF", "", "", *(cell(draws, 1, 3) for draws in baseline), "")
    for name, depths in DEPTHS.items():
        for depth in depths:
            encoder = Encoder(pin_encoder(f"HuggingFaceTB/{name}", depth))
            probe = fit_probe(examples, encoder)
            auroc, apgr = quality(predict(probe, texts))
            layers = f"{probe.card.encoder.depth} of {depth} tried"
            figures = (cell(draws, 1, 3) for draws in (auroc, apgr, apgr - baseline[1]))
            print_row(name, layers, f"{cpu_ms(probe):.0f}", *figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
