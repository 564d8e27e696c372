"""Put yes-or-no questions to a backend, the way `collect` calls one: kept, capped and paid for once."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from proberoute.backends.adapt import adapt_body
from proberoute.backends.embedded.config import embedded_config
from proberoute.backends.embedded.launch import embedded_models
from proberoute.lab.collect.budget import NoAnswer, RunBudget
from proberoute.lab.collect.caller import Caller
from proberoute.lab.collect.display import dollars
from proberoute.lab.collect.journal import Call, Journal, KeptAnswer
from proberoute.lab.collect.pacing import Pace
from proberoute.lab.collect.run import INTERRUPTED, confirm_bill, stop_gently_on_interrupt
from proberoute.lab.collect.workers import for_each
from proberoute.probes.errors import ConfigError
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
    missing: Counter[str]  # by reason

    @property
    def notes(self) -> list[str]:
        total = len(self.said_yes)
        return [f"No label for {n:,} of {total:,} calls: {why}." for why, n in self.missing.most_common(5)]


@dataclass(frozen=True)
class Asker:
    backend: BackendConfig
    journal: Path
    max_cost_usd: float | None = None

    def __post_init__(self) -> None:
        if not math.isfinite(self.max_cost_usd or 0):
            raise ConfigError("--max-cost needs a finite number")

    def ask(self, bodies: Sequence[dict[str, Any]]) -> Replies:
        """In the order given, so a run that stops early has the first ones."""
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        backend, is_embedded = self.backend, self.backend.base_url == _NOT_STARTED
        if is_embedded:  # these ramble on after their first word
            backend = backend.model_copy(update={"params": {"max_tokens": 1}})
        with closing(Journal(self.journal)) as journal, ExitStack() as running:
            budget, price = RunBudget(journal, self.max_cost_usd), backend.resolved_price()
            calls = [Call(backend, adapt_body(backend, body)[0], 0, judging=True) for body in bodies]
            new = [call for call in calls if not journal.get(call)]
            bill_usd = sum(budget.expected_usage(call).cost_usd(price) for call in new)
            console.print(
                f"{backend.name}: {len(calls) - len(new):,} replies kept, "
                f"{len(new):,} to ask for about {dollars(bill_usd)}."
            )
            confirm_bill(console, bill_usd, self.max_cost_usd)
            if is_embedded and new:
                base_url = running.enter_context(embedded_models([backend.model]))
                backend = backend.model_copy(update={"base_url": base_url})
            with stop_gently_on_interrupt(budget):
                caller = Caller(backend, journal, budget, Pace(_CONCURRENCY, None))
                answers = asyncio.run(_answers(caller, calls, console))
            console.print(f"Spent {dollars(budget.spent_usd)} over all runs. Replies are in {journal.path}.")
        if budget.stopped == INTERRUPTED:
            raise KeyboardInterrupt
        return _read(answers)


def config_at(path: Path | None) -> RouterConfig:
    """Without a file, the embedded models. They start only if they are asked something."""
    return load_config(path) if path else embedded_config(_NOT_STARTED)


def read_yes_or_no(reply: str) -> float:
    word = _YES_OR_NO.match(without_thinking(reply))
    return float(word[1].lower() == "yes") if word else math.nan


async def _answers(caller: Caller, calls: Sequence[Call], console: Console) -> list[KeptAnswer | str]:
    """Each call's answer, or the reason why there is none."""
    answers: dict[int, KeptAnswer | str] = {}

    async def ask(at: int) -> None:
        try:
            answers[at] = await caller.answer(calls[at])
        except NoAnswer as reason:
            answers[at] = str(reason)
        progress.advance(bar)

    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Asking", total=len(calls))
        try:
            await for_each(range(len(calls)), ask, _CONCURRENCY)
        finally:
            await caller.client.aclose()
    return [answers[at] for at in range(len(calls))]


def _read(answers: Sequence[KeptAnswer | str]) -> Replies:
    said_yes, chance_of_yes = np.full((2, len(answers)), np.nan)
    missing: Counter[str] = Counter()
    for at, answer in enumerate(answers):
        if isinstance(answer, str):
            missing[answer] += 1
            continue
        said_yes[at] = read_yes_or_no(answer.text)
        if np.isnan(said_yes[at]):
            missing["the reply was neither Yes nor No"] += 1
            continue
        chances = [(read_yes_or_no(token), math.exp(log)) for token, log in answer.first_token.items()]
        yes, no = (sum(chance for word, chance in chances if word == side) for side in (1, 0))
        chance_of_yes[at] = yes / (yes + no) if yes + no else np.nan
    return Replies(said_yes, chance_of_yes, missing)
