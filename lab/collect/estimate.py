"""The bill for the calls that a job has still to make."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from proberoute.backends.samples.picking import majority
from proberoute.lab.collect.budget import RunBudget
from proberoute.lab.collect.items import Item
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.journal import Call, Journal, KeptAnswer
from proberoute.probes.conversation import scoring_text
from proberoute.probes.final_answer import after_thinking


@dataclass
class Line:
    """Expected amounts: a verdict that may not be needed counts by its chance."""

    kept: int = 0
    calls: float = 0
    input_tokens: float = 0
    output_tokens: float = 0
    cost_usd: float = 0


def estimate_bill(job: Job, journal: Journal, budget: RunBudget) -> dict[str, Line]:
    """A line for each backend, and one for the judge."""
    prices = {backend.name: backend.resolved_price() for backend in job.backends_called()}
    lines: dict[str, Line] = {}
    seen: set[bytes] = set()
    for whole, chance in _Forecast(job, journal, budget).calls():
        for call in job.parts(whole):
            if call.key in seen:
                continue
            seen.add(call.key)
            line = lines.setdefault(whole.backend.name + " as judge" * call.judging, Line())
            if journal.get(call):
                line.kept += 1
                continue
            usage = budget.expected_usage(call)
            line.calls += chance
            line.input_tokens += chance * usage.input_tokens
            line.output_tokens += chance * usage.output_tokens
            line.cost_usd += chance * usage.cost_usd(prices[call.backend.name])
    return lines


@dataclass
class _Forecast:
    job: Job
    journal: Journal
    budget: RunBudget

    def calls(self) -> Iterator[tuple[Call, float]]:
        """Each call, with the chance that it is made."""
        doubted: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)  # by backend and grader
        for item, place, call in self._answer_calls():
            yield call, 1
            if item.reference is None and not self.job.custom_grader:
                yield from ((each, 1) for each in self._comparisons(item, place, call))
            elif self._may_be_checked(item) and (answer := self._kept(call)):
                text = after_thinking(answer.text)
                in_doubt = not (
                    item.grade_by_rule(text, answer.cut_off) or item.expression_in(text, answer.cut_off)
                )
                doubted[call.backend.name, item.grader].append(in_doubt)
                if in_doubt:
                    yield self.job.check_call(item, text), 1
        # New answers are in doubt as often as the kept ones were. With none kept, all may be.
        shares = {key: fmean(flags) for key, flags in doubted.items()}
        for item, _, call in self._answer_calls():
            share = shares.get((call.backend.name, item.grader), 1)
            if share and self._may_be_checked(item) and not self._kept(call):
                yield self.job.check_call(item, self._text(call)), share

    def _answer_calls(self) -> Iterator[tuple[Item, int, Call]]:
        for item in self.job.items:
            for backend in self.job.backends:
                yield from ((item, *each) for each in enumerate(self.job.answer_calls(item, backend)))

    def _may_be_checked(self, item: Item) -> bool:
        return item.reference is not None and item.grader != "exact" and not self.job.custom_grader

    def _comparisons(self, item: Item, place: int, call: Call) -> Iterator[Call]:
        for rival in self.job.rivals(item, call.backend, place):
            yield rival
            yield self.job.comparison_call(item, (call, self._text(call)), (rival, self._text(rival)))[0]

    def _kept(self, call: Call) -> KeptAnswer | None:
        """Of several samples, the vote's pick stands in for the answer head's."""
        parts = self.job.parts(call)
        answers = [answer for part in parts if (answer := self.journal.get(part))]
        if len(answers) < len(parts):
            return None
        return answers[majority(scoring_text(call.body["messages"]), answers) if len(parts) > 1 else 0]

    def _text(self, call: Call) -> str:
        """The answer, or a stand-in of the expected length."""
        if answer := self._kept(call):
            return after_thinking(answer.text)
        return call.key.hex().ljust(
            4 * self.budget.expected_usage(self.job.parts(call)[0]).output_tokens, "."
        )
