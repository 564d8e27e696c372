"""What int8 costs against fp32, and whether a probe trained in one holds in the other, on pika-math.

python -m benchmarks.number_format DATA_FOLDER
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import cell, print_row
from proberoute.lab.predict import predict
from proberoute.learn.features import cached_states
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.learn.fitting.metrics import aurocs, mean_over_models
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.fp32 import Fp32Engine


def main(data: Path) -> None:
    examples, test = public_sets.small_pika_math(data)
    texts, int8 = test.prompts.texts, public_sets.default_encoder()
    fp32 = Encoder(int8.spec)
    fp32.engine = Fp32Engine(fp32.checkpoint, fp32.spec)

    probes = {"int8": fit_probe(examples, int8)}
    # The fp32 features get a cache of their own.
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, PROBEROUTE_CACHE=cache):
        probes["fp32"] = fit_probe(examples, fp32)
        cached_states(fp32, texts, probes["fp32"].skim)
        predictions = {(name, "fp32"): predict(probe, texts) for name, probe in probes.items()}
    predictions |= {(name, "int8"): predict(probe, texts) for name, probe in probes.items()}

    bootstrap = Bootstrap.over(np.arange(len(test)))
    auroc = {
        key: mean_over_models(aurocs(each.p_success, test.score, bootstrap))
        for key, each in predictions.items()
    }
    print_row("trained in", "served in", "mean AUROC", "less fp32's, paired", "unfamiliar", heading=True)
    for key, prediction in predictions.items():
        figures = f"{auroc[key][0]:.4f}", cell(auroc[key] - auroc["fp32", "fp32"], 1, 4)
        print_row(*key, *figures, f"{1 - prediction.familiar.mean():.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
