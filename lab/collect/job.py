"""What a run of `collect` has to do: the calls for each prompt, and how its answers are graded."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import polars as pl

from proberoute.backends.judge import JudgePrompt, check_against_reference, grade_both
from proberoute.backends.outgoing import adapt_body, sample_body
from proberoute.backends.picking import Picker
from proberoute.lab.collect.journal import KeptAnswer, PlannedCall, head_of
from proberoute.lab.grading import COMPARE, GRADERS, Grade
from proberoute.lab.grading.claim import answer_field
from proberoute.lab.grading.custom import CustomGrader
from proberoute.lab.grading.maths import stated_expression
from proberoute.lab.grading.rules import choose_grader, grade_choice, grade_exact, grade_number, grade_phrase
from proberoute.lab.tables import Prompts, read_prompts
from proberoute.lab.tables.cells import ROW
from proberoute.lab.tables.prompts import SERVED_COLUMNS
from proberoute.probes.conversation import message_text
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import ConfigError, TableError
from proberoute.probes.folder import load_probe
from proberoute.router.config import BackendConfig, RouterConfig

_NOT_SENT = ("stream", "stream_options", "n")
_RULES = {"number": grade_number, "choice": grade_choice, "phrase": grade_phrase}


@dataclass(frozen=True)
class Item:
    """One prompt, as a request with a grader."""

    question: str  # the instructions and the last turn
    reference: str | None
    grader: str
    body: dict[str, Any]
    cached_tokens: int = 0  # in the traffic that it came from
    served: tuple[str, KeptAnswer] | None = None  # the backend that answered it in the gateway, and how

    def grade_by_rule(self, answer: str, cut_off: bool) -> Grade | None:
        """None: there is doubt, so math-verify or the judge must settle it."""
        if self.reference is None:
            return None
        if self.grader == "exact" or not answer.strip():
            return grade_exact(answer, self.reference)
        if cut_off or self.grader not in _RULES:  # what was cut off may have gone on to say otherwise
            return None
        return _RULES[self.grader](answer_field(answer), self.reference, self.question)

    def expression_in(self, answer: str, cut_off: bool) -> str | None:
        """What math-verify is to check, if anything."""
        if cut_off or self.grader != "math":
            return None
        return stated_expression(answer_field(answer), self.question)


@dataclass
class Job:
    """The fields are the command's options. Whatever is wrong with one, or with a row, is found here."""

    path: Path
    config: RouterConfig
    samples: int = 1
    grader: str = "auto"
    judge_name: str | None = None  # None: the reference
    label: Literal["success_rate", "greedy", "maj_at_k", "pass_at_k"] = "success_rate"
    backend_names: Sequence[str] = ()  # empty: all
    temperature: float | None = None
    max_tokens: int | None = None
    concurrency: int = 100
    requests_per_minute: float | None = None

    def __post_init__(self) -> None:
        if not math.isfinite((self.temperature or 0) + (self.requests_per_minute or 0)):
            raise ConfigError("--temperature and --requests-per-minute need finite numbers")
        self.custom_grader = CustomGrader(self.grader) if ".py" in self.grader else None
        if self.grader not in ("auto", *GRADERS) and not self.custom_grader:
            raise ConfigError(f"--grader is one of auto, {', '.join(GRADERS)}, or FILE.py:FUNCTION")
        config, named = self.config, partial(backend_named, self.config)
        self.backends = _one_for_each_head(list(map(named, self.backend_names)) or config.backends)
        # Nobody knows yet which backend is the most accurate, so the dearest stands in.
        self.reference = named(config.reference) if config.reference else max(self.backends, key=_list_price)
        self.judge = named(self.judge_name) if self.judge_name else self.reference
        prompts = read_prompts(self.path)
        self.items, self.columns = list(self._read_items(prompts)), _prompt_columns(prompts)
        everyone = *self.backends, self.reference, self.judge
        sampled = {one.name: how for one in everyone if (how := self.sampling(one))}
        probe = None
        if config.probe and any(how.pick == "answer_head" for how in sampled.values()):
            probe = load_probe(config.probe, config.encoder.server(timeout_s=120) if config.encoder else None)
        self.pickers = {name: Picker(name, how, probe) for name, how in sampled.items()}

    def _read_items(self, prompts: Prompts) -> Iterator[Item]:
        for at, row in enumerate(prompts.columns.iter_rows(named=True)):
            messages, reference = prompts.messages[at], prompts.references[at]
            instructions = [turn for turn in messages[:-1] if turn["role"] in ("system", "developer")]
            question = "\n".join(map(message_text, [messages[-1], *instructions]))
            grader = self.grader if self.grader != "auto" else str(row.get("grader") or "auto")
            try:
                if not self.custom_grader:
                    grader = choose_grader(grader.strip().lower(), question, reference)
                body = self._params(row.get("params")) | {"messages": messages}
                yield Item(question, reference, grader, body, int(prompts.cached_tokens[at]), _served(row))
            except ValueError as error:
                raise TableError(f"{self.path} row {row[ROW]}: {error}") from error

    def _params(self, cell: Any) -> dict[str, Any]:
        try:
            params = {key: value for key, value in json.loads(cell or "{}").items() if key not in _NOT_SENT}
        except (ValueError, TypeError, AttributeError):
            raise ValueError('params is not a JSON object; write it as {"max_tokens": 200}') from None
        limit = "max_completion_tokens" if "max_completion_tokens" in params else "max_tokens"
        given = {"temperature": self.temperature, limit: self.max_tokens}
        return params | {key: value for key, value in given.items() if value is not None}

    def base_of(self, backend: BackendConfig) -> BackendConfig:
        """The backend that is really called."""
        return backend_named(self.config, backend.samples.of) if backend.samples else backend

    def sampling(self, backend: BackendConfig) -> Sampling | None:
        """As results record it, by the base's head."""
        return backend.samples and backend.samples.model_copy(update={"of": head_of(self.base_of(backend))})

    def parts(self, call: PlannedCall) -> list[PlannedCall]:
        """The calls behind one answer. They are the base's own, and are paced, budgeted and kept as such."""
        if not call.backend.samples:
            return [call]
        base, count, parts = self.base_of(call.backend), call.backend.samples.count, []
        for at in range(count):
            number = call.sample * count + at if isinstance(call.sample, int) else at
            sample = number if isinstance(call.sample, int) else f"{call.sample} {number}"
            parts.append(
                PlannedCall(base, sample_body(call.backend, call.body, number), sample, call.judging)
            )
        return parts

    def answer_calls(self, item: Item, backend: BackendConfig) -> list[PlannedCall]:
        """The samples and then, for the greedy label, the greedy answer."""
        greedy, body = self.label == "greedy", adapt_body(backend, item.body)[0]
        samples = 0 if greedy and self.samples == 1 else self.samples
        calls = [PlannedCall(backend, body, sample) for sample in range(samples)]
        if greedy:
            calls.append(PlannedCall(backend, adapt_body(backend, item.body | {"temperature": 0})[0], 0))
        return calls

    def served_answers(self) -> Iterator[tuple[PlannedCall, KeptAnswer]]:
        """The calls that the gateway has already made, unless an option would change them."""
        plain = {each.name: each for each in self.backends if not each.samples}
        if self.temperature is None and self.max_tokens is None and self.label != "greedy":
            for item in self.items:
                if item.served and (backend := plain.get(item.served[0])):
                    yield self.answer_calls(item, backend)[0], item.served[1]

    def rivals(self, item: Item, backend: BackendConfig, place: int) -> list[PlannedCall]:
        """With no right answer, the answers beside which the judge sees this backend's answer at `place`.

        Each meets the reference's at the same place, so one verdict labels both, and no answer is extra.
        """
        if not self._is_reference(backend):
            filed = next(filter(self._is_reference, self.backends), self.reference)
            return [self.answer_calls(item, filed)[place]]
        others = [self.answer_calls(item, one)[place] for one in self.backends if not self._is_reference(one)]
        return others or [PlannedCall(backend, self.answer_calls(item, backend)[-1].body, "baseline")]

    def comparison_call(
        self, item: Item, own: tuple[PlannedCall, str], rival: tuple[PlannedCall, str]
    ) -> tuple[PlannedCall, int]:
        """The judge's call for two calls and their answers, and the place of `own` in it, 0 or 1.

        Judges favour a position, so the order is drawn. The draw is the same from either side, in any run.
        """
        pair = sorted((own, rival), key=lambda each: each[0].key)
        random.Random(pair[0][0].key + pair[1][0].key).shuffle(pair)
        prompt = grade_both(item.body["messages"], item.body.get("tools"), pair[0][1], pair[1][1])
        return self._judge_call(prompt), int(pair[1] is own)

    def check_call(self, item: Item, answer: str) -> PlannedCall:
        return self._judge_call(check_against_reference(item.body["messages"], item.reference or "", answer))

    def _judge_call(self, prompt: JudgePrompt) -> PlannedCall:
        body, _ = adapt_body(self.judge, {"messages": prompt, "temperature": 0})
        return PlannedCall(self.judge, body, sample=0, judging=True)

    def _is_reference(self, backend: BackendConfig) -> bool:
        return head_of(backend) == head_of(self.reference)

    def backends_called(self) -> list[BackendConfig]:
        graders = {item.grader for item in self.items}
        called = [*self.backends, self.reference] if COMPARE in graders else [*self.backends]
        if not self.custom_grader and graders != {"exact"}:
            called.append(self.judge)
        return list({backend.name: backend for backend in map(self.base_of, called)}.values())


