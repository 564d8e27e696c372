"""Write the Grafana dashboards and the table in docs/metrics.md. Run: python -m deploy.generate"""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.accuracy import accuracy
from deploy.grafana.operations import operations
from deploy.grafana.savings import savings
from proberoute.server.metrics import REASONS, RESULTS, TOKEN_KINDS, Metrics
from proberoute.server.spot_check_metrics import RESULTS as SPOT_CHECK_RESULTS

ROOT = Path(__file__).parents[1]
_START, _END = "<!-- generated from server/metrics.py -->", "<!-- end of generated -->"


def generated_files() -> dict[Path, str]:
    files = {
        ROOT / f"deploy/grafana/dashboards/{build.__name__}.json": json.dumps(
            build().build(), cls=JSONEncoder, indent=1, sort_keys=True
        )
        + "\n"
        for build in (savings, accuracy, operations)
    }
    page = ROOT / "docs/metrics.md"
    before, _, rest = page.read_text().partition(_START)
    return files | {page: f"{before}{_START}\n\n{_metric_tables()}\n\n{_END}{rest.partition(_END)[2]}"}


def _metric_tables() -> str:
    lines = ["| `proberoute_` | type | labels | meaning |", "|---|---|---|---|"]
    for metric, labels in Metrics(lambda: None).declared:
        [family] = metric.describe()
        name = family.name.removeprefix("proberoute_") + "_total" * (family.type == "counter")
        lines.append(f"| `{name}` | {family.type} | {', '.join(labels)} | {family.documentation} |")
    lines += ["", "| label | values |", "|---|---|"]
    for label, values in (
        ("reason", REASONS),
        ("result, of attempts", RESULTS),
        ("result, of spot checks", SPOT_CHECK_RESULTS),
        ("kind, of tokens", TOKEN_KINDS),
    ):
        lines.append(f"| {label} | {', '.join(f'`{value}`' for value in values)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
