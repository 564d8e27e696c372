"""The whole evaluation. Its fields are the JSON that `proberoute evaluate --json` prints."""

from collections.abc import Mapping
from dataclasses import dataclass

from proberoute.lab.evaluation import routers
from proberoute.lab.evaluation.backends import ModelAlone, describe_backends
from proberoute.lab.evaluation.comparison import Comparison, compare_probes
from proberoute.lab.evaluation.difficulty import Difficulty, compare_difficulty
from proberoute.lab.evaluation.lineup import line_up
from proberoute.lab.evaluation.promised import (
    Misroute,
    Outcome,
    blind_routers,
    promised_choices,
    single_calls,
    worst_misroutes,
)
from proberoute.lab.evaluation.routers import Predictor, Rival
from proberoute.lab.evaluation.summary import DEFAULT_MONTHLY_REQUESTS, Summary, sum_up
from proberoute.lab.evaluation.tasks import Subset, split_by
from proberoute.lab.evaluation.verdict import Recommendation, judge
from proberoute.lab.evaluation.verify import Verify, describe_verify, replay_plans
from proberoute.lab.tables import Results
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, interval
from proberoute.probes.errors import ConfigError
from proberoute.probes.probe import Probe, SweepCell
from proberoute.router.policies import DEFAULT_QUALITY_LOSS, PolicyConfig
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
    monthly_requests: int = DEFAULT_MONTHLY_REQUESTS,
) -> Evaluation:
    if not 0 <= max_quality_loss <= 1:
        raise ConfigError("--max-quality-loss must be from 0 to 1; 0.01 is one point of accuracy")
    lineup = line_up(table, probe, prices, reference, PolicyConfig(max_quality_loss=max_quality_loss))
    results, router, complete = lineup.results, lineup.router, lineup.complete
    bootstrap = Bootstrap.over(lineup.hashes)
    routed = bootstrap.take(complete)

    blind = blind_routers(lineup)
    chosen = promised_choices(lineup, blind)
    planned = replay_plans(lineup, blind, chosen)
    delivered = planned if planned and router.has_plans else single_calls(lineup, chosen)
    promise = delivered.outcome(lineup, delivered.rows, bootstrap.take(delivered.rows))
    unfamiliar = interval(routed.mean(~lineup.forecast.familiar[complete]))
    frontiers = routers.trace_frontiers(lineup, routed)
    rivals = routers.compare_routers(lineup, chosen, frontiers, routed)
    aurocs = metrics.aurocs(lineup.forecast.p_success, results.score, bootstrap)
    backends = describe_backends(lineup, delivered.backend, aurocs, bootstrap)
    weak = routers.weak_backend(lineup, routed)
    counts = len(results), complete.sum(), lineup.trained_on.sum(), len(probe.held_out.hashes)
    verify = describe_verify(lineup, planned, chosen, bootstrap) if planned else None
    verdict = judge(lineup, promise, backends, rivals, unfamiliar, verify)
    comparison = compare_probes(table, lineup, delivered, serving, prices) if serving else None
    tasks = split_by("task", results.prompts.tasks, lineup, delivered, bootstrap)
    clients = split_by("client", results.prompts.clients, lineup, delivered, bootstrap)
    return Evaluation(
        summary=sum_up(verdict, comparison, promise, backends, tasks + clients, router, monthly_requests),
        verdict=verdict,
        verify=verify,
        comparison=comparison,
        notes=lineup.notes,
        prompts=Counts(*map(int, (*counts, lineup.baseline_prompts))),
        bootstrap_draws=len(bootstrap.sizes) - 1,
        reference=router.names[router.reference],
        max_quality_loss=max_quality_loss,
        promise=promise,
        unfamiliar_share=unfamiliar,
        routers=rivals,
        apgr_from=None if weak is None else router.names[weak],
        predictors=routers.compare_predictors(lineup, aurocs, weak, bootstrap),
        backends=backends,
        tasks=tasks,
        clients=clients,
        misroutes=worst_misroutes(lineup, delivered),
        difficulty=compare_difficulty(results, probe),
        probe=ProbeFacts(
            probe.version, probe.card.encoder.model, router.summary, probe.card.chosen, probe.card.sweep
        ),
        frontiers={name: routers.outline(traced) for name, traced in frontiers.items()},
    )
