"""The one way to the encoder from an event loop: a cache, a bounded queue, and batches of what is waiting."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Protocol, TypeVar

from cachetools import TTLCache

from proberoute.probes.errors import ProberouteError
from proberoute.probes.prediction import Prediction

Predict = Callable[[Sequence[str], Sequence[str]], Prediction]  # of texts and their instructions
_Prompt = tuple[str, str]  # one of each
Result = TypeVar("Result")

LOCAL_BATCH_SIZE = 4  # a CPU gains little from more, and the first in a batch waits for the last
REMOTE_BATCH_SIZE = 32
CACHE_ENTRIES = 10_000
CACHE_AGE_S = 24 * 3600
KEPT_CHARS = 16_000  # at each end of a text; the encoder reads far fewer


class NoPredictionError(ProberouteError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # "overload" or "encoder_error"


class QueueListener(Protocol):
    def cache_hit(self) -> None: ...
    def batch_started(self, size: int) -> None: ...
    def encoder_failed(self, error: Exception) -> None: ...


class EncoderQueue:
    """One run of the encoder already uses every core, so all of its users share one thread."""

    def __init__(
        self,
        most_waiting: float = math.inf,
        timeout_s: float | None = None,
        batch_size: int = LOCAL_BATCH_SIZE,
        listener: QueueListener | None = None,
    ) -> None:
        self._most_waiting, self._timeout_s, self._batch_size = most_waiting, timeout_s, batch_size
        self._listener = listener
        # Keyed by Python's own hash, which is salted for each process: no prompt stays in memory.
        self._cache: TTLCache[tuple[Predict, int], Prediction] = TTLCache(CACHE_ENTRIES, CACHE_AGE_S)
        self._waiting: dict[tuple[Predict, _Prompt], list[asyncio.Future[Prediction | None]]] = {}  # in turn
        self._other_work = 0
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._worker: asyncio.Task[None] | None = None
        self._batch_started: float | None = None
        self._last_batch_s = 0.0

    @property
    def queued(self) -> int:
        return len(self._waiting) + self._other_work

    async def predict(self, predict: Predict, text: str, instructions: str = "") -> Prediction:
        """One text's prediction by one probe."""
        if len(text) > 2 * KEPT_CHARS:
            text = text[:KEPT_CHARS] + text[-KEPT_CHARS:]
        prompt = text.encode(errors="replace").decode(), instructions  # half an emoji would fail its batch
        if (known := self._cache.get((predict, hash(prompt)))) is not None:
            if self._listener:
                self._listener.cache_hit()
            return known
        if (predict, prompt) not in self._waiting and self._is_overloaded():
            raise NoPredictionError("overload")

        answer: asyncio.Future[Prediction | None] = asyncio.get_running_loop().create_future()
        waiters = self._waiting.setdefault((predict, prompt), [])
        waiters.append(answer)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            prediction = await asyncio.wait_for(answer, self._timeout_s)
        except TimeoutError:
            raise NoPredictionError("overload") from None
        finally:
            waiters.remove(answer)
        if prediction is None:
            raise NoPredictionError("encoder_error")
        return prediction

    async def run(self, work: Callable[[], Result]) -> Result:
        """Other work for the encoder, such as reading an answer. It waits only for the batch under way."""
        if self._other_work >= self._most_waiting:
            raise NoPredictionError("overload")
        self._other_work += 1
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._thread.submit(work)), self._timeout_s)
        except TimeoutError:
            raise NoPredictionError("overload") from None
        except Exception as error:
            if not self._listener:
                raise
            self._listener.encoder_failed(error)
            raise NoPredictionError("encoder_error") from None
        finally:
            self._other_work -= 1

    def _is_overloaded(self) -> bool:
        """Refuse early. A queue as long as the time-out would be encoded just as its clients give up."""
        running_s = time.monotonic() - self._batch_started if self._batch_started else 0
        wait_s = math.ceil(self.queued / self._batch_size) * max(self._last_batch_s, running_s)
        return self.queued >= self._most_waiting or wait_s > (self._timeout_s or math.inf) / 2

    async def _work(self) -> None:
        while self._waiting:
            predict, _ = next(iter(self._waiting))
            batch = list(
                islice((prompt for each, prompt in self._waiting if each == predict), self._batch_size)
            )
            wanted = [prompt for prompt in batch if self._waiting[predict, prompt]]
            for prompt in set(batch) - set(wanted):
                del self._waiting[predict, prompt]  # its clients left, or ran out of time
            if not wanted:
                continue
            for prompt, prediction in zip(wanted, await self._encode(predict, wanted), strict=True):
                if prediction is not None:
                    self._cache[predict, hash(prompt)] = prediction
                for answer in self._waiting.pop((predict, prompt)):
                    if not answer.done():
                        answer.set_result(prediction)

    async def _encode(self, predict: Predict, prompts: list[_Prompt]) -> Sequence[Prediction | None]:
        texts, instructions = map(list, zip(*prompts, strict=True))
        if self._listener:
            self._listener.batch_started(len(texts))
        self._batch_started = started = time.monotonic()
        try:
            batch = await asyncio.wrap_future(self._thread.submit(predict, texts, instructions))
            return [batch.take([row]) for row in range(len(texts))]
        except Exception as error:
            if self._listener:
                self._listener.encoder_failed(error)
            return [None] * len(texts)
        finally:
            self._batch_started, self._last_batch_s = None, time.monotonic() - started
