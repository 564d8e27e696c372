"""Rebuild the starter probe from public results: python scripts/build_starter.py DATA_FOLDER

The folder holds a RESULTS table for each set below. docs/benchmarks/README.md says where they come from.
"""

import itertools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from proberoute.lab.tables import Results, read_results
from proberoute.lab.terminal import progress_bars
from proberoute.lab.train import training_examples
from proberoute.learn.examples import Examples
from proberoute.learn.features import cached_states
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting.familiarity import fit_familiarity
from proberoute.probes.conversation import estimate_tokens
from proberoute.probes.encoder import Encoder
from proberoute.probes.folder import save_probe
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.ngrams import log_length
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.probes.probe import Probe
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.probes.spec import pin_encoder


@dataclass(frozen=True)
class Source:
    """The `cheap` and `strong` labels of a set are the mean scores of its small and its large models."""

    name: str
    cheap: list[str]
    strong: list[str]
    credit: str
    tasks: tuple[str, ...] = ()  # empty: all


MIXTRAL, GPT4 = ["mistralai/Mixtral-8x7B-Instruct-v0.1"], ["gpt-4-1106-preview"]
SOURCES = [
    Source("routellm-gsm8k", MIXTRAL, GPT4, "GSM8K results: lm-sys/RouteLLM (Apache-2.0)"),
    Source("routellm-mmlu", MIXTRAL, GPT4, "MMLU results: lm-sys/RouteLLM (Apache-2.0)"),
    Source(
        "chat-pair",
        MIXTRAL,
        GPT4,
        "Chat results, model-labelled by GPT-4: lmarena/arena-hard-auto and lm-sys/RouteLLM (Apache-2.0)",
    ),
    Source(
        "zeroeval",
        ["gpt-4o-mini-2024-07-18", "gemini-1.5-flash", "Meta-Llama-3.1-8B-Instruct"],
        ["gpt-4o-2024-08-06", "claude-3-5-sonnet-20241022", "Meta-Llama-3.1-70B-Instruct"],
        "GSM8K and CRUXEval results: WildEval/ZeroEval (Apache-2.0)",
        tasks=("gsm", "crux"),
    ),
    Source(
        "mmlu-pro",
        ["gemini-1.5-flash-002", "Meta-Llama-3_1-8B-Instruct"],
        ["gemini-1.5-pro-002", "Meta-Llama-3_1-70B-Instruct"],
        "MMLU-Pro results: TIGER-AI-Lab/MMLU-Pro (Apache-2.0)",
    ),
    Source(
        "frontier-simpleqa",
        ["gemini-3-flash-preview", "gpt-5-mini"],
        ["gemini-3.1-pro-preview", "gpt-5.2-high"],
        "SimpleQA results: lchen001/pricing-reversal (MIT)",
    ),
    Source(
        "evalplus",
        ["claude-3-haiku-20240307", "microsoft--Phi-3-mini-4k-instruct"],
        ["claude-3-opus-20240229"],
        "HumanEval+ and MBPP+ results: crux-eval/eval-arena (MIT)",
    ),
    Source(
        "bfcl",
        ["gpt-4o-mini-2024-07-18-FC", "gemini-1.5-flash-preview-0514", "open-mistral-nemo-2407-FC-Auto"],
        ["gpt-4o-2024-08-06-FC", "gpt-4-1106-preview-FC"],
        "Tool-calling results: HuanzhiMao/BFCL-Result and ShishirPatil/gorilla (Apache-2.0)",
    ),
    Source(
        "sob-extract",
        ["gpt-5.4-mini", "phi-4", "Qwen3-30B-A3B-Instruct-2507"],
        ["gpt-5.5", "claude-opus-4-7", "gemini-3.1-pro-preview"],
        "Extraction results: JigsawStack/sob (MIT), on pages from olmOCR-bench (ODC-BY)",
    ),
]
MAX_PROMPTS_A_SET = 8000  # so that multiple-choice exams do not drown the rest
# How far a set's small models trail its large ones says more about that pair than about its prompts.
# So the heads learn from cheap scores shifted to one common gap; the loss is estimated on the real ones.
COMMON_GAP = 0.13
WRITTEN_SCORES = {"easy": (0.97, 0.98), "hard": (0.35, 0.75)}
WRITTEN_A_LINE = 16
GREETING_ROOM = 2  # added to the limit for a word or two, whose states are noisier than the fit expects
TASK_WEIGHT = 0.3  # everyday requests come in forms that no public set has, so a new form counts for little


