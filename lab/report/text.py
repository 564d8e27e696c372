"""An evaluation or an audit, for a terminal or a pipe."""

import re
from collections.abc import Sequence

import orjson
from pydantic import BaseModel

from proberoute.lab.audit import Audit
from proberoute.lab.evaluation.evaluation import Evaluation
from proberoute.lab.wording import dollars, ranged

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # a model's name must not drive the terminal


def as_verdict(evaluation: Evaluation) -> str:
    scope = f"Measured on {evaluation.prompts.routed:,} prompts. Ranges are 95% intervals."
    summary, verdict, both = evaluation.summary, evaluation.verdict, evaluation.comparison
    details, notes = verdict.details, [scope, *evaluation.notes]
    if both:
        details = both.verdict.details + details
        notes += [f"Compared on {both.prompts:,} prompts.", *both.notes]
    money = (
        f"{summary.subject} would save {ranged(summary.saving_usd, dollars)} a month, of the reference's "
        f"{dollars(summary.reference_usd)} for {summary.monthly_requests:,} requests."
    )
    return _block(summary.headline, [money, f"Next: {' '.join(summary.next_steps)}", *details], notes)


def audit_as_text(audit: Audit) -> str:
    return _block(audit.verdict.headline, audit.verdict.details, audit.notes)


def as_json(found: Evaluation | Audit) -> bytes:
    return orjson.dumps(found, default=BaseModel.model_dump, option=orjson.OPT_INDENT_2)


def _block(headline: str, details: Sequence[str], notes: Sequence[str]) -> str:
    lines = [headline, "", *(f"- {detail}" for detail in details), "", *notes]
    return "\n".join(_CONTROLS.sub(" ", line) for line in lines)
