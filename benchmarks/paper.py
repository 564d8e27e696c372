"""Our probes beside those of "LLMs Encode Their Failures", on the authors' labels, as Markdown tables.

    python -m benchmarks.paper DATA

DATA holds pika-math.parquet and pika-aime.parquet, whose scores are the shares of samples that were right.
Beside each, NAME.extras.parquet has `id`, `model`, `paper_probe` (the authors' prediction of that share),
`maj_correct` and `paper_probe_maj` (the Maj@8 label and its prediction), and `level` (MATH's human rating).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import typer

from proberoute.lab.evaluation.baselines import length_prediction, tfidf_prediction
from proberoute.lab.evaluation.difficulty import compare_difficulty
from proberoute.lab.predict import predict_unseen
from proberoute.lab.tables import Results, read_results
from proberoute.lab.train import training_examples
from proberoute.lab.wording import decimal, ranged
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, interval
from proberoute.probes.encoder import Encoder
from proberoute.probes.folder import load_probe
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import Probe
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.probes.spec import pin_encoder

Statistic = Callable[[Floats, Floats, Bootstrap], Draws]

RATE = {"Spearman": metrics.spearman, "AUROC": metrics.auroc}
VOTE = {"AUROC": metrics.auroc}


def main(data: Path) -> None:
    encoder, starter = Encoder(pin_encoder()), load_probe(STARTER_PROBE)  # as `proberoute train` has them
    for name in ("pika-math", "pika-aime"):
        extras = pl.read_parquet(data / f"{name}.extras.parquet")
        rates = read_results(data / f"{name}.parquet")
        probe = fit_probe(training_examples(rates), encoder, starter)
        compare(f"{name}, success rate", reported(rates), rates, probe, extras, "paper_probe", RATE)

        voters = sorted(set(extras.drop_nulls("maj_correct")["model"]))
        votes = read_results(data / f"{name}.parquet", voters)
        votes = replace(votes, score=aligned(extras, "maj_correct", votes))
        vote_probe = fit_probe(training_examples(votes), encoder, starter)
        compare(f"{name}, Maj@8", reported(votes), votes, vote_probe, extras, "paper_probe_maj", VOTE)
        compare_with_people(name, reported(rates), probe, extras)


def reported(results: Results) -> Results:
    """The test split, or all prompts where there is none. Those get out-of-fold predictions."""
    is_test = np.array([split == "test" for split in results.prompts.splits])
    return results.take(is_test) if is_test.any() else results


def aligned(extras: pl.DataFrame, column: str, results: Results) -> Floats:
    """A column of the extras, as (prompts, models)."""
    wide = extras.pivot("model", index="id", values=column)
    rows = pl.DataFrame({"id": results.prompts.ids}).join(wide, on="id", how="left", maintain_order="left")
    return rows.select(results.models).cast(pl.Float64).to_numpy()


def compare(
    title: str,
    test: Results,
    table: Results,
    probe: Probe,
    extras: pl.DataFrame,
    authors_column: str,
    statistics: dict[str, Statistic],
) -> None:
    texts, examples = test.prompts.texts, training_examples(table)
    predictions = {
        "authors": aligned(extras, authors_column, test),
        "ours": predict_unseen(probe, texts)[0].p_success,
        "TF-IDF": tfidf_prediction(examples, texts).p_success,
        "length": length_prediction(examples, texts).p_success,
    }
    bootstrap = Bootstrap.over(prompt_hashes(texts))
    for label, statistic in statistics.items():
        found = {}
        for name, predicted in predictions.items():
            each = [statistic(*pair, bootstrap) for pair in zip(predicted.T, test.score.T, strict=True)]
            found[name] = np.array([*each, np.mean(each, axis=0)])
        found |= {f"ours less {rival}": found["ours"] - found[rival] for rival in ("authors", "TF-IDF")}
        rows = zip(*(map(interval, column) for column in found.values()), strict=True)
        show(f"{title}: {label} on {len(test):,} prompts", list(found), [*test.models, "**mean**"], rows)


def compare_with_people(name: str, test: Results, probe: Probe, extras: pl.DataFrame) -> None:
    prompts = replace(test.prompts, human_difficulty=aligned(extras, "level", test)[:, 0])
    if found := compare_difficulty(replace(test, prompts=prompts), probe):
        headings = ["human probe, with the level", "model's probe, with its failures", "difference"]
        rows = (
            (found.human_probe, each.model_probe, each.human_probe_is_better_by, each.probes_agree)
            for each in found.models
        )
        title = f"{name}, human and model difficulty: Spearman on {found.prompts:,} prompts"
        show(title, [*headings, "one probe with the other"], test.models, rows)


def show(
    title: str, headings: Sequence[str], models: Sequence[str], rows: Iterable[Iterable[Figure | None]]
) -> None:
    print(f"\n### {title}\n\n| model | {' | '.join(headings)} |\n|{'---|' * (1 + len(headings))}")
    for model, figures in zip(models, rows, strict=True):
        cells = (ranged(each, decimal) if each else "-" for each in figures)
        print(f"| {model.rpartition('/')[2]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