def build_starter(
    data: Path, sources: Sequence[Source] = SOURCES, may_use: Callable[[Ints], Bools] = np.isfinite
) -> Probe:
    """`may_use` picks prompts by their hashes, so that a benchmark can keep some back."""
    measured = [_pair_scores(read_results(data / f"{source.name}.parquet"), source) for source in sources]
    written = _written_scores()
    labels: dict[int, tuple[str, list[Floats]]] = {}
    for texts, scores in [*measured, written]:
        shift = 0 if texts is written[0] else np.diff(scores).mean() - COMMON_GAP
        real_and_shifted = np.stack([scores, scores + np.array([shift, 0])], axis=1)
        hashes = prompt_hashes(texts)
        for row in np.flatnonzero(may_use(hashes))[:MAX_PROMPTS_A_SET]:
            labels.setdefault(hashes[row], (texts[row], []))[1].append(real_and_shifted[row])
    hashes = np.sort(list(labels))
    texts = [labels[key][0] for key in hashes]
    score = np.array([np.mean(labels[key][1], axis=0) for key in hashes])
    unknown = np.full((len(texts), 2), np.nan)  # one model's answer lengths say little of another's
    examples = Examples(
        models=("cheap", "strong"),
        hashes=hashes,
        texts=texts,
        input_tokens=np.array(
            [estimate_tokens([{"role": "user", "content": text}]) for text in texts], float
        ),
        score=score[:, 1],
        billed_input_tokens=unknown,
        billed_output_tokens=unknown,
        is_binary=False,
    )
    # The sweep reads too few of these prompts to see that so many can feed all three poolings.
    with progress_bars() as progress:
        probe = fit_probe(examples, Encoder(pin_encoder().deepest_only()), pooling="all", progress=progress)
    states, log_lengths = cached_states(probe.encoder, texts, probe.skim), np.array([*map(log_length, texts)])
    familiarity, familiar = fit_familiarity(states, log_lengths, examples.folds, TASK_WEIGHT)
    room = GREETING_ROOM * (familiarity.log_lengths < log_length("How are you today?"))
    is_written = np.isin(hashes, prompt_hashes(written[0]))
    credits = (*(source.credit for source in sources), "Everyday prompts: model-labelled for this project")
    return replace(
        probe,
        card=probe.card.model_copy(update={"stands_for_any_pair": True, "credits": credits}),
        familiarity=replace(familiarity, limits=familiarity.limits + room),
        held_out=replace(
            probe.held_out, familiar=familiar, score=np.where(is_written[:, None], np.nan, score[:, 0])
        ),
    )


def _pair_scores(results: Results, source: Source) -> tuple[list[str], Floats]:
    if source.tasks:
        results = results.take(np.isin(np.array(results.prompts.tasks), source.tasks))
    examples = training_examples(results)
    groups = ([examples.models.index(model) for model in group] for group in (source.cheap, source.strong))
    return examples.texts, np.column_stack([examples.score[:, group].mean(axis=1) for group in groups])


def _written_scores() -> tuple[list[str], Floats]:
    texts, scores, random = [], [], np.random.default_rng(0)
    for line in Path(__file__).with_name("starter_prompts.txt").read_text().splitlines():
        if line.startswith("["):
            score = WRITTEN_SCORES[line.strip("[]")]
        elif line and not line.startswith("#"):
            choices = itertools.product(*(part.split("|") for part in re.split("<<|>>", line)))
            picked = random.permutation(["".join(choice) for choice in choices])[:WRITTEN_A_LINE].tolist()
            texts += picked
            scores += [score] * len(picked)
    return texts, np.array(scores)


if __name__ == "__main__":
    save_probe(build_starter(Path(sys.argv[1])), STARTER_PROBE)
