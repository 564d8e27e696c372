"""The HTML report: one file, with no script and nothing to fetch."""

import re
from contextlib import suppress
from importlib.resources import files
from inspect import getmembers, isfunction
from pathlib import Path

import matplotlib
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from proberoute.lab import wording
from proberoute.lab.audit import Audit
from proberoute.lab.evaluation.evaluation import Evaluation
from proberoute.lab.report import plots
from proberoute.probes.errors import ConfigError
from proberoute.probes.hashing import exact_hashes

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_IN_BACKTICKS = re.compile(r"`([^`]+)`")
_TEMPLATES.filters["with_code"] = lambda raw: Markup(_IN_BACKTICKS.sub(r"<code>\1</code>", str(escape(raw))))
_TEMPLATES.globals["look"] = Markup((files("proberoute.savings") / "look.css").read_text(encoding="utf-8"))
_TEMPLATES.globals |= {"plots": plots, **dict(getmembers(wording, isfunction))}
# Text from a table is escaped, so it can pass for neither of these.
_END = "<!-- audits go above this line -->"
_AUDIT = re.compile(r'<section class="audit" id="([\w-]+)">.*?</section>\n', re.DOTALL)


def check_report_path(path: Path) -> None:
    """Fail before the work that fills the report, and never write it over a table."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ConfigError(f"--report {path}: name a file that ends in .html")


@matplotlib.rc_context(plots.LOOK)
def write_report(evaluation: Evaluation, title: str, path: Path, mode: int = 0o666) -> None:
    """Any audits in the report that this replaces stay in it."""
    page = _TEMPLATES.get_template("evaluation.html").render(vars(evaluation), title=title)
    _write(page, _audits_in(_read(path)), path, mode)


def check_can_add(path: Path) -> None:
    check_report_path(path)
    if path.exists() and _END not in _read(path):
        raise ConfigError(f"--report {path} is not a proberoute report; name one that is, or a new file")


@matplotlib.rc_context(plots.LOOK)
def add_audit(audit: Audit, title: str, path: Path) -> None:
    """To the report at `path` or to a new one, in place of an earlier run of the same audit."""
    check_can_add(path)
    page = _read(path) or _TEMPLATES.get_template("page.html").render(title=title)
    anchor = f"{audit.audit}-{exact_hashes([repr((title, audit.subject))]).tobytes().hex()[:8]}"
    template = _TEMPLATES.get_template(f"audits/{audit.audit}.html")
    section = template.render(vars(audit), title=title, anchor=anchor)
    _write(_AUDIT.sub("", page), _audits_in(page) | {anchor: section.strip() + "\n"}, path)


def _audits_in(page: str) -> dict[str, str]:
    return {section[1]: section[0] for section in _AUDIT.finditer(page)}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


def _write(page: str, audits: dict[str, str], path: Path, mode: int = 0o666) -> None:
    page = page.replace(_END, "".join(audits.values()) + _END)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write the report to {path}: {error}") from error
