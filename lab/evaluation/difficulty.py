"""Is what people find hard the same as what a model finds hard? One probe for each, on the same states."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from proberoute.lab.predict import states_of
from proberoute.lab.tables import Results
from proberoute.learn.examples import MIN_PROMPTS
from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, figure
from proberoute.learn.fitting.metrics import spearman
from proberoute.learn.fitting.regression import cross_fit, ridge, standardise
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import Probe

_MOST_PROMPTS = 3000  # each may have to be encoded again
_FOLDS = 5


@dataclass(frozen=True)
class ModelDifficulty:
    """Spearman correlations. A model's difficulty is one less its score."""

    name: str
    model_probe: Figure | None  # with the model's difficulty
    human_probe_is_better_by: Figure | None  # each against its own labels
    labels_agree: Figure | None
    probes_agree: Figure | None
    length_follows_human_probe: Figure | None
    length_follows_model_probe: Figure | None
    length_follows_human_more_by: Figure | None


@dataclass(frozen=True)
class Difficulty:
    prompts: int
    human_probe: Figure | None  # Spearman with the human difficulty
    models: list[ModelDifficulty]


def compare_difficulty(results: Results, probe: Probe) -> Difficulty | None:
    """None without enough prompts that people have rated."""
    rated = results.take(np.isfinite(results.prompts.human_difficulty))
    rated = rated.take(np.unique(prompt_hashes(rated.prompts.texts), return_index=True)[1][:_MOST_PROMPTS])
    human, failure, rows = rated.prompts.human_difficulty, 1 - rated.score, np.arange(len(rated))
    if len(rated) < MIN_PROMPTS or not np.ptp(human):
        return None

    cell = probe.card.chosen[-1]
    features = standardise(states_of(probe.encoder, rated.prompts.texts, probe.skim, [cell.layer]))[0]
    targets, fit = np.column_stack([human, failure]), partial(ridge, penalty=cell.penalty)
    human_probe, *model_probes = cross_fit(features, targets, rows % _FOLDS, fit).held_out.T
    bootstrap = Bootstrap.over(rows)

    def agreement(first: Floats, second: Floats) -> Draws:
        if not (both := np.isfinite(first + second)).any():
            return np.full(len(bootstrap.sizes), np.nan)
        return spearman(first[both], second[both], bootstrap.take(both))

    reads_human, models = agreement(human_probe, human), []
    for at, model_probe in enumerate(model_probes):
        reads_model, length = agreement(model_probe, failure[:, at]), rated.output_tokens[:, at]
        by_human, by_model = agreement(length, human_probe), agreement(length, model_probe)
        skills = reads_model, reads_human - reads_model
        agreements = agreement(human, failure[:, at]), agreement(human_probe, model_probe)
        statistics = *skills, *agreements, by_human, by_model, by_human - by_model
        models.append(ModelDifficulty(rated.models[at], *map(figure, statistics)))
    return Difficulty(len(rated), figure(reads_human), models)
