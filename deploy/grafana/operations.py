"""The dashboard for whoever is on call."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.builders.timeseries import Panel

from deploy.grafana.panels import SHARE, board, figure, graph, quantile, rate, series

_ONE_IS_GOOD: dict[float | None, str] = {None: "red", 1: "green"}


def operations() -> Dashboard:
    requests = rate("requests_total")
    failed = rate("requests_total", 'status=~"5..|429"')
    unscored = rate("requests_total", 'reason=~"overload|encoder_error"')
    hits, encoded = rate("encoder_cache_hits_total"), rate("encoder_batch_size_sum")
    warning: dict[float | None, str] = {None: "green", 0.01: "orange", 0.05: "red"}

    def rates(title: str, meaning: str, name: str, by: str, *matchers: str, unit: str = "reqps") -> Panel:
        legend = " ".join(f"{{{{{label}}}}}" for label in by.split(", "))
        return graph(title, meaning, unit, {legend: f"{rate(name, *matchers, by=by)} > 0"}, stacked=True)

    def times(title: str, meaning: str, name: str, by: str = "") -> Panel:
        whose = f" {{{{{by}}}}}" if by else ""
        queries = {f"p{round(share * 100)}{whose}": quantile(share, name, by) for share in (0.5, 0.99)}
        return graph(title, meaning, "s", queries)

    panels = [
        Row("Now"),
        figure("Requests", "Sent on to a backend.", "reqps", {"": requests}),
        figure(
            "Failing", "Ended in a 5xx or a backend's 429.", SHARE, {"": f"{failed} / {requests}"}, warning
        ),
        figure(
            "Backends up",
            "0 while a worker skips the backend because it keeps failing.",
            "none",
            {"{{backend}}": f"min by (backend) ({series('backend_up')})"},
            _ONE_IS_GOOD,
        ),
        figure(
            "Last reload accepted",
            "0: a SIGHUP was refused and the old config still serves. The log says why.",
            "none",
            {"": f"min({series('last_reload_successful')})"},
            _ONE_IS_GOOD,
        ),
        Row("Traffic"),
        rates("By backend", "Who answered.", "requests_total", "backend"),
        rates("By reason", "Why that backend.", "requests_total", "reason"),
        rates("By status", "499: the client left.", "requests_total", "status"),
        Row("Faults"),
        rates(
            "Failed calls",
            "Those that a fallback hid from the client too.",
            "attempts_total",
            "backend, result",
            'result!~"ok|escalated|capped"',
        ),
        rates("Fallbacks", "By the backend that was left.", "fallbacks_total", "backend"),
        rates("Refusals", "By the gateway itself.", "refusals_total", "code"),
        Row("Time"),
        times("To decide", "Reading the request, and the encoder with its queue.", "decision_seconds"),
        times("To first token", "Streams only.", "first_token_seconds", "backend"),
        times("In all", "To the last byte.", "request_seconds", "backend"),
        Row("Routes and plans"),
        rates("By route", "Which route took the request.", "requests_total", "route"),
        rates(
            "Answers thrown away",
            "Escalated: it failed its check. Capped: it thought for too long. Botched: it could not be used.",
            "attempts_total",
            "route, backend, result",
            'result=~"escalated|capped|botched"',
        ),
        times(
            "Wait that plans add",
            "By drafts, checks and caps, where there were any.",
            "added_wait_seconds",
            "route",
        ),
        Row("Encoder and probe"),
        graph(
            "Encoder queue",
            "A queue that stays means too few cores.",
            "short",
            {"{{instance}}": f"sum by (instance) ({series('encoder_queue')})"},
        ),
        graph("Batch size", "Mean.", "short", {"Texts": f"{encoded} / {rate('encoder_batch_size_count')}"}),
        graph("Cache hits", "Of the texts scored.", SHARE, {"Hits": f"{hits} / ({hits} + {encoded})"}),
        graph(
            "Sent to the reference in doubt",
            "These requests save nothing.",
            SHARE,
            {
                "Encoder busy or failing": f"{unscored} / {requests}",
                "Unfamiliar": f"{rate('unfamiliar_prompts_total')} / {requests}",
            },
        ),
        graph(
            "Spread of predictions",
            "The chance of success. A shift means that the prompts have changed.",
            SHARE,
            {
                f"p{round(share * 100)} {{{{backend}}}}": quantile(share, "p_success", "backend")
                for share in (0.1, 0.5, 0.9)
            },
        ),
        graph(
            "Replicas by probe",
            "Two versions at once mean an unfinished roll-out.",
            "short",
            {"{{route}} {{kind}} {{version}}": f"count by (route, kind, version) ({series('probe_info')})"},
        ),
        Row("Store"),
        graph(
            "Store up",
            "0 while a worker cannot write. Requests go on, and rows wait in memory.",
            "none",
            {"{{instance}}": f"min by (instance) ({series('store_up')})"},
        ),
        graph(
            "Rows waiting",
            "A backlog that grows ends in dropped rows.",
            "short",
            {"{{instance}}": f"sum by (instance) ({series('store_backlog_rows')})"},
        ),
        rates(
            "Rows dropped",
            "They are in no report or export.",
            "store_dropped_rows_total",
            "table",
            unit="rowsps",
        ),
        Row("Load"),
        rates("Tokens a second", "As billed.", "tokens_total", "kind", unit="short").span(6),
        graph(
            "In flight", "Open requests.", "short", {"Requests": f"sum({series('requests_in_flight')})"}
        ).span(6),
        graph(
            "CPU",
            "Add workers or replicas before the two lines meet.",
            "short",
            {"Cores used": rate("cpu_seconds_total"), "Workers": f"sum({series('workers')})"},
        ).span(6),
        graph(
            "Memory",
            "Resident, summed over a replica's workers.",
            "bytes",
            {"{{instance}}": f"sum by (instance) ({series('resident_memory_bytes')})"},
        ).span(6),
    ]
    return board("Operations", "Traffic, faults, time and load.", "now-1h", "30s", panels)
