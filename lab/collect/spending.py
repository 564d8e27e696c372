"""The money of one run of `collect` or an audit: what calls should cost, what they did, and when to stop."""

import asyncio
import math
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.prompt import Confirm

from proberoute.backends.usage import Usage
from proberoute.lab.collect.journal import Journal, KeptAnswer, PlannedCall
from proberoute.probes.conversation import estimate_tokens
from proberoute.probes.errors import ConfigError, ProberouteError

ASSUMED_ANSWER_TOKENS, ASSUMED_VERDICT_TOKENS = 500, 100
ASK_ABOVE_USD = 1
LOG_EVERY_S = 30
LIMIT_REACHED, INTERRUPTED = "--max-cost was reached", "interrupted"


class NoAnswer(Exception):
    """A call brought no answer, for the reason given. That leaves a missing label."""


class Spending:
    def __init__(self, journal: Journal, max_cost_usd: float | None, console: Console) -> None:
        if not math.isfinite(max_cost_usd or 0):
            raise ConfigError("--max-cost needs a finite number")
        self.journal, self.console, self._max_cost_usd = journal, console, max_cost_usd
        self.spent_usd = journal.spent_usd()  # earlier runs count, or a restart would renew the limit
        self.stopped: str | None = None  # why no more calls start
        self._output_totals = journal.output_totals()
        self._reserved_usd: list[float] = []
        self._settled = asyncio.Event()

    def expected_usage(self, call: PlannedCall) -> Usage:
        """Answers are assumed to be as long as this backend's have been."""
        assumed = ASSUMED_VERDICT_TOKENS if call.judging else ASSUMED_ANSWER_TOKENS
        count, tokens = self._output_totals.get((call.backend.name, call.judging), (1, assumed))
        limit = call.body.get("max_completion_tokens") or call.body.get("max_tokens")
        output_tokens = round(tokens / count)
        if isinstance(limit, int):
            output_tokens = min(output_tokens, limit)
        return Usage(estimate_tokens(call.body["messages"]), output_tokens, estimated=True)

    def confirm(self, bill_usd: float) -> None:
        """At a terminal, a large bill with no limit waits for a yes."""
        can_ask = self.console.is_terminal and sys.stdin.isatty()
        must_ask = can_ask and self._max_cost_usd is None and bill_usd > ASK_ABOVE_USD
        if must_ask and not Confirm.ask("Go on?", console=self.console):
            raise ProberouteError("nothing was sent; --max-cost sets a limit")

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

    def pay_for(self, call: PlannedCall, answer: KeptAnswer) -> None:
        self.journal.put(call, answer)
        self.spent_usd += answer.cost_usd
        count, tokens = self._output_totals.get((call.backend.name, call.judging), (0, 0))
        self._output_totals[call.backend.name, call.judging] = count + 1, tokens + answer.output_tokens

    def pay_for_lost_call(self, cost_usd: float) -> None:
        self.journal.put_lost_call(cost_usd)
        self.spent_usd += cost_usd

    async def work_through(
        self, order: Sequence[int], work: Callable[[int], Awaitable[None]], at_once: int
    ) -> None:
        """If one fails, on a full disk say, the rest are cancelled, so that they stop spending."""
        waiting = iter(order)

        async def worker() -> None:
            for index in waiting:
                await work(index)
                advance()

        try:
            with self._stopping_gently(), self._progress(len(order)) as advance:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(at_once):
                        workers.create_task(worker())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @contextmanager
    def _progress(self, total: int) -> Iterator[Callable[[], None]]:
        """A bar at a terminal, and now and then a line in a log."""
        console, logged_at = self.console, time.monotonic()
        columns = *Progress.get_default_columns(), MofNCompleteColumn()

        def advance() -> None:
            nonlocal logged_at
            bars.update(bar, advance=1, description=(spent := f"{exact_dollars(self.spent_usd)} spent"))
            if not console.is_terminal and time.monotonic() - logged_at > LOG_EVERY_S:
                logged_at = time.monotonic()
                console.print(f"{bars.tasks[0].completed:,} of {total:,} done, {spent}")

        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
            bar = bars.add_task("", total=total)
            yield advance

    @contextmanager
    def _stopping_gently(self) -> Iterator[None]:
        """The calls in flight will be billed anyway, so the first Ctrl-C waits for their answers."""

        def stop(*_: object) -> None:
            self.stopped = INTERRUPTED
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.write(2, b"\nWaiting for the calls in flight. Ctrl-C again abandons them.\n")

        before = signal.signal(signal.SIGINT, stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def exact_dollars(cost_usd: float) -> str:
    decimals = 2 if cost_usd >= 1 or cost_usd == 0 else 4 if cost_usd >= 0.001 else 6
    return f"${cost_usd:,.{decimals}f}"
