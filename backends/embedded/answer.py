"""One answer: tokens in, OpenAI's reply or stream out."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import orjson
from tokenizers.decoders import DecodeStream

from proberoute.backends.embedded.batcher import Batcher
from proberoute.backends.embedded.request import ChatRequest


class EmbeddedAnswer:
    def __init__(self, request: ChatRequest, batcher: Batcher, prompt: list[int], max_tokens: int) -> None:
        self._request = request
        self._tokenizer, self._end_token = batcher.model.tokenizer, batcher.model.end_token
        self._generation = request.generation(list(prompt))
        self._tokens = batcher.tokens(self._generation, max_tokens)
        self._input_tokens = len(prompt)
        self._output_tokens = 0
        self._finish_reason = "length"
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }

    async def whole(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join([piece async for piece in self._pieces()])}
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        if self._request.logprobs:
            steps = self._generation.logprobs[: self._output_tokens]
            choice["logprobs"] = {"content": [self._step_logprobs(step) for step in steps]}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage()}

    async def events(self) -> AsyncGenerator[bytes]:
        yield self._delta({"role": "assistant", "content": ""})
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                if piece:
                    yield self._delta({"content": piece})
        yield self._delta({}, self._finish_reason)
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield self._event(choices=[], usage=self._usage())
        yield b"data: [DONE]\n\n"

    async def _pieces(self) -> AsyncGenerator[str]:
        decoder, unsent = DecodeStream(skip_special_tokens=True), ""
        # Text that may turn out to begin a stop string is held back.
        held = max(map(len, self._request.stop), default=1) - 1
        async with aclosing(self._tokens) as tokens:
            async for token in tokens:
                self._output_tokens += 1
                unsent += decoder.step(self._tokenizer, token) or ""
                stops = [unsent.index(stop) for stop in self._request.stop if stop in unsent]
                if stops or token == self._end_token:
                    unsent, self._finish_reason = unsent[: min(stops, default=None)], "stop"
                    break
                safe = max(0, len(unsent) - held)
                yield unsent[:safe]
                unsent = unsent[safe:]
        yield unsent

    def _step_logprobs(self, step: list[tuple[int, float]]) -> dict[str, Any]:
        chosen, *likeliest = (
            {
                "token": self._tokenizer.decode([token], skip_special_tokens=False),
                "logprob": logprob,
                "bytes": None,
            }
            for token, logprob in step
        )
        return chosen | {"top_logprobs": likeliest}

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._input_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._input_tokens + self._output_tokens,
        }

    def _delta(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _event(self, **fields: Any) -> bytes:
        return b"data: " + orjson.dumps(self._head | {"object": "chat.completion.chunk"} | fields) + b"\n\n"
