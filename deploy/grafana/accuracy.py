"""The dashboard for whoever answers for quality. Its figures are measured, not predicted."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from deploy.grafana.panels import SHARE, USD, Queries, board, figure, graph, quantile, rate, series, total

_ZERO_IS_GOOD: dict[float | None, str] = {None: "green", 1: "red"}
_CHOSEN = "People choose what to score, and each backend gets different prompts."


def accuracy() -> Dashboard:
    def highest(name: str, *matchers: str) -> str:
        return f"max by (route) ({series(name, *matchers)})"  # every replica reads the same findings

    def mean(name: str, *matchers: str, by: str = "backend", over: str = "$__range") -> str:
        """Over the answers that were scored."""
        sums, counts = (total(each, *matchers, by=by, over=over) for each in (name, "feedback_total"))
        return f"{sums} / ({counts} > 0)"

    def against_prediction(over: str) -> Queries:
        return {
            f"{{{{backend}}}} {word}": mean(name, predicted, over=over)
            for word, name in (
                ("observed", "feedback_score_total"),
                ("predicted", "feedback_p_success_total"),
            )
        }

    predicted = 'bin!="none"'
    loss = {
        "{{route}} " + bound: "100 * " + highest("measured_loss_ratio", f'bound="{bound}"')
        for bound in ("estimate", "low", "high")
    } | {"{{route}} limit": f"100 * {highest('max_quality_loss_ratio')}"}
    of_loss = "By spot checks, since the probe or the config changed. The 95% interval holds under watching."
    by_bin = (
        mean(name, predicted, by="backend, bin")
        for name in ("feedback_score_total", "feedback_p_success_total")
    )
    answered = total("requests_total", 'status="200"', by="backend")
    rejected = total("checks_total", 'result="rejected"', by="backend")

    panels = [
        Row("The promise"),
        figure(
            "Promise broken",
            "1: spot checks show a loss over the limit.",
            "none",
            {"{{route}}": highest("promise_broken")},
            _ZERO_IS_GOOD,
        ),
        figure(
            "Retreating",
            "1: the reference answers until they clear it.",
            "none",
            {"{{route}}": highest("retreating")},
            _ZERO_IS_GOOD,
        ),
        figure("Points lost, measured", of_loss, "none", loss).decimals(1).span(12),
        graph("Points lost, measured over time", of_loss, "none", loss),
        graph(
            "Unfamiliar prompts, lately",
            "Of about the last 500 routed requests. A rise means that the traffic has changed.",
            SHARE,
            {"{{route}}": highest("recent_unfamiliar_ratio")},
        ),
        graph(
            "The judge",
            "Reliability: the share of a true difference that the judge sees. The loss allows for it.",
            SHARE,
            {
                "{{route}} reliability, by its two orders": highest("judge_reliability_ratio"),
                "{{route}} reliability, by feedback": highest("judge_feedback_reliability_ratio"),
                "{{route}} lean to the first answer": highest("judge_position_bias_ratio"),
            },
        ),
        Row("Spot checks"),
        graph(
            "Spot checks by result",
            "Only judged and agreed ones count as evidence.",
            "reqps",
            {"{{result}}": f"{rate('spot_checks_total', by='result')} > 0"},
            stacked=True,
        ),
        graph(
            "Chance of a spot check",
            "For a cheaply routed request. It falls so that the cap lasts the day.",
            SHARE,
            {"{{route}}": highest("spot_check_probability")},
        ),
        graph(
            "Spot checks' spend today",
            "It is already off every saving shown.",
            USD,
            {
                "{{route}} spent": highest("spot_check_spent_usd"),
                "{{route}} cap": highest("spot_check_cap_usd"),
            },
        ),
        Row("Learning"),
        graph("Labels", "That the next fit can rest on.", "short", {"{{route}}": highest("learning_labels")}),
        graph(
            "Proven saving",
            "The share of the reference's bill that the serving version is proven to save.",
            SHARE,
            {"{{route}}": highest("learning_proven_saving_ratio")},
        ),
        graph(
            "Learned version",
            "0: none is proven yet, so the reference answers.",
            "none",
            {"{{route}}": highest("learning_version")},
        ),
        Row("Feedback"),
        figure(
            "Observed accuracy",
            f"The mean score. {_CHOSEN}",
            SHARE,
            {"{{backend}}": mean("feedback_score_total")},
        ).span(12),
        figure(
            "Answers with feedback",
            "The fewer, the less the mean score says.",
            SHARE,
            {"{{backend}}": f"{total('feedback_total', by='backend')} / ({answered} > 0)"},
        ).span(12),
        graph(
            "Observed and predicted",
            f"On the same answers, over 6 hours. {_CHOSEN}",
            SHARE,
            against_prediction("6h"),
        ).span(12),
        figure(
            "Calibration",
            "Observed less predicted accuracy, by tenth of p_success. Under zero, the probe is too hopeful.",
            SHARE,
            {"{{backend}}, up to {{bin}}": " - ".join(by_bin)},
            {None: "red", -0.1: "orange", -0.05: "green"},
        )
        .span(12)
        .height(8),
        Row("Answer checks"),
        graph(
            "Drafts by result",
            "A rejected draft is asked again of a stronger backend.",
            "reqps",
            {"{{backend}} {{result}}": f"{rate('checks_total', by='backend, result')} > 0"},
            stacked=True,
        ).span(6),
        figure(
            "Drafts rejected",
            "Of all that were to be checked.",
            SHARE,
            {"{{backend}}": f"{rejected} / ({total('checks_total', by='backend')} > 0)"},
        )
        .span(6)
        .height(8),
        figure(
            "Spent on rejected drafts",
            "It is already off every saving shown.",
            USD,
            {"": total("draft_cost_usd_total")},
        )
        .span(6)
        .height(8),
        graph(
            "To check a draft",
            "The client waits for it.",
            "s",
            {f"p{round(share * 100)}": quantile(share, "check_seconds") for share in (0.5, 0.99)},
        ).span(6),
    ]
    return board("Accuracy", "Spot checks, feedback and answer checks.", "now-7d", "1m", panels)
