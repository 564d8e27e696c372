"""What a run of `collect` has to do: the calls for each prompt, and how its answers are graded."""

import random
from collections.abc import Iterator
from pathlib import Path

from proberoute.backends.adapt import adapt_body
from proberoute.backends.judge import JudgePrompt, check_against_reference, grade_both
from proberoute.backends.samples import sample_body
from proberoute.backends.samples.picking import Picker
from proberoute.lab.collect.items import Item, read_items
from proberoute.lab.collect.journal import Call, KeptAnswer
from proberoute.lab.collect.options import Options
from proberoute.lab.grading.choose import COMPARE
from proberoute.lab.grading.custom import CustomGrader
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import ConfigError
from proberoute.probes.folder import load_probe
from proberoute.router.config import BackendConfig, RouterConfig


class Job:
    def __init__(self, path: Path, config: RouterConfig, options: Options) -> None:
        self.options, self._config = options, config
        self.backends = _one_for_each_head(
            [backend_named(config, name) for name in options.backends] or config.backends
        )
        # Nobody knows yet which backend is the most accurate, so the dearest stands in.
        self.reference = (
            backend_named(config, config.reference)
            if config.reference
            else max(self.backends, key=_list_price)
        )
        self.judge = backend_named(config, options.judge) if options.judge else self.reference
        self.custom_grader = CustomGrader(options.grader) if options.has_custom_grader else None
        self.items, self.columns = read_items(path, options)
        sampled = {
            one.name: how
            for one in (*self.backends, self.reference, self.judge)
            if (how := self.sampling(one))
        }
        probe = None
        if config.probe and any(how.pick == "answer_head" for how in sampled.values()):
            probe = load_probe(config.probe, config.encoder.server(timeout_s=120) if config.encoder else None)
        self.pickers = {name: Picker(name, how, probe) for name, how in sampled.items()}

    def base_of(self, backend: BackendConfig) -> BackendConfig:
        """The backend that is really called."""
        return backend_named(self._config, backend.samples.of) if backend.samples else backend

    def sampling(self, backend: BackendConfig) -> Sampling | None:
        """As results record it, by the base's head."""
        base = self.base_of(backend)
        return backend.samples and backend.samples.model_copy(update={"of": base.head or base.name})

    def parts(self, call: Call) -> list[Call]:
        """The calls behind one answer. They are the base's own, and are paced, budgeted and kept as such."""
        if not call.backend.samples:
            return [call]
        base, count = self.base_of(call.backend), call.backend.samples.count
        first = call.sample * count if isinstance(call.sample, int) else 0
        return [
            Call(
                base,
                sample_body(call.backend, call.body, number),
                number if isinstance(call.sample, int) else f"{call.sample} {number}",
                call.judging,
            )
            for number in range(first, first + count)
        ]

    def answer_calls(self, item: Item, backend: BackendConfig) -> list[Call]:
        """The samples and then, for the greedy label, the greedy answer."""
        greedy, body = self.options.label == "greedy", adapt_body(backend, item.body)[0]
        samples = 0 if greedy and self.options.samples == 1 else self.options.samples
        calls = [Call(backend, body, sample) for sample in range(samples)]
        if greedy:
            calls.append(Call(backend, adapt_body(backend, item.body | {"temperature": 0})[0], 0))
        return calls

    def served_answers(self) -> Iterator[tuple[Call, KeptAnswer]]:
        """The calls that the gateway has already made, unless an option would change them."""
        options, plain = self.options, {each.name: each for each in self.backends if not each.samples}
        if options.temperature is None and options.max_tokens is None and options.label != "greedy":
            for item in self.items:
                if item.served and (backend := plain.get(item.served[0])):
                    yield self.answer_calls(item, backend)[0], item.served[1]

    def rivals(self, item: Item, backend: BackendConfig, place: int) -> list[Call]:
        """With no right answer, the answers beside which the judge sees this backend's answer at `place`.

        Each meets the reference's at the same place, so one verdict labels both, and no answer is extra.
        """
        if not self._is_reference(backend):
            filed = next(filter(self._is_reference, self.backends), self.reference)
            return [self.answer_calls(item, filed)[place]]
        others = [self.answer_calls(item, one)[place] for one in self.backends if not self._is_reference(one)]
        return others or [Call(backend, self.answer_calls(item, backend)[-1].body, "baseline")]

    def comparison_call(self, item: Item, own: tuple[Call, str], rival: tuple[Call, str]) -> tuple[Call, int]:
        """The judge's call for two calls and their answers, and the place of `own` in it, 0 or 1.

        Judges favour a position, so the order is drawn. The draw is the same from either side, in any run.
        """
        pair = sorted((own, rival), key=lambda each: each[0].key)
        random.Random(pair[0][0].key + pair[1][0].key).shuffle(pair)
        prompt = grade_both(item.body["messages"], item.body.get("tools"), pair[0][1], pair[1][1])
        return self._judge_call(prompt), int(pair[1] is own)

    def check_call(self, item: Item, answer: str) -> Call:
        return self._judge_call(check_against_reference(item.body["messages"], item.reference or "", answer))

    def _judge_call(self, prompt: JudgePrompt) -> Call:
        body, _ = adapt_body(self.judge, {"messages": prompt, "temperature": 0})
        return Call(self.judge, body, sample=0, judging=True)

    def _is_reference(self, backend: BackendConfig) -> bool:
        return (backend.head or backend.name) == (self.reference.head or self.reference.name)

    def backends_called(self) -> list[BackendConfig]:
        graders = {item.grader for item in self.items}
        called = [*self.backends, *[self.reference] * (COMPARE in graders)]
        called += [self.judge] * (not self.custom_grader and graders != {"exact"})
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
        first = firsts.setdefault(backend.head or backend.name, backend)
        if (first.model, first.params, first.samples) != (backend.model, backend.params, backend.samples):
            raise ConfigError(
                f"backends {first.name!r} and {backend.name!r} are different models with one head; "
                "remove `head:` so that each gets its own"
            )
    return list(firsts.values())
