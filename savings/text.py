"""The report on recorded traffic, for a terminal."""

from collections.abc import Iterator, Sequence

from proberoute.router.config import AUTO
from proberoute.savings.figures import BillLine, Mode, Report
from proberoute.savings.quality import Quality
from proberoute.savings.reasons import explain
from proberoute.store.clock import DAY_S

_MOST_LINES, _MOST_EVENTS = 20, 5
_ESTIMATES = (
    "What the reference would have cost, and in shadow mode what routing would have, are estimates.\n"
    "A predicted loss is the probe's forecast, in points of accuracy over all of a line's requests."
)
_UNMEASURED = "No answer has been checked, so the loss against the reference is not measured."


def as_text(report: Report) -> str:
    if not (report.live or report.shadow):
        return "The store has no requests for that time and client."
    parts: list[str] = []
    for mode, is_shadow in ((report.live, False), (report.shadow, True)):
        if mode:
            parts += ["\n".join(_headlines(mode, is_shadow)), *_splits(mode)]
    routes = [_route(*each) for each in report.routes.items()] or [_UNMEASURED]
    return "\n\n".join([*parts, _ESTIMATES, *_attention(report), *_feedback(report), *routes])


def _headlines(mode: Mode, is_shadow: bool) -> Iterator[str]:
    total, month = mode.total, mode.month
    name, have = ("Shadow", "would have ") if is_shadow else ("Live", "")
    yield f"{name} traffic: {total.requests:,} requests from {mode.first} to {mode.last}."
    change = f"{'saved' if total.saving_usd >= 0 else 'lost'} {_dollars(abs(total.saving_usd))}"
    share = "" if total.saving is None else f" ({abs(total.saving):.1%})"
    yield f"Routing {have}{change}{share} against the reference's {_dollars(total.reference_cost_usd)}."
    if total.spot_checks:
        yield f"That is after {_dollars(total.spot_checks.cost_usd)} for checking and learning."
    pace = f"{_dollars(abs(month.saving_usd))} {'less' if month.saving_usd >= 0 else 'more'}"
    rough = ", judging by less than a day" if month.measured_s < DAY_S else ""
    capped = " That holds checking and learning to their daily cap." if total.spot_checks else ""
    yield f"A month at this pace costs {pace} than the reference alone{rough}.{capped}"
    if is_shadow:
        yield f"Really spent: {_dollars(mode.spent_usd)}."
    if drafts := mode.drafts:
        wait = f"{drafts.mean_added_wait_s:.1f} s"
        yield f"With a draft checked first: {drafts.requests:,}, which waited {wait} longer on average."
    if mode.failed:
        yield f"Failed or abandoned: {mode.failed:,}."
    if mode.unpriced:
        yield f"With no known price, and so in no dollar figure: {mode.unpriced:,}."


def _splits(mode: Mode) -> Iterator[str]:
    money = "requests", "cost", "reference", "saved", "share"
    yield _table(("backend", *money), [(name, *_money(line)) for name, line in mode.by_backend.items()])
    reasons = [(name, *_money(line), explain(name).why) for name, line in mode.by_reason.items()]
    yield _table(("reason", *money, ""), reasons)
    for heading, split in (("route", mode.by_route), ("client", mode.by_client)):
        if heading == "client" or list(split) != [AUTO]:
            rows = [(name, *_money(line), *_quality(line)) for name, line in split.items()]
            yield _table((heading, *money, "rerouted", "predicted loss", ""), rows)
    if remedies := [f"- {name}: {cause.remedy}" for name, cause in mode.to_reference.items() if cause.remedy]:
        yield "\n".join(["What would send fewer requests to the reference:", *remedies])


def _attention(report: Report) -> Iterator[str]:
    if rows := [
        (each.model, f"{each.requests:,}", _dollars(each.cost_usd), _how_to_route(each.config_line))
        for each in report.passed_through
    ]:
        yield _table(("passed through unrouted", "requests", "cost", ""), rows)
    if failing := [(name, f"{each.requests:,}", each.last) for name, each in report.failing.items()]:
        yield _table(("failing backend", "requests", "last"), failing)


def _how_to_route(config_line: str | None) -> str:
    return f"to route it, add to router.yaml: {config_line}" if config_line else "it is routed now"


def _money(line: BillLine) -> tuple[str, ...]:
    dollars = map(_dollars, (line.cost_usd, line.reference_cost_usd, line.saving_usd))
    return f"{line.requests:,}", *dollars, "" if line.saving is None else f"{line.saving:z.1%}"


def _quality(line: BillLine) -> tuple[str, ...]:
    shown = f"{line.left_reference / line.requests:.0%}", f"{100 * line.predicted_loss:z.1f}"
    if not ((checks := line.spot_checks) and checks.judged):
        return *shown, ""
    return *shown, f"{checks.judged:,} checked: {checks.worse:,} worse, {checks.better:,} better"


def _feedback(report: Report) -> Iterator[str]:
    if not report.feedback:
        yield "No feedback. POST /v1/feedback gives a request its score."
        return
    rows = [
        (
            *(name, f"{each.answered:,}", f"{each.scored:,}"),
            "" if each.predicted is None else f"{each.predicted:.1%}",
            f"{each.accuracy:.1%}",
            f"({each.low:.1%} to {each.high:.1%})",
        )
        for name, each in report.feedback.items()
    ]
    yield _table(("feedback on", "answered", "scored", "predicted", "observed", ""), rows)
    yield (
        "The 95% intervals cover chance, not who chose to score. Each backend got different prompts,\n"
        "so compare a backend with its prediction, not with another backend."
    )


def _route(name: str, quality: Quality) -> str:
    if loss := quality.loss:
        estimate, low, high = (f"{100 * end:z.1f}" for end in vars(loss).values())
        limit = "" if quality.limit is None else f" The limit is {100 * quality.limit:g}."
        measured = f"{quality.checks:,} checks show a loss of {estimate} points ({low} to {high}).{limit}"
    else:
        measured = _UNMEASURED
    lines = [f"Route {name}: {measured}", "The promise is broken." * quality.is_broken, quality.summary]
    if savings := [f"{100 * each.limit:g}: {each.saving:.0%}" for each in quality.saving_by_limit]:
        lines.append(f"What a limit of so many points would save: {', '.join(savings)}.")
    if quality.learning:
        lines += [f"{each.time}  {each.what}" for each in quality.learning.events[-_MOST_EVENTS:]]
    return "\n  ".join(filter(None, lines))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Figures are set to the right, and names and remarks to the left."""
    shown = [headings, *rows[:_MOST_LINES]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if at and headings[at] else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in shown
    ]
    if len(rows) > _MOST_LINES:
        lines.append(f"and {len(rows) - _MOST_LINES:,} more, which --json lists")
    return "\n".join(lines)


def _dollars(usd: float) -> str:
    size = round(abs(usd), 6)
    digits = 6 if 0 < size < 0.001 else 4 if 0 < size < 1 else 2
    return f"{'-' * (usd < 0 < size)}${size:,.{digits}f}"
