"""The dashboard for whoever pays."""

from collections.abc import Callable

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.models.common import BigValueTextMode

from deploy.grafana.panels import SHARE, USD, Queries, board, figure, graph, pie, rate, series, total

_ESTIMATE = "What the reference backend would have charged is an estimate."
_PREDICTED = "The probe's prediction, not a measured score. Pinned and unscored requests are left out."


def savings() -> Dashboard:
    spent, reference = total("cost_usd_total"), total("reference_cost_usd_total")
    saved = f"{reference} - {spent}"
    gain: dict[float | None, str] = {None: "red", 0: "green"}
    hourly = {"Spent": "cost_usd_total", "Reference": "reference_cost_usd_total"}
    limit = f"100 * max by (route) ({series('max_quality_loss_ratio')})"

    would_cost, shadowed = total("shadow_cost_usd_total"), total("shadow_reference_cost_usd_total")
    cap, used = (f"max by (scope, period) ({series(name)})" for name in ("cap_usd", "cap_spent_usd"))

    def accuracy(of: str, summed: Callable[..., str] = total, by: str = "") -> str:
        right = summed("predicted_right_answers_total", f'of="{of}"', by=by)
        return f"{right} / {summed('scored_answers_total', by=by)}"

    def points_lost(summed: Callable[..., str]) -> Queries:
        lost = f"100 * ({accuracy('reference', summed, 'route')} - {accuracy('chosen', summed, 'route')})"
        return {"{{route}} predicted": lost, "{{route}} limit": limit}

    panels = [
        Row("Money"),
        figure("Saved today", f"Net, since midnight. {_ESTIMATE}", USD, {"": saved}, gain).time_from("now/d"),
        figure("Saved this month", f"Net, since the 1st. {_ESTIMATE}", USD, {"": saved}, gain).time_from(
            "now/M"
        ),
        figure("Share of the bill saved", _ESTIMATE, SHARE, {"": f"1 - {spent} / {reference}"}, gain),
        figure("Bill", f"Over the chosen time. {_ESTIMATE}", USD, {"Spent": spent, "Reference": reference}),
        graph(
            "Spend against the reference, an hour",
            "The gap between the lines is the saving.",
            USD,
            {legend: f"3600 * {rate(name)}" for legend, name in hourly.items()},
        ),
        pie(
            "Requests by backend",
            "Who answered.",
            "short",
            {"{{backend}}": total("requests_total", by="backend")},
        ),
        pie(
            "Spend by backend",
            "Failed calls too.",
            USD,
            {"{{backend}}": total("cost_usd_total", by="backend")},
        ),
        Row("Routes"),
        figure(
            "Saved by route",
            f"Net. {_ESTIMATE}",
            USD,
            {"{{route}}": " - ".join(total(name, by="route") for name in reversed(hourly.values()))},
            gain,
        )
        .span(8)
        .height(8),
        pie("Requests by route", "Sent on.", "short", {"{{route}}": total("requests_total", by="route")}),
        pie("Spend by route", "Labels too.", USD, {"{{route}}": total("cost_usd_total", by="route")}),
        Row("Shadow mode"),
        figure(
            "Routing would have saved",
            "An estimate: the reference answered all of these. Spot checks are not taken off.",
            USD,
            {"": f"{shadowed} - {would_cost}"},
            gain,
        )
        .span(6)
        .height(8),
        figure(
            "Share it would have saved",
            "Of the same requests.",
            SHARE,
            {"": f"1 - {would_cost} / {shadowed}"},
            gain,
        )
        .span(6)
        .height(8),
        pie(
            "Where it would have sent them",
            "Only routed ones can save anything. `proberoute report` splits the bill by client key.",
            "short",
            {"{{backend}}, {{reason}}": total("shadow_requests_total", by="backend, reason") + " > 0"},
        ).span(12),
        Row("Spend caps"),
        graph(
            "Share of each cap used",
            "By UTC day and month, for all replicas.",
            SHARE,
            {"{{scope}} {{period}}": f"{used} / ({cap} > 0)"},
        ).span(12),
        figure(
            "Refused at a cap",
            "Requests that got a 429.",
            "short",
            {"": total("refusals_total", 'code="spend_cap_reached"')},
            {None: "green", 1: "orange"},
        )
        .decimals(0)
        .span(6)
        .height(8),
        figure(
            "Spent on spot checks",
            "It is already off the savings at the top.",
            USD,
            {"": total("cost_usd_total", 'basis="spot_check"')},
        )
        .span(6)
        .height(8),
        Row("Predicted accuracy"),
        figure(
            "Predicted accuracy",
            _PREDICTED,
            SHARE,
            {"Routed": accuracy("chosen"), "Reference alone": accuracy("reference")},
        )
        .span(8)
        .height(8),
        figure(
            "Points of accuracy lost",
            f"The limit is the promise, max_quality_loss. The starter probe only aims at it. {_PREDICTED}",
            "none",
            points_lost(total),
        )
        .decimals(2)
        .span(8)
        .height(8),
        graph("Points lost, over time", _PREDICTED, "none", points_lost(rate)),
        Row("How far to trust these figures"),
        figure(
            "Probe",
            "The starter probe has never seen your models, so its accuracies are guesses. Train your own.",
            "none",
            {"{{route}} {{kind}} {{version}}": f"max by (route, kind, version) ({series('probe_info')})"},
        ).text_mode(BigValueTextMode.NAME),
        figure(
            "Unfamiliar prompts",
            "Unlike the probe's training prompts, so the reference answers and nothing is saved.",
            SHARE,
            {"": f"{total('unfamiliar_prompts_total')} / {total('requests_total')}"},
        ),
        figure(
            "Spend that is estimated",
            "Calls that broke, were abandoned or reported no usage.",
            SHARE,
            {"": total("cost_usd_total", 'basis="estimated"') + f" / {spent}"},
        ),
        figure(
            "Calls with no price",
            "They are in none of the dollar figures.",
            "short",
            {"": total("unpriced_attempts_total")},
            {None: "green", 1: "orange"},
        ).decimals(0),
    ]
    return board("Savings", "Money saved and accuracy kept.", "now-24h", "1m", panels)
