"""What a run of `collect` has to do: the calls for each prompt, and how its answers are graded."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import polars as pl

from proberoute.backends.adapt import adapt_body
from proberoute.backends.judge import check_against_reference, compare_with_baseline
from proberoute.lab.cells import ROW
from proberoute.lab.collect.journal import Call
from proberoute.lab.grading.choose import COMPARE, GRADERS, JUDGED, PHRASE_THEN_JUDGE, choose_grader
from proberoute.lab.grading.custom import CustomGrader
from proberoute.lab.grading.text import phrase_among_other_words
from proberoute.lab.tables import Prompts, read_prompts
from proberoute.probes.conversation import message_text
from proberoute.probes.errors import ConfigError, TableError
from proberoute.router.config import BackendConfig, RouterConfig

Label = Literal["success_rate", "greedy", "maj_at_k", "pass_at_k"]


@dataclass(frozen=True)
class Options:
    samples: int = 1
    max_cost_usd: float | None = None
    grader: str = "auto"
    judge: str | None = None  # None: the reference backend
    label: Label = "success_rate"
    backends: tuple[str, ...] = ()  # empty: all
    temperature: float | None = None
    max_tokens: int | None = None
    concurrency: int = 100
    requests_per_minute: float | None = None

    def __post_init__(self) -> None:
        if not all(math.isfinite(value) for value in vars(self).values() if isinstance(value, float)):
            raise ConfigError("--max-cost, --temperature and --requests-per-minute need finite numbers")
        if self.grader not in ("auto", *GRADERS) and ".py" not in self.grader:
            raise ConfigError(f"--grader is one of auto, {', '.join(GRADERS)}, or FILE.py:FUNCTION")


@dataclass(frozen=True)
class Item:
    """One prompt."""

    question: str  # the instructions and the last turn
    reference: str | None
    grader: str
    body: dict[str, Any]

    def needs_judge(self, answer: str) -> bool:
        if self.grader == PHRASE_THEN_JUDGE:
            return phrase_among_other_words(answer, self.reference or "")
        return self.grader in JUDGED


class Job:
    def __init__(self, path: Path, config: RouterConfig, options: Options) -> None:
        self.options = options
        self.backends = _one_for_each_head(
            [_named(config, name) for name in options.backends] or config.backends
        )
        # Nobody knows yet which backend is the most accurate, so the dearest stands in.
        self.reference = (
            _named(config, config.reference) if config.reference else max(self.backends, key=_list_price)
        )
        self.judge = _named(config, options.judge) if options.judge else self.reference
        self.custom_grader = CustomGrader(options.grader) if ".py" in options.grader else None
        self.prompts = read_prompts(path)
        self.columns = _prompt_columns(self.prompts)
        self.items = [self._item(index, path) for index in range(len(self.prompts))]

    def answer_calls(self, item: Item, backend: BackendConfig) -> list[Call]:
        """The samples and then, for the greedy label, the greedy answer."""
        greedy, body = self.options.label == "greedy", adapt_body(backend, item.body)[0]
        samples = 0 if greedy and self.options.samples == 1 else self.options.samples
        calls = [Call(backend, body, sample) for sample in range(samples)]
        if greedy:
            calls.append(Call(backend, adapt_body(backend, item.body | {"temperature": 0})[0], 0))
        return calls

    def baseline_call(self, item: Item) -> Call:
        """A further sample, so that the reference meets the same noisy judge as every other backend."""
        return Call(self.reference, self.answer_calls(item, self.reference)[-1].body, "baseline")

    def judge_calls(self, item: Item, answer: str, baseline: str) -> list[tuple[Call, dict[str, float]]]:
        """Each call, with the score that each of its possible verdicts gives."""
        if item.reference is None:
            questions = compare_with_baseline(item.body["messages"], baseline, answer)
        else:
            questions = check_against_reference(item.body["messages"], item.reference, answer)
        return [
            (
                Call(
                    self.judge, adapt_body(self.judge, {"messages": messages, "temperature": 0})[0], 0, True
                ),
                scores,
            )
            for messages, scores in questions
        ]

    def backends_called(self) -> list[BackendConfig]:
        graders = {item.grader for item in self.items}
        called = [*self.backends, *[self.reference] * (COMPARE in graders)]
        called += [self.judge] * any(grader in graders for grader in JUDGED)
        return list({backend.name: backend for backend in called}.values())

    def _item(self, index: int, path: Path) -> Item:
        prompts, options = self.prompts, self.options
        row = prompts.columns.row(index, named=True)
        messages, reference = prompts.messages[index], prompts.references[index]
        instructions = [turn for turn in messages[:-1] if turn["role"] in ("system", "developer")]
        question = "\n".join(map(message_text, [messages[-1], *instructions]))
        asked = (
            str(row.get("grader") or "auto").strip().lower() if options.grader == "auto" else options.grader
        )
        try:
            grader = "custom" if self.custom_grader else choose_grader(asked, question, reference)
            body = _params(row.get("params")) | {"messages": messages}
        except ValueError as error:
            raise TableError(f"{path} row {row[ROW]}: {error}") from error
        if options.temperature is not None:
            body["temperature"] = options.temperature
        if options.max_tokens is not None:
            body["max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"] = (
                options.max_tokens
            )
        return Item(question, reference, grader, body)


def _prompt_columns(prompts: Prompts) -> pl.DataFrame:
    """The prompts as the results will hold them, whichever format they came in."""
    columns = prompts.columns.drop(ROW)
    texts = pl.Series(prompts.texts)
    columns = columns.with_columns(
        prompt=columns.get_column("prompt", default=texts).cast(pl.String).fill_null(texts),
        reference=pl.Series(prompts.references, dtype=pl.String),
    )
    if "messages" in columns:
        return columns.with_columns(
            messages=pl.Series([json.dumps(one, ensure_ascii=False) for one in prompts.messages])
        )
    return columns


def _params(cell: Any) -> dict[str, Any]:
    try:
        params = json.loads(cell or "{}")
        return {
            name: value for name, value in params.items() if name not in ("stream", "stream_options", "n")
        }
    except (ValueError, TypeError, AttributeError):
        raise ValueError('params is not a JSON object; write it as {"max_tokens": 200}') from None


def _named(config: RouterConfig, name: str) -> BackendConfig:
    backends = {backend.name: backend for backend in config.backends}
    if name not in backends:
        raise ConfigError(f"no backend is named {name!r}; choose from {', '.join(backends)}")
    return backends[name]


def _list_price(backend: BackendConfig) -> float:
    price = backend.resolved_price()
    return price.input + price.output


def _one_for_each_head(backends: list[BackendConfig]) -> list[BackendConfig]:
    """Results are filed under a backend's head, so a replica adds nothing and another model would blur it."""
    firsts: dict[str, BackendConfig] = {}
    for backend in backends:
        first = firsts.setdefault(backend.head or backend.name, backend)
        if (first.model, first.params) != (backend.model, backend.params):
            raise ConfigError(
                f"backends {first.name!r} and {backend.name!r} are different models with one head; "
                "remove `head:` so that each gets its own"
            )
    return list(firsts.values())
