"""One run of `collect`, from the estimate to the RESULTS table."""

import asyncio
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rich.console import Console
from rich.prompt import Confirm

from proberoute.lab.collect.budget import LIMIT_REACHED, RunBudget
from proberoute.lab.collect.collector import Collector
from proberoute.lab.collect.display import dollars, run_with_progress, show_estimate, show_results
from proberoute.lab.collect.estimate import estimate_bill
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.journal import Journal
from proberoute.lab.collect.options import Options
from proberoute.lab.tables.writing import check_writable, mode_like, write_table
from proberoute.probes.errors import ProberouteError
from proberoute.router.config import RouterConfig

ASK_ABOVE_USD = 1
INTERRUPTED = "interrupted"


def run_collect(prompts: Path, config: RouterConfig, out: Path, options: Options) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    job = Job(prompts, config, options)
    check_writable(out, prompts)
    with closing(Journal(out.with_suffix(".answers.sqlite"))) as journal:
        served = {call.key: (call, answer) for call, answer in job.served_answers()}
        for call, answer in served.values():
            if not journal.get(call):
                journal.put(call, answer)
        budget = RunBudget(journal, options.max_cost_usd)
        collector = Collector(job, journal, budget)
        bill = estimate_bill(job, journal, budget)
        show_estimate(console, job, bill)
        if options.max_cost_usd == 0 and sum(line.kept for line in bill.values()) <= len(served):
            console.print("Nothing was sent. To start, run it again with a higher --max-cost.")
            return
        confirm_bill(console, sum(line.cost_usd for line in bill.values()), options.max_cost_usd)
        earlier_usd = budget.spent_usd
        with stop_gently_on_interrupt(budget):
            results = asyncio.run(run_with_progress(console, collector, budget))

    show_results(console, collector, results)
    console.print(
        f"Spent {dollars(budget.spent_usd - earlier_usd)}, and {dollars(budget.spent_usd)} over all runs."
    )
    if results["score"].count():
        write_table(results, out, mode_like(prompts))
        console.print(f"Wrote {out}. Every answer is kept in {journal.path}.")
    elif not budget.stopped:
        raise ProberouteError(f"no answer got a label, for the reasons above, so {out} was not written")
    if collector.missing:
        raise_limit = " with a higher --max-cost" if budget.stopped == LIMIT_REACHED else ""
        console.print(f"Run it again{raise_limit} to fill the gaps. Kept answers are not paid for twice.")
    if budget.stopped == INTERRUPTED:
        raise KeyboardInterrupt
    if results["score"].count():
        console.print(f"Next: proberoute train {shlex.quote(str(out))} --out probe")


def confirm_bill(console: Console, cost_usd: float, max_cost_usd: float | None) -> None:
    unlimited = max_cost_usd is None and cost_usd > ASK_ABOVE_USD
    if (
        unlimited
        and console.is_terminal
        and sys.stdin.isatty()
        and not Confirm.ask("Go on?", console=console)
    ):
        raise ProberouteError("nothing was sent; --max-cost sets a limit")


@contextmanager
def stop_gently_on_interrupt(budget: RunBudget) -> Iterator[None]:
    """The calls in flight will be billed anyway, so the first Ctrl-C waits for their answers."""

    def stop(*_: object) -> None:
        budget.stopped = INTERRUPTED
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.write(2, b"\nWaiting for the calls in flight. Ctrl-C again abandons them.\n")

    before = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
