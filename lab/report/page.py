"""The HTML report: one file, with no script and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from proberoute.lab.evaluation import wording
from proberoute.lab.evaluation.evaluation import Evaluation
from proberoute.lab.report import plots
from proberoute.probes.errors import ConfigError

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"plots": plots, **{name: getattr(wording, name) for name in wording.__all__}}


def check_report_path(path: Path) -> None:
    """Fail before the work that fills the report, and never write it over a table."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ConfigError(f"--report {path}: name a file that ends in .html")


def write_report(evaluation: Evaluation, title: str, path: Path) -> None:
    page = _TEMPLATES.get_template("evaluation.html").render(vars(evaluation), title=title)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write the report to {path}: {error}") from error
