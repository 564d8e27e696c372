"""A chat model that advances many answers in one forward pass. One can join or leave at any step."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import accumulate, islice, takewhile
from pathlib import Path

import numpy as np

from proberoute.backends.embedded import CONTEXT_WINDOW
from proberoute.probes.chat_template import ChatTemplate
from proberoute.probes.checkpoint import Checkpoint
from proberoute.probes.engines.int8_decoder import Int8Decoder, KeyValueCache
from proberoute.probes.errors import ProberouteError
from proberoute.probes.prediction import Floats

PROMPT_TOKENS_A_STEP = 256  # a long prompt is read in pieces, so that other answers keep flowing
MAX_BATCH_ROWS = 64
MAX_BATCH_TOKENS = 16_384  # bounds the memory for keys and values: 1.3 GB for the larger model


@dataclass(eq=False)
class Generation:
    tokens: list[int]  # the prompt, then the answer so far
    temperature: float = 0
    top_p: float = 1
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    top_logprobs: int | None = None  # how many of the likeliest tokens to record; None records nothing
    logprobs: list[list[tuple[int, float]]] = field(default_factory=list)  # each token's, then the likeliest
    cache: KeyValueCache = field(default_factory=KeyValueCache)

    def __post_init__(self) -> None:
        self.prompt = tuple(self.tokens)


class ChatModel:
    def __init__(self, folder: Path) -> None:
        try:
            self._template = ChatTemplate(folder)
            self.tokenizer = self._template.tokenizer
            (self.end_token,) = self._template.encode(self._template.special_tokens["eos_token"])
            self._decoder = Int8Decoder(Checkpoint(folder, folder.name), CONTEXT_WINDOW)
        except Exception as error:  # each kind of damaged file raises its own library's error
            cause = str(error).strip().partition("\n")[0]
            raise ProberouteError(
                f"the model in {folder} does not load ({cause}); delete it from the cache, and retry"
            ) from error
        # Most prompts open with the template's stock system prompt, so that is read just once.
        pairs = zip(*(self.render([{"role": "user", "content": text}]) for text in "ab"), strict=False)
        self._opening = Generation([token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)])
        self._decoder.read([(self._opening.tokens, self._opening.cache)])

    def render(self, messages: list[dict[str, str]]) -> list[int]:
        return self._template.encode(self._template.text(messages))

    def step(self, generations: list[Generation]) -> list[Generation]:
        """Add a token to each generation whose whole prompt has been read, and return those."""
        budget, batch, opening = PROMPT_TOKENS_A_STEP, {}, self._opening
        for generation in generations:
            if not generation.cache.tokens:
                known = generation.tokens[:-1]  # the last token must be read here, for its logits
                if twin := _first_with_same_prompt(generation, generations):
                    if twin.cache.tokens < len(known):
                        continue
                    generation.cache = twin.cache.first(len(known))
                elif known[: len(opening.tokens)] == opening.tokens:
                    generation.cache = opening.cache.first(len(opening.tokens))
            # Where a prompt is cut changes int8's rounding, so that must not depend on the other answers.
            if piece := generation.tokens[generation.cache.tokens : -1][:PROMPT_TOKENS_A_STEP]:
                if budget <= 0:
                    continue
                budget -= len(piece)
            batch[generation] = (piece or generation.tokens[-1:], generation.cache)
        advanced = []
        for generation, logits in zip(batch, self._decoder.read(list(batch.values())), strict=True):
            if generation.cache.tokens == len(generation.tokens):
                generation.tokens.append(_pick_token(logits, generation))
                if (likeliest := generation.top_logprobs) is not None:
                    generation.logprobs.append(_logprobs(logits, generation.tokens[-1], likeliest))
                advanced.append(generation)
        return advanced


class Batcher:
    """Generates the answers that are wanted at the same time as one batch."""

    def __init__(self, model: ChatModel, thread: Executor) -> None:
        self.model, self._thread = model, thread
        # In order of arrival: the most tokens that each may reach, and where they go. None follows the last.
        self.unfinished: dict[Generation, tuple[int, asyncio.Queue[int | Exception | None]]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def tokens(self, generation: Generation, max_tokens: int) -> AsyncGenerator[int]:
        """The answer, up to and with its end token. Closing the iterator takes it out of the batch."""
        queue = asyncio.Queue[int | Exception | None]()
        self.unfinished[generation] = len(generation.tokens) + max_tokens, queue
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            while (token := await queue.get()) is not None:
                if isinstance(token, Exception):
                    raise token
                yield token
        finally:
            self.unfinished.pop(generation, None)

    async def _work(self) -> None:
        while self.unfinished:
            totals = accumulate(length for length, _ in islice(self.unfinished.values(), MAX_BATCH_ROWS))
            batch = list(islice(self.unfinished, sum(total <= MAX_BATCH_TOKENS for total in totals)))
            try:
                for generation in await asyncio.wrap_future(self._thread.submit(self.model.step, batch)):
                    self._deliver(generation, generation.tokens[-1])
            except Exception as error:  # out of memory, say: these answers fail, and later ones go on
                for generation in batch:
                    self._deliver(generation, error)

    def _deliver(self, generation: Generation, token: int | Exception) -> None:
        if generation in self.unfinished:  # its client may have left during the step
            length, queue = self.unfinished[generation]
            queue.put_nowait(token)
            if (
                isinstance(token, Exception)
                or token == self.model.end_token
                or len(generation.tokens) == length
            ):
                queue.put_nowait(None)
                del self.unfinished[generation]


def _first_with_same_prompt(generation: Generation, generations: list[Generation]) -> Generation | None:
    """Samples of one prompt read it once, between them."""
    earlier = takewhile(lambda other: other is not generation, generations)
    return next((other for other in earlier if other.prompt == generation.prompt), None)


def _pick_token(logits: Floats, generation: Generation) -> int:
    if generation.temperature < 1e-4:
        return int(logits.argmax())
    chances = np.exp((logits - logits.max()) / generation.temperature)
    tokens = np.arange(len(chances)) if generation.top_p == 1 else np.argsort(-chances)
    totals = chances[tokens].cumsum(dtype=float)
    within_top_p = totals[totals.searchsorted(generation.top_p * totals[-1])]
    return int(tokens[totals.searchsorted(within_top_p * generation.random.random(), side="right")])


def _logprobs(logits: Floats, chosen: int, likeliest: int) -> list[tuple[int, float]]:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = np.argpartition(-logits, range(likeliest + 1))[:likeliest].tolist()
    return [(token, float(logprobs[token])) for token in (chosen, *top)]
