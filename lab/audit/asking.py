"""Put yes-or-no questions to a backend, the way `collect` calls one: kept, capped and paid for once."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from proberoute.backends.embedded.config import embedded_config
from proberoute.backends.embedded.launch import embedded_models
from proberoute.backends.outgoing import adapt_body
from proberoute.lab.collect.caller import Caller, Pace
from proberoute.lab.collect.journal import Journal, PlannedCall
from proberoute.lab.collect.spending import INTERRUPTED, NoAnswer, Spending, exact_dollars
from proberoute.lab.terminal import plain_console
from proberoute.probes.final_answer import without_thinking
from proberoute.probes.prediction import Floats
from proberoute.router.config import BackendConfig, RouterConfig, load_config

ONE_WORD = "Answer only with Yes or No."
_CONCURRENCY = 32
_NOT_STARTED = "http://embedded.invalid"
# The word must stand alone: "No doubt it is right" and "Yes or No" are no verdicts.
_YES_OR_NO = re.compile(r"\W*(?:answer\W+)?(yes|no)(?=\s*(?:[^\w\s/]|\n|\Z))", re.IGNORECASE)


@dataclass(frozen=True)
class Replies:
    said_yes: Floats  # 1 or 0 for each question, and NaN where there is no label
    chance_of_yes: Floats  # against No, by the first token; NaN where the backend gave no logprobs
    notes: list[str]  # on the calls that brought no label


@dataclass(frozen=True)
class Asker:
    backend: BackendConfig
    journal: Path
    max_cost_usd: float | None

    def ask(self, bodies: Sequence[dict[str, Any]]) -> Replies:
        """In the order given, so a run that stops early has the first ones."""
        console, backend = plain_console(stderr=True), self.backend
        if is_embedded := backend.base_url == _NOT_STARTED:  # these ramble on after their first word
            backend = backend.model_copy(update={"params": {"max_tokens": 1}})
        with closing(Journal(self.journal)) as journal, ExitStack() as running:
            spending, price = Spending(journal, self.max_cost_usd, console), backend.resolved_price()
            calls = [PlannedCall(backend, adapt_body(backend, body)[0], 0, judging=True) for body in bodies]
            new = [call for call in calls if not journal.get(call)]
            bill_usd = sum(spending.expected_usage(call).cost_usd(price) for call in new)
            kept = f"{backend.name}: {len(calls) - len(new):,} replies kept"
            console.print(f"{kept}, {len(new):,} to ask for about {exact_dollars(bill_usd)}.")
            spending.confirm(bill_usd)
            if is_embedded and new:
                base_url = running.enter_context(embedded_models([backend.model]))
                backend = backend.model_copy(update={"base_url": base_url})
            replies = asyncio.run(_ask(Caller(backend, spending, Pace(_CONCURRENCY, None)), spending, calls))
        console.print(
            f"Spent {exact_dollars(spending.spent_usd)} over all runs. Replies are in {self.journal}."
        )
        if spending.stopped == INTERRUPTED:
            raise KeyboardInterrupt
        return replies


def config_at(path: Path | None) -> RouterConfig:
    """Without a file, the embedded models. They start only if they are asked something."""
    return load_config(path) if path else embedded_config(_NOT_STARTED)


def read_yes_or_no(reply: str) -> float:
    word = _YES_OR_NO.match(without_thinking(reply))
    return float(word[1].lower() == "yes") if word else math.nan


async def _ask(caller: Caller, spending: Spending, calls: Sequence[PlannedCall]) -> Replies:
    said_yes, chance_of_yes = np.full((2, len(calls)), np.nan)
    missing: Counter[str] = Counter()  # by reason

    async def ask(at: int) -> None:
        try:
            answer = await caller.answer(calls[at])
        except NoAnswer as reason:
            missing[str(reason)] += 1
            return
        said_yes[at] = read_yes_or_no(answer.text)
        if np.isnan(said_yes[at]):
            missing["the reply was neither Yes nor No"] += 1
            return
        chances = [(read_yes_or_no(token), math.exp(log)) for token, log in answer.first_token.items()]
        yes, no = (sum(chance for word, chance in chances if word == side) for side in (1, 0))
        chance_of_yes[at] = yes / (yes + no) if yes + no else np.nan

    async with aclosing(caller.backend):
        await spending.work_through(range(len(calls)), ask, _CONCURRENCY)
    notes = [f"No label for {n:,} of {len(calls):,} calls: {why}." for why, n in missing.most_common(5)]
    return Replies(said_yes, chance_of_yes, notes)
