"""How much of a set that training never saw is called unfamiliar, and how much of the sets that it did.

python -m benchmarks.unfamiliar DATA_FOLDER
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import print_row, share
from proberoute.learn.features import cached_states
from proberoute.learn.fitting.familiarity import fit_familiarity
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.ngrams import log_length
from proberoute.probes.skim import Skim

# Sets of one domain are left out together, since each holds prompts of the other's kind.
DOMAINS = {
    "short facts": ("frontier-simpleqa",),
    "code": ("evalplus",),
    "maths": ("routellm-gsm8k", "pika-math"),
    "multiple-choice exams": ("routellm-mmlu", "mmlu-pro"),
}
MAX_PROMPTS_A_SET = 1500


def features(texts: list[str], skim: Skim) -> tuple[np.ndarray, np.ndarray]:
    encoder = public_sets.default_encoder()
    states = cached_states(encoder, texts, skim, encoder.spec.layers[-1:])
    return states, np.array(list(map(log_length, texts)))


def main(data: Path) -> None:
    training, test = {domain: [] for domain in DOMAINS}, {domain: [] for domain in DOMAINS}
    for domain, names in DOMAINS.items():
        for public in (public_sets.load(data, name) for name in names):
            hashes, rows = np.unique(public.hashes, return_index=True)
            for side, is_on_side in (
                (test, public_sets.is_reserved(hashes)),
                (training, ~public_sets.is_reserved(hashes)),
            ):
                side[domain] += public.results.prompts.take(rows[is_on_side][:MAX_PROMPTS_A_SET]).texts
    # Written by a language model, in 18 languages. The other half was used to design the detector.
    test["other languages"] = Path(__file__).with_name("other_languages.txt").read_text().splitlines()[1::2]

    print_row("trained on", "its own new prompts", *test, heading=True)
    plans = {f"all but {out}": [each for each in DOMAINS if each != out] for out in DOMAINS}
    for name, seen in (plans | {f"only {domain}": [domain] for domain in DOMAINS}).items():
        texts = [text for domain in seen for text in training[domain]]
        texts = [texts[row] for row in prompt_hashes(texts).argsort()]
        skim = Skim.of(list(map(public_sets.default_encoder().tokens, texts[:3000])))
        detector, _ = fit_familiarity(*features(texts, skim), np.arange(len(texts)) % 5)
        caught = {}
        for domain, new in test.items():
            states, log_lengths = features(new, skim)
            caught[domain] = ~detector.admits(detector.distances(states), log_lengths)
        own = share(np.concatenate([caught[domain] for domain in seen]))
        print_row(name, own, *("" if domain in seen else share(each) for domain, each in caught.items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
