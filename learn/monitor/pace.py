"""How many requests to label, and how often to judge answers that agree. It is all arithmetic."""

import math

from proberoute.learn.monitor.findings import Findings

MOST_RATE = 0.4  # of cheap answers, when something looks wrong
_WATCH_COST = 0.025  # of the reference's bill. Bursts add about half as much again
_MOST_WATCH_RATE = 0.1
_FIRST_CHECK_COST = 1.5  # in answers of the reference, until some have been paid for
_OVERDRAFT = 40  # also in those
_LEAST_AUDIT_CHANCE, _MOST_AUDIT_CHANCE = 0.15, 0.35  # with a judge at the reference's price


def watch_rate(findings: Findings, most: float) -> float:
    """The chance of checking a cheap answer: low while all is well, and higher with each sign of trouble."""
    if findings.burst_checks:
        return most
    reference_usd = findings.usual_reference_usd
    cost = findings.usual_check_usd / reference_usd if findings.priced_checks >= 10 and reference_usd else 0
    cheap = findings.recent_cheap if findings.policy_requests else 1
    steady = _WATCH_COST / max((cost or _FIRST_CHECK_COST) * cheap, _WATCH_COST / _MOST_WATCH_RATE)
    return min(steady * math.exp(min(findings.suspicion, 10)), most)


def label_rate(findings: Findings, rate: float) -> float:
    """`rate`, unless labels would then raise the whole bill by more than that share of the reference's."""
    if not (findings.requests and findings.reference_usd):
        return rate
    left_usd = (1 + 0.95 * rate) * findings.reference_usd - findings.spent_usd
    answers_left = left_usd * findings.requests / findings.reference_usd
    return rate * min(max(1 + answers_left / _OVERDRAFT, 0.1), 1)


def audit_chance(findings: Findings, judge_cost: float = 1) -> float:
    """The chance of judging answers that agree. It grows with what that has found, as in Neyman's allocation.

    `judge_cost` is the judge's price against the reference's.
    """
    if findings.is_broken:  # a retreat must not end on a loss that agreement hides
        return 1
    upsets = findings.audit_upsets + 0.1 / (findings.audits + 1)
    chance = min(max(2.5 * math.sqrt(upsets), _LEAST_AUDIT_CHANCE), _MOST_AUDIT_CHANCE)
    return min(chance / math.sqrt(min(max(judge_cost, 0.01), 1)), 1)


def paced_probability(rate: float, left_usd: float, hourly_demand_usd: float, hours_left: float) -> float:
    """The highest probability at which today's money lasts until midnight, if demand stays as it is.

    The demand is what it would cost to label every request. Stopping at the cap instead would leave every
    evening unwatched.
    """
    if left_usd < 0:
        return 0
    wanted_usd = hourly_demand_usd * hours_left
    return min(rate, left_usd / wanted_usd) if wanted_usd else rate
