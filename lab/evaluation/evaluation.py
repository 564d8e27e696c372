"""The whole evaluation. Its fields are the JSON that `proberoute evaluate --json` prints."""

from collections.abc import Mapping
from dataclasses import dataclass

from proberoute.lab.evaluation import figures
from proberoute.lab.evaluation.comparison import Comparison, compare_probes
from proberoute.lab.evaluation.difficulty import Difficulty, compare_difficulty
from proberoute.lab.evaluation.figures import Misroute, ModelAlone, Predictor, Rival, Subset
from proberoute.lab.evaluation.frontier import Outcome
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.served import Verify, as_served
from proberoute.lab.evaluation.verdict import Adviser, Recommendation, Summary
from proberoute.lab.tables import Results
from proberoute.learn.fitting.bootstrap import Figure, interval
from proberoute.probes.errors import ConfigError, TableError
from proberoute.probes.probe import Probe, SweepCell
from proberoute.router.policies import DEFAULT_QUALITY_LOSS
from proberoute.router.prices import Price


@dataclass(frozen=True)
class Counts:
    scored: int
    routed: int  # scored for every model
    trained_on: int
    probe_training: int
    baseline_training: int


@dataclass(frozen=True)
class ProbeFacts:
    version: str
    encoder: str
    policy: str  # as the gateway describes it at start-up
    chosen: tuple[SweepCell, ...]
    sweep: tuple[SweepCell, ...]


@dataclass(frozen=True)
class Evaluation:
    summary: Summary  # the one answer, from the next two
    verdict: Recommendation
    comparison: Comparison | None  # with the serving probe, if one was named
    notes: list[str]
    prompts: Counts
    bootstrap_draws: int
    reference: str
    max_quality_loss: float
    promise: Outcome
    unfamiliar_share: Figure
    verify: Verify | None  # if the probe has plans, and the table their answers
    routers: dict[str, Rival]
    apgr_from: str | None  # APGR runs from this model to the reference
    predictors: dict[str, Predictor]
    backends: list[ModelAlone]
    tasks: list[Subset]
    clients: list[Subset]
    misroutes: list[Misroute]
    difficulty: Difficulty | None
    probe: ProbeFacts
    frontiers: dict[str, list[Outcome]]


def evaluate_probe(
    table: Results,
    probe: Probe,
    prices: Mapping[str, Price],
    reference: str | None = None,
    max_quality_loss: float = DEFAULT_QUALITY_LOSS,
    serving: Probe | None = None,
    monthly_requests: int = 100_000,
) -> Evaluation:
    if not 0 <= max_quality_loss <= 1:
        raise ConfigError("--max-quality-loss must be from 0 to 1; 0.01 is one point of accuracy")
    lineup = Lineup(table, probe, prices, reference, max_quality_loss)
    router, complete = lineup.router, lineup.complete
    reference = router.names[router.reference]
    if serving and reference not in serving.heads and not serving.card.stands_for_any_pair:
        raise TableError(
            f"the serving probe has no head for the reference, {reference}; name a model that both probes "
            f"know with --reference (it has {', '.join(serving.heads)})"
        )
    served = as_served(lineup)
    delivered, comparison = served.delivered, None
    if serving:
        theirs = Lineup(table, serving, prices, reference, max_quality_loss)
        comparison = compare_probes(lineup, delivered, theirs)

    [promise] = lineup.measure(delivered.rows, delivered).outcomes()
    unfamiliar = interval(lineup.bootstrap.take(complete).mean(~lineup.forecast.familiar[complete]))
    frontiers = figures.trace_frontiers(lineup)
    rivals = figures.compare_routers(lineup, served.single_calls, frontiers)
    models = list(figures.describe_models(lineup, delivered))
    tasks = list(figures.split_by("task", lineup.prompts.tasks, lineup, delivered))
    clients = list(figures.split_by("client", lineup.prompts.clients, lineup, delivered))
    adviser, weak = Adviser(router, promise, models), figures.weak_model(models)
    return Evaluation(
        summary=adviser.sum_up(comparison, tasks + clients, monthly_requests),
        verdict=adviser.recommend(served.verify, unfamiliar, rivals),
        comparison=comparison,
        notes=list(lineup.notes()),
        prompts=Counts(
            scored=len(lineup.results),
            routed=int(complete.sum()),
            trained_on=int(lineup.trained_on.sum()),
            probe_training=len(probe.held_out.hashes),
            baseline_training=len(lineup.baseline_examples.texts) if lineup.baseline_examples else 0,
        ),
        bootstrap_draws=len(lineup.bootstrap.sizes) - 1,
        reference=reference,
        max_quality_loss=max_quality_loss,
        promise=promise,
        unfamiliar_share=unfamiliar,
        verify=served.verify,
        routers=rivals,
        apgr_from=weak.name if weak else None,
        predictors=figures.compare_predictors(lineup, weak),
        backends=models,
        tasks=tasks,
        clients=clients,
        misroutes=list(figures.worst_misroutes(lineup, delivered)),
        difficulty=compare_difficulty(lineup.results, probe),
        probe=ProbeFacts(
            probe.version, probe.card.encoder.model, router.summary, probe.card.chosen, probe.card.sweep
        ),
        frontiers={name: line.outline() for name, line in frontiers.items()},
    )
