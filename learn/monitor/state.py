"""All that a route's monitor knows. The store keeps it, and every worker and replica adds to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, Row

from proberoute.learn.monitor.findings import Check, Findings, Grades, RoutedRequest
from proberoute.learn.monitor.learning import Learning, Trial
from proberoute.store import learning as stored


@dataclass
class CheckResult(stored.SpotCheck):
    """A spot check's record, with what it teaches."""

    check: Check | None = None  # None: nothing cheap was served
    audits: list[bool] = field(default_factory=list)  # whether answers that agree were graded apart
    repeats: list[tuple[Grades, Grades]] = field(default_factory=list)
    trials: dict[str, Trial] = field(default_factory=dict)


class MonitorState(NamedTuple):
    findings: Findings
    learning: Learning | None = None  # None: spot checks alone

    @classmethod
    def of(cls, row: Row[Any]) -> Self:
        learning = Learning.model_validate_json(row.learning) if row.learning else None
        return cls(Findings.model_validate_json(row.findings), learning)

    def as_columns(self) -> dict[str, str | None]:
        return {name: part and part.model_dump_json() for name, part in self._asdict().items()}

    def take_in(self, requests: Sequence[RoutedRequest], results: Sequence[CheckResult], now: float) -> None:
        """The loop's one step: each label first tests what is served, then counts towards the next fit."""
        findings, learning = self
        was_unfamiliar = findings.unfamiliar_has_risen
        for request in requests:
            findings.add_request(request)
        if learning and findings.unfamiliar_has_risen and not (was_unfamiliar or findings.is_broken):
            learning.saving *= 1 - findings.recent_unfamiliar  # those requests go to the reference
            learning.start_again(now)
        for each in results:
            was_broken = findings.is_broken
            findings.spent_usd += each.cost_usd
            for is_upset in each.audits:
                findings.add_audit(is_upset)
            for grades in each.repeats:
                findings.add_repeat(*grades)
            if each.check:
                findings.add_check(each.check)
            if not learning:
                continue
            if findings.is_broken != was_broken:
                (learning.restore if was_broken else learning.retreat)(now)
            learning.missed = 0 if each.label or each.check else learning.missed + 1
            learning.last_result = each.result
            if each.label and each.time >= learning.started:
                learning.add_label(each.trials)
        if learning:
            learning.review(findings, now)


def read_state(connection: Connection, evidence: str) -> MonitorState | None:
    row = stored.read_watch(connection, evidence)
    return MonitorState.of(row) if row else None


def latest_states(connection: Connection) -> dict[str, MonitorState]:
    """Each route's, for the models that served it last. The route that served last comes last."""
    return {route: MonitorState.of(row) for route, row in stored.latest_watches(connection).items()}


@contextmanager
def changing(
    connection: Connection, evidence: str, route: str, blank: MonitorState, now: float
) -> Iterator[MonitorState]:
    """The state, for the block to change in place. No other process can meanwhile."""
    state = MonitorState.of(stored.lock_watch(connection, evidence, route, blank.as_columns()))
    yield state
    stored.write_watch(connection, evidence, now, state.as_columns())
