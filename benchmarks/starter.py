"""The starter probe on prompts and pairs of models that it never saw, and as a base for `train`.

python -m benchmarks.starter DATA_FOLDER
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import SAVINGS_SETS, cell, is_reserved, print_row, share
from proberoute.lab.evaluation.frontier import Frontier, utility_frontier
from proberoute.lab.predict import predict
from proberoute.lab.tables import Prompts, Results, read_results
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.probes.hashing import prompt_hashes
from proberoute.router.policies import decide
from proberoute.router.prices import Price
from proberoute.router.router import Offer, Router
from scripts.build_starter import GPT4, MIXTRAL, SOURCES, build_starter

OFFERS = [Offer("cheap", Price(input=0.15, output=0.6)), Offer("strong", Price(input=2.5, output=10))]
NEW_PAIRS = [
    ("zeroeval", "gemma-2-9b-it", "gemma-2-27b-it"),
    ("zeroeval", "Qwen2-7B-Instruct", "Qwen2-72B-Instruct"),
    ("zeroeval", "gpt-3.5-turbo-0125", "Mistral-Large-2"),
    ("evalplus", "mixtral-8x7b-instruct", "meta-llama-3-70b-instruct"),
    ("mmlu-pro", "Mixtral-8x7B-Instruct-v0.1", "gemini-1.5-pro-002"),
    ("frontier-simpleqa", "gpt-5.2-high", "claude-opus-4.6-thinking"),
]
KNOWN_PAIRS = [
    ("routellm-mmlu", *MIXTRAL, *GPT4),
    ("routellm-gsm8k", *MIXTRAL, *GPT4),
    ("chat-pair", *MIXTRAL, *GPT4),
    ("mmlu-pro", "gemini-1.5-flash-002", "gemini-1.5-pro-002"),
    ("frontier-simpleqa", "gemini-3-flash-preview", "gemini-3.1-pro-preview"),
    ("zeroeval", "gpt-4o-mini-2024-07-18", "gpt-4o-2024-08-06"),
    ("evalplus", "claude-3-haiku-20240307", "claude-3-opus-20240229"),
]
OTHER_JOBS = [
    ("bfcl", "gpt-3.5-turbo-0125-FC", "claude-3-5-sonnet-20240620-FC"),
    ("sob-extract", "claude-sonnet-4-6", "deepseek_deepseek-v4-pro"),
]
LIMITS = (0.005, 0.01, 0.015, 0.02)
SIZES, REPEATS = (100, 300, 1000, 3000), 2


def reserved(data: Path, name: str, models: list[str] | None = None) -> Results:
    results = read_results(data / f"{name}.parquet", models)
    return results.take(is_reserved(prompt_hashes(results.prompts.texts)))


def goes_cheap(router: Router, prompts: Prompts, texts: list[str] | None = None) -> np.ndarray:
    return router.decide(router.forecast(predict(router.probe, texts or prompts.texts))) == 0


def by_limit(router: Router, pair: Results) -> list[list[np.ndarray]]:
    """For each limit, draws of the share sent cheap, of its loss, and of a blind mix's loss."""
    forecast, gain = router.forecast(predict(router.probe, pair.prompts.texts)), np.diff(pair.score)[:, 0]
    mean = Bootstrap.over(prompt_hashes(pair.prompts.texts), 1000).mean
    choices = (decide(router.policy_under(limit), forecast) == 0 for limit in LIMITS)
    return [[mean(cheap), mean(cheap * gain), mean(cheap) * mean(gain)] for cheap in choices]


def with_typo(text: str, random: np.random.Generator) -> str:
    """Two neighbouring letters swapped."""
    places = [at for at in range(len(text) - 1) if text[at : at + 2].isalpha() and text[at] != text[at + 1]]
    at = random.choice(places)
    return text[:at] + text[at + 1] + text[at] + text[at + 2 :]


