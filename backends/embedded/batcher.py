"""Generate the answers that are wanted at the same time as one batch."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Executor

from proberoute.backends.embedded.model import ChatModel, Generation

MAX_BATCH_ROWS = 64
MAX_BATCH_TOKENS = 16_384  # bounds the memory for keys and values: 1.3 GB for the larger model
MAX_WAITING = 1024


class Batcher:
    def __init__(self, model: ChatModel, thread: Executor) -> None:
        self.model = model
        self._thread = thread
        self._listeners: dict[Generation, asyncio.Queue[int | Exception]] = {}
        self._lengths: dict[Generation, int] = {}  # the most tokens that each may reach; in order of arrival
        self._worker: asyncio.Task[None] | None = None

    @property
    def unfinished(self) -> int:
        return len(self._lengths)

    async def tokens(self, generation: Generation, max_tokens: int) -> AsyncGenerator[int]:
        """The answer, up to and with its end token. Closing the iterator takes it out of the batch."""
        queue = self._listeners[generation] = asyncio.Queue()
        self._lengths[generation] = len(generation.tokens) + max_tokens
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            for _ in range(max_tokens):
                token = await queue.get()
                if isinstance(token, Exception):
                    raise token
                yield token
                if token == self.model.end_token:
                    return
        finally:
            del self._listeners[generation]
            self._lengths.pop(generation, None)

    async def _work(self) -> None:
        while batch := self._next_batch():
            try:
                advanced = await asyncio.wrap_future(self._thread.submit(self.model.step, batch))
            except Exception as error:  # out of memory, say: these answers fail, and later ones go on
                for generation in batch:
                    self._deliver(generation, error, last=True)
                continue
            for generation in advanced:
                token = generation.tokens[-1]
                full = len(generation.tokens) == self._lengths.get(generation)
                self._deliver(generation, token, last=full or token == self.model.end_token)

    def _next_batch(self) -> list[Generation]:
        batch: list[Generation] = []
        room = MAX_BATCH_TOKENS
        for generation, length in self._lengths.items():
            room -= length
            if room < 0 or len(batch) == MAX_BATCH_ROWS:
                break
            batch.append(generation)
        return batch

    def _deliver(self, generation: Generation, token: int | Exception, *, last: bool) -> None:
        if generation in self._lengths:  # its client may have left during the step
            self._listeners[generation].put_nowait(token)
            if last:
                del self._lengths[generation]
