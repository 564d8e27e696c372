"""Replay public results under spot checks: steady, with a backend that gets worse, and with other tasks.

python -m benchmarks.replay DATA_FOLDER PROBES_FOLDER [PART ...]

The parts are in PARTS, below. Probes are trained into PROBES_FOLDER once.
"Direct" runs feed the same findings with no gateway.
"""

import asyncio
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import uvloop

from benchmarks import public_sets
from benchmarks.public_sets import print_row, share
from benchmarks.replay_gateway import Backends, Table, gateway
from benchmarks.replay_judge import NoisyJudge
from benchmarks.replay_simulation import spread
from proberoute.lab.predict import predict
from proberoute.probes.prediction import Floats
from proberoute.router.watching import Findings, Status

LIMIT, RUNS = 0.01, 100
RATE, HIGH_RATE = 0.05, 0.5  # the default, and one that keeps runs through the gateway short
BEFORE, MOST_AFTER = 5000, 100_000  # requests
AT_ONCE = 10
A_SECOND = 100  # requests between two exchanges with the store, which a gateway makes each second


@dataclass(frozen=True)
class Traffic:
    table: Table
    rows: list[int]  # drawn with replacement
    score: Floats

    @property
    def true_loss(self) -> float:
        rows = np.array(self.rows)
        return float(
            np.mean(self.score[rows, self.table.router.reference] - self.score[rows, self.table.chosen[rows]])
        )


def reserved_table(data: Path, probes: Path, name: str) -> Table:
    public = public_sets.load(data, name)
    is_reserved = public_sets.is_reserved(public.hashes)
    return Table(public, ~is_reserved, is_reserved, probes / name)


def steady(table: Table, tasks: set[str | None] | None = None) -> Traffic:
    rows = [row for row, task in enumerate(table.results.prompts.tasks) if tasks is None or task in tasks]
    return Traffic(table, rows, table.results.score)


def worse(table: Table, lost_share: float) -> Traffic:
    """Every backend but the reference loses this share of its right answers."""
    kept = np.where(np.arange(len(table.offers)) == table.router.reference, 1, 1 - lost_share)
    return Traffic(table, steady(table).rows, table.results.score * kept)


