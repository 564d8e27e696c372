"""How far vLLM's predictions are from the local engines', and what a prompt then costs the gateway.

python -m benchmarks.remote_encoder PROMPTS URL [PROBE]
"""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.public_sets import print_row
from proberoute.lab.tables import read_prompts
from proberoute.probes.engines.fp32 import Fp32Engine
from proberoute.probes.fingerprint import agreement
from proberoute.probes.folder import load_probe
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.router.config import encoder_server

PROMPTS = 200


def main(table: str, url: str, folder: str | Path = STARTER_PROBE) -> None:
    texts = np.random.default_rng(0).permutation(read_prompts(Path(table)).texts)[:PROMPTS].tolist()
    probes = {name: load_probe(Path(folder)) for name in ("fp32", "int8")}
    probes["vLLM"] = load_probe(Path(folder), encoder_server(url))
    exact = probes["fp32"].encoder
    exact.engine = Fp32Engine(exact.checkpoint, exact.spec)

    results = {}
    for name, probe in probes.items():
        probe.predict(["Warm up."])
        start = time.process_time()
        states = probe.encoder.read(texts, probe.skim)
        results[name] = states, probe.predict_from_states(states, texts), time.process_time() - start

    columns = ("least cosine", "mean gap in p_success", "greatest gap", "same familiarity", "our CPU ms")
    print_row(f"{len(texts)} prompts", *columns, heading=True)
    for name, other in [("vLLM", "fp32"), ("vLLM", "int8"), ("int8", "fp32")]:
        (states, ours, cpu_s), (other_states, theirs, _) = results[name], results[other]
        gaps = np.abs(ours.p_success - theirs.p_success)
        print_row(
            f"{name} against {other}",
            f"{min(map(agreement, states, other_states)):.6f}",
            f"{gaps.mean():.5f}",
            f"{gaps.max():.5f}",
            f"{(ours.familiar == theirs.familiar).sum()}",
            f"{1000 * cpu_s / len(texts):.1f}",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
