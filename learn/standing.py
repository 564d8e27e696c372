"""Where a route's learning stands, in figures and in words, for the page, `report` and `versions`."""

import time
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from proberoute.router.course import (
    HORIZON_DAYS,
    Course,
    Event,
    is_too_thin,
    requests_a_day,
)
from proberoute.router.promise import Outlook
from proberoute.router.summary import in_points, outlook_in_words
from proberoute.router.watching import Findings, Status
from proberoute.store.spot_checks import Watch, latest_watches, spend_by_day

_STUCK_AFTER = 10
_OBSTACLES = {
    "over_cap": "the cap has no room for a label's worst case, so raise it",
    "failed": "a backend or the judge fails, which `proberoute check` may explain",
    "no_verdict": "the judge gives no verdict, so choose a stronger one",
    "unrepeatable": "these requests cannot be sent twice",
    "too_long": "these prompts or their answers are too long to judge",
}


@dataclass(frozen=True)
class Standing:
    """Savings are shares of the reference's bill, before the cost of labels."""

    status: Status  # the measured loss with its interval, and whether the promise is broken
    limit: float | None
    spend_by_day: dict[str, float]
    sentence: str
    is_learning: bool = False  # False: spot checks alone, and the rest says nothing
    is_labelling: bool = False  # False: it has slowed to a watch
    labels: int = 0
    version: int = 0  # 0: the reference alone
    proven_saving: float = 0
    events: tuple[Event, ...] = ()  # oldest first; each has the proven saving from then on
    outlook: Outlook | None = None  # the last fit's: what more labels, or another limit, would save


def standings(connection: Connection) -> dict[str, Standing]:
    """Of each route that learns or has spot checks."""
    return {
        route: standing_of(watch, spend_by_day(connection, route))
        for route, (_, watch) in latest_watches(connection).items()
    }


def read_standing(connection: Connection, route: str) -> Standing | None:
    return standings(connection).get(route)


def standing_of(watch: Watch, spend: dict[str, float]) -> Standing:
    findings, course = watch
    status = findings.status
    if course is None:
        return Standing(status, findings.limit, spend, _of_spot_checks(status))
    learned = course.labels, course.version, course.saving, tuple(course.events), course.outlook
    return Standing(
        status, findings.limit, spend, _of_course(course, findings), True, course.is_labelling, *learned
    )


def _of_course(course: Course, findings: Findings) -> str:
    now, limit, outlook = time.time(), findings.limit or 0, course.outlook
    if findings.is_broken:
        state = f"Version {course.version} broke the promise, so the reference answers"
    elif course.has_broken(course.version):
        state = f"Version {course.version} broke the promise before, so no saving is proven"
    elif course.version:
        state = f"Version {course.version} is proven to save {course.saving:.0%} within {in_points(limit)}"
    else:
        state = "The reference answers" + ("" if course.is_held else " until a saving is proven")
    if course.is_held:
        return f"{state}; learning is paused after a rollback, until `proberoute versions --resume`."
    if is_too_thin(findings, now):
        thin = f"{requests_a_day(findings, now):,.0f} requests a day are too few"
        return f"{state}; labelling has stopped, since {thin} to repay it within {HORIZON_DAYS} days."
    if course.missed >= _STUCK_AFTER:
        why = _OBSTACLES.get(course.missed_because, course.missed_because.replace("_", " "))
        return f"{state}; the last {course.missed:,} labels were not made: {why}."
    if course.is_fit_due:
        doing = f"{course.labels:,} labels so far, and the next fit is due"
    elif course.is_labelling and course.next_fit:
        doing = f"{course.labels:,} labels so far, and the next fit is at {course.next_fit:,}"
    else:
        doing = f"after {course.labels:,} labels, more would not repay their cost yet, so it only watches"
    if outlook and course.fit_problem:
        return f"{state}; {doing}; the last fit failed: {course.fit_problem}."
    more = outlook_in_words(replace(outlook, saving=course.saving), limit) if outlook else ""
    return f"{state}; {doing}.{more}"


def _of_spot_checks(status: Status) -> str:
    if status.loss is None:
        return "No spot check has been judged, so the loss against the reference is unmeasured."
    estimate, low, high = (f"{100 * end:z.1f}" for end in vars(status.loss).values())
    broken = ", and the promise is broken" * status.is_broken
    return f"{status.checks:,} spot checks show a loss of {estimate} points ({low} to {high}){broken}."