def as_it_ships(data: Path) -> None:
    router = Router(build_starter(data, may_use=lambda hashes: ~is_reserved(hashes)), OFFERS)
    figures, means = ("% sent cheap", "points lost", "lost by a blind mix"), {}
    for title, pairs in (
        ("new pair", NEW_PAIRS),
        ("pair seen in training", KNOWN_PAIRS),
        ("pair", OTHER_JOBS),
    ):
        print_row("set", title, *figures, heading=True)
        rows = [by_limit(router, reserved(data, name, pair)) for name, *pair in pairs]
        for (name, *pair), row in zip(pairs, rows, strict=True):
            cheap, *losses = row[LIMITS.index(0.01)]
            print_row(name, " to ".join(pair), cell(cheap), *(cell(draws, digits=1) for draws in losses))
        means[title] = np.mean(rows, axis=0)
        print_row("mean", "", *(cell(draws, digits=1) for draws in means[title][LIMITS.index(0.01)]))

    print_row("`max_quality_loss`, on the new pairs", *figures, heading=True)
    for limit, row in zip(LIMITS, means["new pair"], strict=True):
        print_row(limit, *(cell(draws, digits=1) for draws in row))

    print_row("prompts", "% sent to the strong model", heading=True)
    for name in ("pika-math", "pika-aime"):
        print_row(name, share(~goes_cheap(router, reserved(data, name).prompts)))
    exams = reserved(data, "mmlu-pro").prompts
    science = exams.take(np.isin(np.array(exams.tasks), ("mmlu-pro/physics", "mmlu-pro/chemistry")))
    print_row("mmlu-pro physics and chemistry", share(~goes_cheap(router, science)))

    random, changed = np.random.default_rng(0), []
    for source in SOURCES:
        prompts = reserved(data, source.name).prompts
        prompts = prompts.take(random.permutation(len(prompts))[:100])
        typos = [with_typo(text, random) for text in prompts.texts]
        changed += list(goes_cheap(router, prompts) != goes_cheap(router, prompts, typos))
    print("\n% of decisions changed by a typo:", share(np.array(changed)))


def as_a_base(data: Path) -> None:
    """Each set is learned from few labels, with a starter that saw neither it nor any of its prompts."""
    found: dict[tuple[int, str], list[np.ndarray]] = {}
    for name in SAVINGS_SETS:
        public = public_sets.load(data, name)
        others = [source for source in SOURCES if source.name != name]
        starter = build_starter(data, others, lambda hashes, own=public.hashes: ~np.isin(hashes, own))
        is_test = is_reserved(public.hashes)
        test, bootstrap = public.results.take(is_test), Bootstrap.over(public.hashes[is_test], 300)
        for size in SIZES:
            for seed in range(REPEATS if size < SIZES[-1] else 1):
                training = public.results.take(
                    np.random.default_rng(seed).permutation(np.flatnonzero(~is_test))[:size]
                )
                for start, base in (("nothing", None), ("the starter", starter)):
                    router = Router(
                        public_sets.train(training, base),
                        public.offers,
                        test.models[test.score.mean(axis=0).argmax()],
                    )
                    evidence = public_sets.evidence(router, predict(router.probe, test.prompts.texts), test)
                    promised = Frontier.of(evidence, [evidence.under(router.policy)], bootstrap)
                    auroc = metrics.mean_over_models(
                        metrics.aurocs(evidence.forecast.p_success, test.score, bootstrap)
                    )
                    hindsight = utility_frontier(evidence, bootstrap).hindsight_saving(0.01)
                    found.setdefault((size, start), []).append(
                        [auroc, hindsight, promised.saving[:, 1], promised.loss[:, 1]]
                    )
    print_row(
        "labelled prompts",
        "built on",
        "mean AUROC",
        "saved in hindsight",
        "saved under the promise",
        "points lost",
        heading=True,
    )
    for (size, start), runs in found.items():
        auroc, hindsight, saving, loss = np.mean(runs, axis=0)
        print_row(f"{size:,}", start, cell(auroc, 1, 3), cell(hindsight), cell(saving), cell(loss, digits=1))


if __name__ == "__main__":
    as_it_ships(Path(sys.argv[1]))
    as_a_base(Path(sys.argv[1]))
