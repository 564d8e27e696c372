"""Write the manual's lists of commands, metrics and alerts. Run: python -m scripts.build_reference"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from typer.main import get_command

from proberoute.cli.app import app
from proberoute.server.metrics import RESULTS, TOKEN_KINDS, Metrics

ROOT = Path(__file__).parents[1]
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def generated_pages() -> dict[Path, str]:
    """Each page, with a fresh list between each pair of its markers."""
    lists = {"commands": _commands_table(), "metrics": _metrics_table(), "alerts": _alerts_table()}
    return {
        page: _GENERATED.sub(lambda found: f"{found[1]}\n{lists[found[2]]}\n\n{found[3]}", page.read_text())
        for page in (ROOT / "docs/commands.md", ROOT / "docs/metrics.md")
    }


def _commands_table() -> str:
    rows = []
    for name, command in _commands(get_command(app)):
        arguments = [each.name.upper() for each in command.params if each.param_type_name == "argument"]
        options = [each.opts[0] for each in command.params if each.param_type_name == "option"]
        rows.append((_code([" ".join([name, *arguments])]), command.get_short_help_str(200), _code(options)))
    return _table(("command", "does", "options"), rows)


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _metrics_table() -> str:
    names_by_labels = defaultdict(list)
    for metric, labels in Metrics(lambda: None).declared:
        [family] = metric.describe()
        name = family.name.removeprefix("proberoute_") + "_total" * (family.type == "counter")
        names_by_labels[tuple(labels)].append(name)
    rows = [(", ".join(labels) or "none", _code(names)) for labels, names in sorted(names_by_labels.items())]
    values = [("an attempt's `result`", _code(RESULTS)), ("a token's `kind`", _code(TOKEN_KINDS))]
    return f"{_table(('labels', 'metrics'), rows)}\n\n{_table(('label', 'values'), values)}"


def _alerts_table() -> str:
    names_by_severity = defaultdict(list)
    for rule in yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"][0]["rules"]:
        names_by_severity[rule["labels"]["severity"]].append(rule["alert"].removeprefix("Proberoute"))
    return _table(("severity", "alerts"), [(each, _code(names)) for each, names in names_by_severity.items()])


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    top, *body = (f"| {' | '.join(cells)} |" for cells in (heading, *rows))
    return "\n".join([top, "|---" * len(heading) + "|", *body])


if __name__ == "__main__":
    for path, text in generated_pages().items():
        path.write_text(text)