def backend_named(config: RouterConfig, name: str) -> BackendConfig:
    backends = {backend.name: backend for backend in config.backends}
    if name not in backends:
        raise ConfigError(f"no backend is named {name!r}; choose from {', '.join(backends)}")
    return backends[name]


def _list_price(backend: BackendConfig) -> tuple[float, bool]:
    price = backend.resolved_price()
    return price.input + price.output, not backend.samples


def _one_for_each_head(backends: list[BackendConfig]) -> list[BackendConfig]:
    """Results are filed under a backend's head, so a replica adds nothing and another model would blur it."""
    firsts: dict[str, BackendConfig] = {}
    for backend in backends:
        first = firsts.setdefault(head_of(backend), backend)
        if (first.model, first.params, first.samples) != (backend.model, backend.params, backend.samples):
            raise ConfigError(
                f"backends {first.name!r} and {backend.name!r} are different models with one head; "
                "remove `head:` so that each gets its own"
            )
    return list(firsts.values())


def _served(row: dict[str, Any]) -> tuple[str, KeptAnswer] | None:
    name, text, sent, written = map(row.get, SERVED_COLUMNS)
    if not (name and text and sent and written):
        return None
    return str(name), KeptAnswer(str(text), False, int(float(sent)), int(float(written)), cost_usd=0)


def _prompt_columns(prompts: Prompts) -> pl.DataFrame:
    """As the results will hold them."""
    columns, texts = prompts.columns.drop(ROW, *SERVED_COLUMNS, strict=False), pl.Series(prompts.texts)
    if "messages" in columns:
        conversations = [json.dumps(messages, ensure_ascii=False) for messages in prompts.messages]
        columns = columns.with_columns(messages=pl.Series(conversations))
    return columns.with_columns(
        prompt=columns.get_column("prompt", default=texts).cast(pl.String).fill_null(texts),
        reference=pl.Series(prompts.references, dtype=pl.String),
    )
