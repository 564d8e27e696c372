"""The bill for the calls that a job has still to make."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from proberoute.backends.picking import majority
from proberoute.lab.collect.job import Item, Job
from proberoute.lab.collect.journal import KeptAnswer, PlannedCall
from proberoute.lab.collect.spending import Spending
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


class Estimate:
    def __init__(self, job: Job, spending: Spending) -> None:
        self.lines: defaultdict[str, Line] = defaultdict(Line)  # for each backend, and for the judge
        self._job, self._spending, self._seen = job, spending, set[bytes]()
        self._prices = {backend.name: backend.resolved_price() for backend in job.backends_called()}
        self._doubted: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)  # by backend and grader
        self._unanswered: list[tuple[Item, PlannedCall]] = []
        for item in job.items:
            for backend in job.backends:
                for place, call in enumerate(job.answer_calls(item, backend)):
                    self._add(call)
                    if not job.custom_grader and item.grader != "exact":
                        self._add_grading(item, place, call)
        # New answers are in doubt as often as the kept ones were. With none kept, all may be.
        shares = {key: fmean(flags) for key, flags in self._doubted.items()}
        for item, call in self._unanswered:
            if share := shares.get((call.backend.name, item.grader), 1):
                self._add(job.check_call(item, self._text(call)), share)
        self.cost_usd = sum(line.cost_usd for line in self.lines.values())

    def _add_grading(self, item: Item, place: int, call: PlannedCall) -> None:
        job = self._job
        if item.reference is None:
            for rival in job.rivals(item, call.backend, place):
                self._add(rival)
                self._add(job.comparison_call(item, (call, self._text(call)), (rival, self._text(rival)))[0])
        elif answer := self._kept(call):
            text = after_thinking(answer.text)
            is_clear = item.grade_by_rule(text, answer.cut_off) or item.expression_in(text, answer.cut_off)
            self._doubted[call.backend.name, item.grader].append(not is_clear)
            if not is_clear:
                self._add(job.check_call(item, text))
        else:
            self._unanswered.append((item, call))

    def _add(self, whole: PlannedCall, chance: float = 1) -> None:
        for call in self._job.parts(whole):
            if call.key in self._seen:
                continue
            self._seen.add(call.key)
            line = self.lines[f"{whole.backend.name} as judge" if call.judging else whole.backend.name]
            if self._spending.journal.get(call):
                line.kept += 1
                continue
            usage = self._spending.expected_usage(call)
            line.calls += chance
            line.input_tokens += chance * usage.input_tokens
            line.output_tokens += chance * usage.output_tokens
            line.cost_usd += chance * usage.cost_usd(self._prices[call.backend.name])

    def _kept(self, call: PlannedCall) -> KeptAnswer | None:
        """Of several samples, the vote's pick stands in for the answer head's."""
        parts = self._job.parts(call)
        answers = [answer for part in parts if (answer := self._spending.journal.get(part))]
        if len(answers) < len(parts):
            return None
        return answers[majority(scoring_text(call.body["messages"]), answers) if len(parts) > 1 else 0]

    def _text(self, call: PlannedCall) -> str:
        """The answer, or a stand-in of the expected length."""
        if answer := self._kept(call):
            return after_thinking(answer.text)
        tokens = self._spending.expected_usage(self._job.parts(call)[0]).output_tokens
        return call.key.hex().ljust(4 * tokens, ".")
