"""Checks of what a probe or a router really measures. Each ends in an `Audit`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    finding: str  # a word from the audit's own short list, for programs
    headline: str
    details: list[str]


@dataclass(frozen=True)
class Audit:
    audit: str  # the command's name, which is its template's too
    subject: str  # in a report, an audit replaces only an earlier one of the same subject
    verdict: Verdict
    notes: list[str]  # on what was measured, and what was left out