def weakest_tasks(table: Table) -> set[str | None]:
    """The fifth of the tasks where routing loses most on the training rows."""
    training = table.training
    chosen = table.choices(training, predict(table.router.probe, training.prompts.texts))
    loss = training.score[:, table.router.reference] - training.score[np.arange(len(chosen)), chosen]
    tasks = np.array(training.prompts.tasks)
    ranked = sorted(np.unique(tasks).tolist(), key=lambda task: -loss[tasks == task].mean())
    return set(ranked[: len(ranked) // 5])


def changes(data: Path, probes: Path) -> dict[str, tuple[Traffic | None, Traffic]]:
    """Traffic before and after each change."""
    pro, mmlu = (reserved_table(data, probes, name) for name in ("mmlu-pro", "routellm-mmlu"))
    maths, mixed = public_sets.load(data, "pika-math"), public_sets.load(data, "zeroeval")
    is_test = np.array(maths.results.prompts.splits) == "test"
    shifted = Table(maths, ~is_test, is_test, probes / "pika-math", "openai/gpt-oss-20b")
    tasks, is_reserved = mixed.results.prompts.tasks, public_sets.is_reserved(mixed.hashes)
    others = {task for task in tasks if "crux" not in str(task)}
    no_code = Table(
        mixed, ~is_reserved & np.isin(tasks, list(others)), is_reserved, probes / "zeroeval-without-code"
    )
    return {
        "mmlu-pro: cheap backends lose 20% of their right answers": (steady(pro), worse(pro, 0.2)),
        "mmlu-pro: they lose 10%": (steady(pro), worse(pro, 0.1)),
        "routellm-mmlu: only its weakest subjects": (steady(mmlu), steady(mmlu, weakest_tasks(mmlu))),
        "zeroeval: code arrives, never trained on": (steady(no_code, others), steady(no_code)),
        "pika-math: from its training to its test problems": (None, steady(shifted)),
    }


class Direct:
    def __init__(self, table: Table, seed: int) -> None:
        self._chance, self._judge = random.Random(seed), NoisyJudge()
        self.findings = Findings(
            limit=LIMIT, usual_unfamiliar=1 - table.router.probe.held_out.familiar.mean()
        )

    def until_alarm(self, traffic: Traffic, most: int) -> tuple[float, bool]:
        """How many requests pass before an alarm, and whether it is the retreat."""
        table, chance, findings = traffic.table, self._chance, self.findings
        chosen, familiar, reference = table.chosen.tolist(), table.familiar.tolist(), table.router.reference
        for count, row in enumerate(chance.choices(traffic.rows, k=most)):
            findings.add_request(chosen[row] != reference, not familiar[row])
            if chosen[row] != reference and chance.random() < RATE:
                cheap, strong = (chance.random() < traffic.score[row, at] for at in (chosen[row], reference))
                findings.add_check(self._judge.check(bool(cheap), bool(strong), RATE, chance))
            if findings.is_broken or findings.unfamiliar_has_risen:
                return count + 1, findings.is_broken
        return np.inf, False


async def through_gateway(phases: list[tuple[Traffic, int]], seed: int, rate: float = RATE) -> list[dict]:
    """Each phase runs for so many requests, or until an alarm or the end of a retreat."""
    table, chance, ends = phases[0][0].table, random.Random(seed), []
    backends = Backends(table, chance)
    async with gateway(backends, rate) as running:
        watch = running.service.gateway.monitors["auto"]
        for traffic, most in phases:
            backends.score, was_retreating, sent, event = traffic.score, watch.is_retreating, 0, None
            while sent < most and not event:
                for _ in range(A_SECOND // AT_ONCE):
                    rows = chance.choices(traffic.rows, k=AT_ONCE)
                    await asyncio.gather(
                        *(running.ask(row, table.results.prompts.messages[row]) for row in rows)
                    )
                await watch.settle()
                sent += A_SECOND
                if watch.is_retreating != was_retreating:
                    event = "end of the retreat" if was_retreating else "retreat"
                elif watch.ledger.status.unfamiliar_has_risen:
                    event = "unfamiliar alert"
            if event == "retreat":  # a client must see it too
                row = int(np.flatnonzero(table.chosen != table.router.reference)[0])
                assert (await running.ask(row, table.results.prompts.messages[row]))[1]["reason"] == "retreat"
            bill_usd = running.metric("reference_cost_usd_total")
            dollars = running.metric("net_saving_usd"), running.metric("cost_usd_total", basis="spot_check")
            ends.append(
                {
                    "sent": sent,
                    "event": event,
                    "status": watch.ledger.status,
                    "shares": np.divide(dollars, bill_usd),
                }
            )
    return ends


def outcome(end: dict) -> str:
    return f"{end['event'] or 'no alarm'} after {end['sent']:,}"


def points(end: dict) -> str:
    loss = end["status"].loss
    return (
        f"{100 * loss.estimate:.1f} ({100 * loss.low:.1f} to {100 * loss.high:.1f})" if loss else "no checks"
    )


def losses(before: Traffic | None, after: Traffic) -> str:
    return " to ".join(f"{100 * each.true_loss:.1f}" for each in (before, after) if each)


async def changes_direct(data: Path, probes: Path) -> None:
    print_row("change", "true loss", "requests to an alarm", "% retreats", "% early alarms", heading=True)
    for name, (before, after) in changes(data, probes).items():
        runs = [Direct(after.table, seed) for seed in range(RUNS)]
        early = [bool(before) and run.until_alarm(before, BEFORE)[0] < np.inf for run in runs]
        counts, retreats = zip(*(run.until_alarm(after, MOST_AFTER) for run in runs), strict=True)
        print_row(
            name, losses(before, after), spread(counts), share(np.array(retreats)), share(np.array(early))
        )


async def changes_gateway(data: Path, probes: Path) -> None:
    print_row("change", "before it", "after it", "checks in all", "estimate since the start", heading=True)
    for name, (before, after) in changes(data, probes).items():
        phases = [*([(before, 1000)] if before else []), (after, 20_000)]
        *early, end = await through_gateway(phases, 0, HIGH_RATE)
        print_row(name, "".join(map(outcome, early)), outcome(end), end["status"].checks, points(end))


async def default_rate(data: Path, probes: Path) -> None:
    table = reserved_table(data, probes, "mmlu-pro")
    ends = await through_gateway([(steady(table), BEFORE), (worse(table, 0.2), MOST_AFTER)], seed=0)
    print("; ".join(map(outcome, ends)))


async def recovery(data: Path, probes: Path) -> None:
    table = reserved_table(data, probes, "mmlu-pro")
    good, bad = steady(table), worse(table, 0.2)
    phases = {
        "steady": (good, 1000),
        "worse": (bad, 20_000),
        "still worse": (bad, 2000),
        "repaired": (good, 20_000),
    }
    ends = await through_gateway(list(phases.values()), 1, HIGH_RATE)
    print_row("phase", "true loss", "ends with", "% saved so far, net", "% spent on checks", heading=True)
    for (name, (traffic, _)), end in zip(phases.items(), ends, strict=True):
        print_row(name, losses(None, traffic), outcome(end), *(f"{100 * each:.1f}" for each in end["shares"]))


def print_steady(name: str, traffic: Traffic, alarms: list[bool], statuses: list[Status]) -> None:
    print_row("set", "true loss", "checks a run", "% false alarms", "mean estimate", "% missed", heading=True)
    estimates = 100 * np.array([each.loss.estimate for each in statuses])
    missed = np.array([not each.loss.low <= traffic.true_loss <= each.loss.high for each in statuses])
    mean = f"{estimates.mean():.2f} ± {1.96 * estimates.std() / len(estimates) ** 0.5:.2f}"
    checks = f"{np.mean([each.checks for each in statuses]):,.0f}"
    print_row(name, f"{100 * traffic.true_loss:.2f}", checks, share(np.array(alarms)), mean, share(missed))


async def steady_direct(data: Path, probes: Path) -> None:
    for name in ("mmlu-pro", "routellm-mmlu"):
        traffic = steady(reserved_table(data, probes, name))
        runs = [Direct(traffic.table, seed) for seed in range(RUNS)]
        alarms = [run.until_alarm(traffic, 100_000)[0] < np.inf for run in runs]
        print_steady(name, traffic, alarms, [run.findings.status for run in runs])


async def steady_gateway(data: Path, probes: Path) -> None:
    traffic = steady(reserved_table(data, probes, "mmlu-pro"))
    ends = [(await through_gateway([(traffic, 1000)], seed, rate=1))[0] for seed in range(RUNS)]
    print_steady("mmlu-pro", traffic, [bool(end["event"]) for end in ends], [end["status"] for end in ends])


PARTS = (changes_gateway, default_rate, recovery, changes_direct, steady_direct, steady_gateway)

if __name__ == "__main__":
    for part in PARTS:
        if part.__name__ in sys.argv[3:] or not sys.argv[3:]:
            uvloop.run(part(Path(sys.argv[1]), Path(sys.argv[2])))
