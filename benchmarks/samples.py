"""One sample against a vote and the answer head's pick among five, on the embedded models.

python -m benchmarks.samples embedded-results.parquet FOLDER

The first file is what scripts/collect_embedded.py writes. The samples are kept in FOLDER, so a second run
asks for none. Each prompt is judged by heads that saw no wording of its fact or sum.
"""

import sys
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from tokenizers import Tokenizer

from benchmarks import public_sets
from benchmarks.public_sets import cell, print_row
from proberoute.backends.embedded import NOMINAL_PRICES, REVISIONS
from proberoute.backends.embedded.config import embedded_config
from proberoute.backends.embedded.launch import embedded_models
from proberoute.backends.picking import majority
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.journal import Journal
from proberoute.lab.collect.run import run_collect
from proberoute.lab.tables import read_results, write_table
from proberoute.learn.features import cached_descriptors, cached_states
from proberoute.learn.fitting.answers import fit_answer_head
from proberoute.learn.fitting.bootstrap import Bootstrap, ratio
from proberoute.learn.fitting.metrics import auroc
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.checkpoint import download
from proberoute.probes.error_types import ERROR_TYPES
from proberoute.probes.hashing import prompt_hashes
from scripts.quiz import grade as quiz
from scripts.quiz.generate import generate_prompts

PROMPTS = {"cheap": 300, "strong": 150}
SAMPLES, TEMPERATURE, MAX_TOKENS, FOLDS = 5, 0.7, 96, 4


def main() -> None:
    greedy, folder = pl.read_parquet(sys.argv[1]), Path(sys.argv[2])
    folder.mkdir(exist_ok=True)
    with embedded_models() as base_url:
        config = embedded_config(base_url)
        jobs = {name: collect(name, config, folder) for name in PROMPTS}
    for name, job in jobs.items():
        compare(name, job, folder / f"{name}.parquet", greedy.filter(model=name))


def collect(name, config, folder):
    prompts = folder / f"{name}.prompts.parquet"
    write_table(generate_prompts(PROMPTS[name]).drop("split"), prompts)
    limits = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS}
    job = Job(prompts, config, SAMPLES, quiz.GRADER, backend_names=[name], **limits)
    run_collect(job, folder / f"{name}.parquet")
    return job


@cache
def quiz_rows():
    return {row["prompt"]: row for row in generate_prompts(max(PROMPTS.values())).iter_rows(named=True)}


def grade(item, text):
    return float(quiz.grade(text, quiz_rows()[item.question]))


def greedy_answers(job, greedy):
    """Each one's score and tokens, had it been cut where the samples were."""
    model = job.backends[0].model
    tokenizer = Tokenizer.from_file(str(download(model, REVISIONS[model]) / "tokenizer.json"))
    rows = {row["prompt"]: row for row in greedy.iter_rows(named=True)}
    for item in job.items:
        row = rows[item.question]
        text = tokenizer.decode(tokenizer.encode(row["response"]).ids[:MAX_TOKENS])
        tokens = row["input_tokens"] + min(row["output_tokens"], MAX_TOKENS)
        yield grade(item, text), tokens


