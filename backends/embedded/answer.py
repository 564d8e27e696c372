"""One answer: the part of a chat request that the models honour in, and OpenAI's reply or stream out."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal, Self

import numpy as np
import orjson
from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator
from tokenizers.decoders import DecodeStream

from proberoute.backends.embedded import CONTEXT_WINDOW
from proberoute.backends.embedded.model import Batcher, Generation

DEFAULT_MAX_TOKENS = 512  # small models can repeat themselves for ever


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatRequest(BaseModel):
    model: str
    messages: list[Message] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if stop and isinstance(stop, str) else stop or []

    @model_validator(mode="after")
    def _plain_text_only(self) -> Self:
        if self.tools or (self.response_format or {}).get("type", "text") != "text":
            raise ValueError("the embedded models write only plain text; leave out tools and response_format")
        return self

    def generation(self, prompt: list[int]) -> Generation:
        random = np.random.default_rng(None if self.seed is None else self.seed % 2**63)
        top_p = 1 if self.top_p is None else self.top_p
        top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return Generation(list(prompt), self.temperature or 0, top_p, random, top_logprobs)


class EmbeddedAnswer:
    def __init__(self, request: ChatRequest, batcher: Batcher, prompt: list[int]) -> None:
        self._request, self._generation = request, request.generation(prompt)
        self._tokenizer, self._end_token = batcher.model.tokenizer, batcher.model.end_token
        wanted = request.max_completion_tokens or request.max_tokens or DEFAULT_MAX_TOKENS
        self._tokens = batcher.tokens(self._generation, min(wanted, CONTEXT_WINDOW - len(prompt)))
        self._output_tokens, self._finish_reason = 0, "length"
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
        if (self._request.stream_options or {}).get("include_usage"):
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
        texts = self._tokenizer.decode_batch([[token] for token, _ in step], skip_special_tokens=False)
        chosen, *likeliest = (
            {"token": text, "logprob": logprob, "bytes": None}
            for text, (_, logprob) in zip(texts, step, strict=True)
        )
        return chosen | {"top_logprobs": likeliest}

    def _usage(self) -> dict[str, int]:
        read, written = len(self._generation.prompt), self._output_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _delta(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _event(self, **fields: Any) -> bytes:
        return b"data: " + orjson.dumps(self._head | {"object": "chat.completion.chunk"} | fields) + b"\n\n"
