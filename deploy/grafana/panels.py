"""Queries and panels that the dashboards are made of, in Grafana's foundation SDK."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, piechart, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.piechart import PieChartLabels, PieChartLegendValues, PieChartType

from proberoute.server.metrics import Metrics

Queries = dict[str, str]  # by legend
Panel = TypeVar("Panel", stat.Panel, timeseries.Panel, piechart.Panel)

USD, SHARE = "currencyUSD", "percentunit"
_SOURCE = models.DataSourceRef("prometheus", "${datasource}")
_BY_ROUTE = {
    family.name
    for metric, labels in Metrics(lambda: None).declared
    for family in metric.describe()
    if "route" in labels
}


def series(name: str, *matchers: str) -> str:
    chosen = ['namespace=~"$namespace"', 'job=~"$job"']
    if re.sub("_(total|bucket|sum|count)$", "", f"proberoute_{name}") in _BY_ROUTE:
        chosen.append('route=~"$route"')
    return f"proberoute_{name}{{" + ", ".join([*chosen, *matchers]) + "}"


def total(name: str, *matchers: str, by: str = "", over: str = "$__range") -> str:
    return f"sum by ({by}) (increase({series(name, *matchers)}[{over}]))"


def rate(name: str, *matchers: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({series(name, *matchers)}[$__rate_interval]))"


def quantile(share: float, name: str, by: str = "") -> str:
    return f"histogram_quantile({share}, {rate(f'{name}_bucket', by=f'le, {by}'.rstrip(', '))})"


def board(
    title: str, description: str, since: str, refresh: str, panels: Sequence[Any]
) -> dashboard.Dashboard:
    built = (
        dashboard.Dashboard(f"proberoute: {title}")
        .uid(f"proberoute-{title.lower()}")
        .description(description)
        .tags(["proberoute"])
        .timezone("browser")
        .time(since, "now")
        .refresh(refresh)
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("proberoute")
            .type(models.DashboardLinkType.DASHBOARDS)
            .tags(["proberoute"])
        )
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for label in ("namespace", "job", "route"):
        built.with_variable(
            dashboard.QueryVariable(label)
            .datasource(_SOURCE)
            .query(f"label_values(proberoute_probe_info, {label})")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .multi(True)
            .include_all(True)
            .all_value(".*")  # which also matches where there is no such label
            .current(models.VariableOption(text="All", value="$__all"))
        )
    for number, panel in enumerate(panels, 1):
        (built.with_row if isinstance(panel, dashboard.Row) else built.with_panel)(panel.id(number))
    return built


def figure(
    title: str, meaning: str, unit: str, queries: Queries, steps: dict[float | None, str] | None = None
) -> stat.Panel:
    """`steps` gives the colour from each value upward."""
    colours = [
        models.Threshold(value=value, color=color) for value, color in (steps or {None: "text"}).items()
    ]
    is_named = any(queries)
    return (
        _asking(stat.Panel(), title, meaning, unit, queries, is_instant=True)
        .span(6)
        .height(4)
        .graph_mode(options.BigValueGraphMode.NONE)
        .text_mode(options.BigValueTextMode.VALUE_AND_NAME if is_named else options.BigValueTextMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(colours))
    )


def graph(title: str, meaning: str, unit: str, queries: Queries, stacked: bool = False) -> timeseries.Panel:
    panel = (
        _asking(timeseries.Panel(), title, meaning, unit, queries, is_instant=False)
        .span(8)
        .height(8)
        .axis_soft_min(0)
        .legend(_legend())
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI))
    )
    if stacked:
        panel.fill_opacity(40).stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    return panel


def pie(title: str, meaning: str, unit: str, queries: Queries) -> piechart.Panel:
    return (
        _asking(piechart.Panel(), title, meaning, unit, queries, is_instant=True)
        .span(8)
        .height(8)
        .legend(piechart.PieChartLegendOptions().show_legend(True).values([PieChartLegendValues.VALUE]))
        .pie_type(PieChartType.DONUT)
        .display_labels([PieChartLabels.NAME, PieChartLabels.PERCENT])
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def _legend() -> common.VizLegendOptions:
    return common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)


def _asking(panel: Panel, title: str, meaning: str, unit: str, queries: Queries, is_instant: bool) -> Panel:
    panel.title(title).description(meaning).unit(unit).datasource(_SOURCE)
    for letter, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        target = prometheus.Dataquery().expr(query.replace("sum by () ", "sum")).legend_format(legend)
        panel.with_target((target.instant() if is_instant else target.range()).ref_id(letter))
    return panel
