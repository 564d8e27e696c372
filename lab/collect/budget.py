"""What calls are expected to cost, what they did cost, and when to stop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from proberoute.backends.usage import Usage
from proberoute.lab.collect.journal import Call, Journal, KeptAnswer
from proberoute.probes.conversation import estimate_tokens

ASSUMED_ANSWER_TOKENS = 500
ASSUMED_VERDICT_TOKENS = 100
LIMIT_REACHED = "--max-cost was reached"


class NoAnswer(Exception):
    """A call brought no answer, for the reason given. That leaves a missing label."""


class RunBudget:
    def __init__(self, journal: Journal, max_cost_usd: float | None) -> None:
        self.spent_usd = journal.spent_usd()  # earlier runs count, or a restart would renew the limit
        self.stopped: str | None = None  # why no more calls start
        self._journal = journal
        self._max_cost_usd = max_cost_usd
        self._output_totals = journal.output_totals()
        self._reserved_usd: list[float] = []
        self._settled = asyncio.Event()

    def expected_usage(self, call: Call) -> Usage:
        """Answers are assumed to be as long as this backend's have been."""
        assumed = ASSUMED_VERDICT_TOKENS if call.judging else ASSUMED_ANSWER_TOKENS
        count, tokens = self._output_totals.get((call.backend.name, call.judging), (1, assumed))
        limit = call.body.get("max_completion_tokens") or call.body.get("max_tokens")
        output_tokens = round(tokens / count)
        if isinstance(limit, int):
            output_tokens = min(output_tokens, limit)
        return Usage(estimate_tokens(call.body["messages"]), output_tokens, estimated=True)

    def check(self) -> None:
        if self._max_cost_usd is not None and self.spent_usd >= self._max_cost_usd:
            self.stopped = self.stopped or LIMIT_REACHED
        if self.stopped:
            raise NoAnswer(self.stopped)

    @asynccontextmanager
    async def reserve(self, cost_usd: float) -> AsyncIterator[None]:
        """Near the limit, wait to see what the calls in flight cost before starting another."""
        self.check()
        while self._max_cost_usd and self.spent_usd + sum(self._reserved_usd) >= self._max_cost_usd:
            self._settled.clear()
            await self._settled.wait()
            self.check()
        self._reserved_usd.append(cost_usd)
        try:
            yield
        finally:
            self._reserved_usd.remove(cost_usd)
            self._settled.set()

    def pay_for(self, call: Call, answer: KeptAnswer) -> None:
        self._journal.put(call, answer)
        self.spent_usd += answer.cost_usd
        count, tokens = self._output_totals.get((call.backend.name, call.judging), (0, 0))
        self._output_totals[call.backend.name, call.judging] = count + 1, tokens + answer.output_tokens

    def pay_for_lost_call(self, cost_usd: float) -> None:
        self._journal.put_lost_call(cost_usd)
        self.spent_usd += cost_usd