def compare(name, job, table, greedy):
    with closing(Journal(table.with_suffix(".answers.sqlite"))) as journal:
        answers = [
            [journal.get(call) for call in job.answer_calls(item, job.backends[0])] for item in job.items
        ]
    pairs = list(zip(job.items, answers, strict=True))
    score = np.array([[grade(item, one.text) for one in each] for item, each in pairs])
    tokens = np.array([[one.input_tokens + one.output_tokens for one in each] for each in answers])
    subjects = prompt_hashes(job.columns["subject"].to_list())
    bootstrap, folds, rows = Bootstrap.over(subjects), subjects % FOLDS, np.arange(len(score))
    results = read_results(table)
    types, p_success = predicted_types(results, folds)
    rated = rated_samples(pairs, score, subjects, greedy)

    single, voted = score.mean(axis=1), score[rows, [majority(item.question, each) for item, each in pairs]]
    picked, better_picked = score[rows, rated.argmax(axis=2)]
    greedy_score, greedy_tokens = np.array(list(greedy_answers(job, greedy))).T
    cut_off = np.mean([[one.cut_off for one in each] for each in answers])
    print(f"\n{name}: {len(rows)} prompts, {cut_off:.0%} of samples cut off")
    print_row(
        "", "accuracy, %", "against one sample", "against greedy", "USD a million prompts", heading=True
    )
    for label, right, used in [
        ("one sample", single, tokens.mean(axis=1)),
        ("one greedy answer", greedy_score, greedy_tokens),
        ("majority of 5", voted, tokens.sum(axis=1)),
        ("answer head's pick of 5", picked, tokens.sum(axis=1)),
        ("the same, trained on every answer", better_picked, tokens.sum(axis=1)),
        ("any of 5 is right", score.max(axis=1), tokens.sum(axis=1)),
    ]:
        figures = (shown(100 * bootstrap.mean(right - base), 1) for base in (0, single, greedy_score))
        print_row(label, *figures, f"{used.mean() * NOMINAL_PRICES[job.backends[0].model].input:.0f}")
    by_sample = Bootstrap.over(subjects.repeat(SAMPLES))
    print_row("answer head", "AUROC", "against majority", heading=True)
    for label, log_odds, right in zip(
        ("as trained", "on every answer"), rated, (picked, better_picked), strict=True
    ):
        ranked = auroc(log_odds.ravel(), score.ravel(), by_sample)
        print_row(label, shown(ranked, 2), shown(100 * bootstrap.mean(right - voted), 1))

    labels, tasks = results.error_types[:, 0], np.array(results.prompts.tasks)
    by_task = np.array([labels[(tasks == tasks[row]) & (folds != folds[row])].mean(axis=0) for row in rows])
    print_row(
        "type",
        "share, %",
        "vote's gain",
        "head's gain",
        "AUROC",
        "from the task alone",
        "difference",
        heading=True,
    )
    for at, kind in enumerate(ERROR_TYPES):
        has = labels[:, at]
        gains = (
            100 * ratio(bootstrap.mean(has * (right - single)), bootstrap.mean(has))
            for right in (voted, picked)
        )
        ours, base = (auroc(guess[:, at], has, bootstrap) for guess in (types, by_task))
        aurocs = (shown(draws, 2) for draws in (ours, base, ours - base))
        print_row(kind, f"{100 * has.mean():.0f}", *(f"{gain[0]:+.0f}" for gain in gains), *aurocs)

    print_row("resampling the third chosen by", "vote's gain there", "elsewhere", "difference", heading=True)
    for label, merit in [
        ("the type head", types[:, 1]),
        ("p(1 - p) of success", p_success * (1 - p_success)),
    ]:
        chosen = merit > np.quantile(merit, 2 / 3)
        there, elsewhere = (
            100 * bootstrap.take(part).mean((voted - single)[part]) for part in (chosen, ~chosen)
        )
        print_row(label, *(shown(draws, 1) for draws in (there, elsewhere, there - elsewhere)))


def predicted_types(results, folds):
    """Each prompt's chance of each type, and of success."""
    types, p_success = np.empty((len(folds), len(ERROR_TYPES))), np.empty(len(folds))
    for fold in range(FOLDS):
        rows = folds == fold
        probe, texts = public_sets.train(results.take(~rows)), results.prompts.take(rows).texts
        states = cached_states(probe.encoder, texts, probe.skim)
        types[rows] = probe.type_heads.chances(states, texts)[:, 0]
        p_success[rows] = probe.predict_from_states(states, texts).p_success[:, 0]
    return types, p_success


def rated_samples(pairs, score, subjects, greedy):
    """Each sample's log-odds from a head fitted to one response a prompt, as by `train`, and to them all."""
    answers = [Answer(item.question, one.text) for item, each in pairs for one in each]
    is_response = np.arange(len(answers) + len(greedy)) % SAMPLES == 0
    is_response[len(answers) :] = False
    answers += [Answer(*row) for row in greedy.select("prompt", "response").rows()]
    descriptors = cached_descriptors(public_sets.default_encoder(), answers).astype(np.float32)
    labels = np.append(score, greedy["score"])
    subjects = np.append(subjects.repeat(SAMPLES), prompt_hashes(greedy["subject"].to_list()))
    rated = np.empty((2, len(answers)))
    for fold in range(FOLDS):
        held_out = subjects % FOLDS == fold
        for at, rows in enumerate([is_response & ~held_out, ~held_out]):
            weights, bias, *_ = fit_answer_head(descriptors[rows], labels[rows], subjects[rows] // FOLDS % 5)
            rated[at, held_out] = descriptors[held_out] @ weights + bias
    return rated[:, : score.size].reshape(2, *score.shape)


def shown(draws, digits):
    return cell(draws, 1, digits) if np.isfinite(draws[0]) else "-"


if __name__ == "__main__":
    main()
