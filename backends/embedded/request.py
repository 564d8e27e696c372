"""The part of a chat request that the embedded models honour."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from proberoute.backends.embedded.model import Generation

DEFAULT_MAX_TOKENS = 512  # small models can repeat themselves for ever


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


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
    stream_options: StreamOptions | None = None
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
            raise ValueError(
                "the embedded models write plain text only, so leave out tools and response_format"
            )
        return self

    def generation(self, prompt: list[int]) -> Generation:
        random = np.random.default_rng(None if self.seed is None else self.seed % 2**63)
        top_p = 1 if self.top_p is None else self.top_p
        top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return Generation(prompt, self.temperature or 0, top_p, random, top_logprobs)
