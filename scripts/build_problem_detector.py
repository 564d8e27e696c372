"""Rebuild the weights that tell a problem's premises from a document, and test them on reserved prompts.

python -m scripts.build_problem_detector DATA_FOLDER
"""

import re
import sys
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from benchmarks.public_sets import is_reserved, print_row, share
from proberoute.probes.conversation import scoring_text
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.ngrams import BUCKETS, ngrams
from proberoute.probes.shipped import PROBLEM_DETECTOR

MOST_A_KIND = 600
SCENARIOS = "law|physics|chemistry|engineering|business|math"  # exam subjects whose questions set a scene


def public_passages(data: Path) -> dict[tuple[str, bool], list[str]]:
    """By their kind, and whether that is a problem."""

    def column(name: str, field: str = "prompt", tasks: str = "") -> list[str]:
        table = pl.read_parquet(data / f"{name}.parquet").filter(pl.col("task").str.contains(tasks))
        return sorted(set(table[field].drop_nulls()))

    def premises(prompts: list[str]) -> list[str]:
        return [re.split(r"\n\(?A[.)] ", each)[0].rpartition(". ")[0] + "." for each in prompts]

    pages = (each.removeprefix("Context:\n").partition("\nQuestion:")[0] for each in column("sob-extract"))
    replies = column("frontier-simpleqa", "response")
    facts = [each for each in replies if "?" not in each and not each.startswith("I")]  # and not chat
    found = {
        ("word problems", True): premises(column("routellm-gsm8k")),
        ("exam scenarios", True): premises(column("mmlu-pro", tasks=SCENARIOS)),
        ("scanned pages", False): [part for page in pages for part in page.split("\n\n")],
        ("short accounts of facts", False): [each.replace("*", "") for each in facts if len(each) > 200],
    }
    return {kind: [each for each in texts if len(each) > 80] for kind, texts in found.items()}


def written_passages() -> dict[tuple[str, bool], list[str]]:
    """Each passage, and each pair of its sentences in a row."""
    found: dict[tuple[str, bool], list[str]] = {}
    for line in Path(__file__).with_name("passages.txt").read_text().splitlines():
        if line.startswith("["):
            texts = found[line, line == "[problem]"] = []
        elif line and not line.startswith("#"):
            sentences = re.findall(r".+?(?:\. |。|$)", line)
            texts += {line: 0} | {"".join(sentences[at : at + 2]): 0 for at in range(len(sentences) - 1)}
    return found


def features(texts: list[str]) -> sparse.csr_array:
    buckets, values = zip(*map(ngrams, texts), strict=True)
    starts = np.cumsum([0, *map(len, buckets)], dtype=np.int32)
    return sparse.csr_array((np.concatenate(values), np.concatenate(buckets), starts), (len(texts), BUCKETS))


def fit(kinds: dict[tuple[str, bool], list[str]]) -> np.ndarray:
    """A weight for each bucket, and then the bias. Every kind of passage counts the same."""
    texts = [text for each in kinds.values() for text in each]
    sizes = [len(each) for each in kinds.values()]
    labels, weights = np.repeat([kind[1] for kind in kinds], sizes), np.repeat(1 / np.array(sizes), sizes)
    model = LogisticRegression(C=10, max_iter=300).fit(features(texts), labels, weights * MOST_A_KIND)
    return np.append(model.coef_, model.intercept_).astype(np.float16)


def some(texts: list[str], reserved: bool) -> list[str]:
    hashes = prompt_hashes(texts)
    return [texts[row] for row in hashes.argsort() if is_reserved(hashes[row]) == reserved][:MOST_A_KIND]


if __name__ == "__main__":
    public = public_passages(Path(sys.argv[1]))
    np.save(
        PROBLEM_DETECTOR, fit({kind: some(each, False) for kind, each in public.items()} | written_passages())
    )

    print_row("reserved passages under `Context:`", "% scored with the question", heading=True)
    for (kind, _), passages in public.items():
        turns = [f"Context:\n{each}\n\nQuestion: What was the outcome?" for each in some(passages, True)]
        print_row(kind, share(np.array([scoring_text([{"role": "user", "content": t}]) == t for t in turns])))
